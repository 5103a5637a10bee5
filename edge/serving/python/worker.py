"""The front's side of a Python model's worker: its batch, its responses, its calls and its questions."""

import errno
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Protocol

from edge._native.account import Charge
from edge._native.batcher import Job
from edge.core.errors import EdgeError, ModelCrashed, Rejected, RunTimeout, Unavailable
from edge.core.spec import ModelSpec
from edge.core.tensors import Tensor
from edge.ipc import messages
from edge.ipc.messages import Done, Failed
from edge.ipc.python_messages import Ask, Call, Execute, Executed, FromWorker, Response, Taken, Told, frame
from edge.processes.child import Child
from edge.processes.policy import Death
from edge.processes.states import STARTING
from edge.processes.supervisor import Supervisor
from edge.serving.outcomes import Counters
from edge.serving.python.calls import Caller, Calls
from edge.serving.python.forms import checked_tensors, error_from, request_to_send
from edge.serving.python.responses import OpenRequest
from edge.serving.python.sockets import Sockets
from edge.serving.python.step_calls import StepCalls
from edge.serving.router import Router
from edge.serving.worker import Owner, Worker

_NOTHING_TO_SETTLE = Failed("internal", "the batch had no request left")
_STATES_ASKED_FOR = {"ready": ("ready", "on_demand"), "loading": ("loading",)}


class PythonOwner(Owner, Protocol):
    label: str
    deferred: int
    on_left_open: Callable[[Job], None]

    @property
    def step_calls(self) -> StepCalls: ...


class Served(Protocol):
    """The Deployment, as its Python workers see it."""

    spec: ModelSpec
    counters: Counters
    max_output_bytes: int

    def lost(self, held: list[tuple[list[Job], bool]], death: Death | None) -> None: ...


class PythonWorker(Worker):
    """Holds one batch at a time, and any number of requests that outlive theirs.

    To the memory budget it is its own slots, which hold nothing: tensors are in the front's memory or the worker's.
    """

    input_bytes = 0

    def __init__(
        self,
        supervisor: Supervisor,
        owner: PythonOwner,
        served: Served,
        router: Router,
        number: int,
        timeouts_s: tuple[float, float],
    ) -> None:
        super().__init__(supervisor, owner, owner.label, number, timeouts_s)
        self.awaited: list[tuple[Job, Sequence[Caller]]] = []
        #: By number: the requests that the process may still respond to.
        self.held: dict[int, OpenRequest] = {}
        self._pool, self._served, self._router = owner, served, router
        self._sockets: Sockets | None = None
        self._calls: Calls | None = None
        self._batch: list[Job] = []
        self._last_number = self._batches_sent = 0
        #: The batch's outputs, which wait for its end.
        self._outputs = Charge(self._memory.account)
        self._is_decoupled = False

    def output_bytes(self) -> int:
        return 0

    def trim(self) -> None:
        pass

    def runs(self, job: Job) -> bool:
        return job in self._batch

    def run(self, batch: list[Job], now: float) -> None:
        assert self._sockets and not self._batch
        if not self.claim.is_awake:
            self._memory.runs.wake(self.claim)
        self._pool.step_calls.begin(batch)
        requests, tensors = [], list[Tensor]()
        for number, job in enumerate(batch, self._last_number + 1):
            self.held[number], self._last_number = OpenRequest(job, self._memory.account, now), number
            requests.append(request_to_send(number, job.request))
            tensors += job.request.inputs
        self._batch = batch
        self._batches_sent += 1
        self._pool.deferred += len(batch)
        self._sockets.batches.send(frame(Execute(requests), tensors))
        self.rows, self.gather_s = sum([job.rows or 1 for job in batch]), monotonic() - now
        self.begin_work(now)

    def end_now(self) -> None:
        """One that is idle has been dismissed, and gets the time for `finalize`."""
        if self._batch or self.held:
            self.kill(None)

    def check(self, now: float) -> None:
        self._pool.step_calls.begin(())
        for number, request in list(self.held.items()):
            request.wake_senders()
            if request.waiting:
                self._heard(request, now)
            elif now - request.heard_at >= self._timeouts_s[1] and not self.runs(request.job):
                problem = f"the model sent no response within responseTimeout ({self._timeouts_s[1]:g} s)"
                self._end(number, RunTimeout(problem))
        super().check(now)

    def open_descriptors(self) -> Sequence[int]:
        if reason := self._memory.loads.begin(self.claim):
            raise OSError(errno.ENOMEM, reason)
        self._sockets = Sockets(self._on_frame, self.reject_message, self._memory.account, self._reserve)
        self._calls = Calls(self, self._router, self._memory.account, self._sockets.replies, self._pool.step_calls)
        return self._sockets.fds

    def on_start(self, child: Child) -> None:
        child.send(messages.encode(self._owner.start_message(self)))

    def on_message(self, message: bytes) -> None:
        if self.row.state != STARTING:
            raise ValueError("it came out of turn")
        if report := self._read_load_report(message):
            assert self._calls
            self._calls.free_caller()
            self._is_decoupled = report.facts.traits.is_decoupled
            self._begin_serving(report, self)

    def on_exit(self) -> None:
        super().on_exit()
        while self._sockets and self._sockets.collect():
            pass

    def on_stop(self, death: Death | None) -> None:
        self._memory.loads.stopped(self.claim)
        sockets, calls, self._sockets, self._calls = self._sockets, self._calls, None, None
        if sockets:
            sockets.close()
        had_begun, self._batches_sent = self.row.runs_begun >= self._batches_sent, 0
        error = ModelCrashed(f"the model's worker {death.detail}") if death else Unavailable("the model was unloaded")
        batch = self._take_back(RunTimeout(str(error)) if death and death.cause == "hang" else error)
        begun, unbegun = (batch, []) if had_begun else ([], batch)
        for number, request in list(self.held.items()):
            # These would overlap again, so no further try could show which of them is at fault.
            if request.has_responded or request.job.crashes or request.job.hangs or not death:
                self._end(number, type(error)(str(error)))
            else:
                begun.append(self._forget(number).job)
        if calls:
            calls.close()
        self._owner.stopped(self, [each for each in ((begun, True), (unbegun, False)) if each[0]], death)

    def has_called_since(self, when: float) -> bool:
        calls = self._calls.open.values() if self._calls else ()
        return any(call.job is not None and call.job.arrived <= when for call in calls)

    def _dismiss(self) -> None:
        if self._sockets and not self.held:
            self._sockets.finish()
            super()._dismiss()

    def _reserve(self, charge: Charge, size_bytes: int) -> None:
        if size_bytes > (most_bytes := self._served.max_output_bytes):
            raise Rejected(f"the model's tensors for this request are over the limit of {most_bytes >> 20} MiB")
        self._memory.runs.make_room(self.claim, size_bytes)
        charge.take(size_bytes, "its outputs")

    def _on_frame(self, message: FromWorker, data: memoryview | EdgeError) -> None:
        assert self._calls
        if isinstance(message, Response):
            self._on_response(message, data)
        elif isinstance(message, Executed):
            self._on_executed(message)
        elif isinstance(message, Call):
            # Nothing says which request of a batch it is for.
            parent = self._batch[0] if self._batch else next((each.job for each in self.held.values()), None)
            message.holds_worker &= bool(self._batch) or self.row.state == STARTING
            self._calls.make(message, data, parent, self.held.values())
        elif isinstance(message, Taken):
            self._calls.taken(message.number, message.is_last)
        else:
            self._on_question(message)

    def _on_response(self, response: Response, data: memoryview | EdgeError) -> None:
        if (request := self.held.get(response.number)) is None:
            return
        job, error = request.job, error_from(*response.error) if response.error else None
        if not job.done:
            try:
                outputs = checked_tensors(response.tensors or [], data, "output", job.request.model)
                if error and response.is_final:
                    raise error
                if not self._is_decoupled:
                    job.outputs = outputs
                    if self.runs(job):
                        self._outputs.set(self._outputs.size_bytes + sum([len(each.data) for each in outputs]))
                elif error or response.tensors is not None:
                    request.pass_on(outputs, error, response.is_final)
                    self._heard(request, monotonic())
            except EdgeError as failure:
                job.owner.cancel(job, failure)
        if response.is_final and (self._is_decoupled or not self.runs(job)):
            self._end(response.number, None)
        else:
            request.is_answered = response.is_final

    def _on_executed(self, report: Executed) -> None:
        if not (self._batch and self._calls):
            raise ValueError("a batch ended out of turn")
        now, failure = monotonic(), report.failure
        if failure and failure.kind == "fatal":
            return self.kill(Death("device_error", f"lost its device: {failure.message}"))
        self.claim.used_at = self.idle_since = now
        self._calls.free_caller()
        given = self._batch
        batch = self._take_back(ModelCrashed(failure.message) if failure else None)
        self.end_work()
        if failure and len(given) > 1 and len(batch) == 1 and not self._served.spec.pins_sequences:
            # The fault may be that of one which has ended, so this one is not judged before it has run alone.
            self._served.lost([(batch, False)], None)
            batch = []
        if failure:
            self._owner.failed(self, batch, failure)
        elif batch:
            self._owner.answered(self, batch, Done([], report.run_s), now)
        else:
            # Its requests end by themselves, so the worker only needs more work.
            self._served.counters.add_run(self.rows, self.gather_s, report.run_s, 0.0)
            self._owner.failed(self, [], _NOTHING_TO_SETTLE)
        for job in given if self._is_decoupled and not failure else ():
            if not job.done:
                self._pool.on_left_open(job)

    def _on_question(self, ask: Ask) -> None:
        tell = partial(self._tell, ask.number)
        if states := _STATES_ASKED_FOR.get(ask.question):
            try:
                tell(self._router.find(ask.model, ask.version).status().state in states)
            except EdgeError:
                tell(False)
        elif (request := self.held.get(ask.request_number)) is None or ask.question == "wanted":
            tell(request is not None and not request.job.done)
        else:
            request.waiting.append(tell)
            request.wake_senders()

    def _tell(self, number: int, answer: bool) -> None:
        if self._sockets:
            self._sockets.replies.send(frame(Told(number, answer)))

    def _heard(self, request: OpenRequest, now: float) -> None:
        """The model has responded, or waits for a reader, so `responseTimeout` counts afresh."""
        request.heard_at = self.claim.used_at = now
        if self.runs(request.job):
            self.working_since = now

    def _take_back(self, error: EdgeError | None) -> list[Job]:
        """Ends the batch in hand, and gives the jobs that are its owner's again.

        Those that are not answered yet stay open. After a failure, those that cannot be run a second time get `error`.
        """
        batch, self._batch = self._batch, []
        self._outputs.set(0)
        jobs = []
        for number in range(self._last_number - len(batch) + 1, self._last_number + 1):
            if (request := self.held.get(number)) is None:
                continue
            if error and request.has_responded:
                self._end(number, type(error)(str(error)))
            elif error or request.is_answered:
                self._forget(number)
                jobs.append(request.job)
                if error:
                    request.job.outputs = []
        return jobs

    def _end(self, number: int, error: EdgeError | None) -> None:
        """Ends a request apart from its batch, unless its caller has left."""
        request = self._forget(number)
        job, self.idle_since = request.job, monotonic()
        if error is None:
            job.run_s = self.idle_since - request.began
            self._router.outcomes.succeed(job, job.outputs, self._served.counters)
        else:
            job.owner.cancel(job, error)
        if self.retiring and not self.working_since:
            self._dismiss()

    def _forget(self, number: int) -> OpenRequest:
        request = self.held.pop(number)
        self._pool.deferred -= 1
        while request.waiting:
            request.waiting.pop()(False)
        return request
