"""The requests that a Python model makes of other models, and the check that keeps them from waiting in a circle."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from time import monotonic
from typing import Protocol

from edge._native.account import Account, Charge
from edge._native.batcher import Job
from edge.core.errors import Cancelled, EdgeError, ModelCrashed
from edge.core.inference import GRPC_STREAM_INFER, InferRequest, Partial, RequestedOutput, SequenceStep
from edge.core.tensors import Tensor
from edge.ipc.python_messages import Call, Response, frame, heads_of
from edge.serving.python.forms import checked_tensors, error_to_send
from edge.serving.python.sockets import Writer
from edge.serving.python.step_calls import Key, StepCall, StepCalls
from edge.serving.router import Router
from edge.wire.outputs import select_outputs

#: `InferRequest.method` of a call that takes one response. One that takes several is as a request on a gRPC stream.
MODEL_CALL = "call"
#: Of calls within calls. Only those that hold no worker can get so far.
_MAX_DEPTH = 64


class Caller(Protocol):
    """A worker, as far as its waiting goes."""

    #: The jobs in Python models that its batch cannot end without, each with the workers that could run it.
    awaited: list[tuple[Job, Sequence["Caller"]]]

    def runs(self, job: Job) -> bool: ...


class InHand(Protocol):
    """A request that a worker has, for the length of one run."""

    job: Job
    has_responded: bool
    #: The sequences that this run has started. Another run would start them afresh.
    started: set[Key]


class OpenCall:
    """One call, from the worker's message until its last response has been taken. It is its own job's `on_done`."""

    def __init__(self, calls: "Calls", message: Call) -> None:
        self.job: Job | None = None
        #: The worker that waits for it, if one does.
        self.waiter = calls.caller if message.holds_worker else None
        #: Sent, and not yet read by the model. While they are kept, the callee is held back.
        self.untaken: deque[Partial] = deque()
        self.inputs = Charge(calls.account)
        #: Set if it is a step of a sequence that another run of its caller could send again.
        self.step: tuple[Key, StepCall] | None = None
        #: Of a response that came with the final flag. Its job ends next.
        self._last_outputs: list[Tensor] | None = None
        self._calls, self._number, self._is_streamed = calls, message.request.number, message.is_streamed

    def __call__(self, job: Job) -> None:
        outputs = self._last_outputs
        if job.error is None and job.facts is not None and not job.facts.traits.is_decoupled:
            outputs = select_outputs(job.request, job.outputs, job.facts.signature)
        self.end(outputs, job.error)

    def take_partial(self, response: Partial) -> None:
        if response.is_final:
            self._last_outputs = response.outputs
        else:
            self.untaken.append(response)
            self._send(response.outputs, response.error, is_final=False)

    def end(self, outputs: list[Tensor] | None, error: EdgeError | None) -> None:
        self.job = self._last_outputs = None
        self.inputs.set(0)
        if not self.untaken:
            self._calls.open.pop(self._number, None)
        self._send(outputs, error, is_final=True)
        if self.step:
            key, step = self.step
            if not step.is_applied:
                self._calls.steps.discard(key, step)
            step.end(outputs, error)

    def _send(self, outputs: list[Tensor] | None, error: EdgeError | None, *, is_final: bool) -> None:
        if self._calls.is_closed:
            return
        heads, charge = None if outputs is None else heads_of(outputs), Charge(self._calls.account)
        charge.set(sum(head[3] for head in heads or ()) if is_final else 0)
        response = Response(self._number, heads, None if error is None else error_to_send(error), is_final)
        self._calls.replies.send(frame(response, outputs or ()), charge)


class Calls:
    """The open calls of one worker process."""

    def __init__(self, caller: Caller, router: Router, account: Account, replies: Writer, steps: StepCalls) -> None:
        self.caller, self.account, self.replies, self.steps = caller, account, replies, steps
        self.is_closed = False
        self.open: dict[int, OpenCall] = {}
        self._router = router

    def make(self, message: Call, data: memoryview | EdgeError, parent: Job | None, held: Iterable[InHand]) -> None:
        """`held` are the requests that the worker has in hand, and `parent` is one of them. A load has none."""
        given, call = message.request, OpenCall(self, message)
        try:
            inputs = checked_tensors(given.tensors, data, "input", given.model)
            call.inputs.take(sum(head[3] for head in given.tensors), "a call's inputs")
            if sum(1 for _ in _lineage(parent)) >= _MAX_DEPTH:
                raise ModelCrashed(f"call cycle: calls are nested over {_MAX_DEPTH} deep")
        except EdgeError as error:
            call.end(None, error)
            return
        request = InferRequest(given.model, given.version, inputs, given.id)
        request.outputs = [RequestedOutput(name) for name in given.outputs]
        request.method = GRPC_STREAM_INFER if message.is_streamed else MODEL_CALL
        request.timeout_s, request.priority = given.timeout_us / 1e6, parent.request.priority if parent else 0
        request.sequence, request.parameters = given.sequence, given.parameters
        self.open[given.number] = call
        if request.sequence and self._is_repeat(call, request, request.sequence, held):
            return
        job = self._router.submit_for(parent or Job(request, None, monotonic()), request, call)
        if job.on_done is not None:
            call.job, job.on_partial = job, call.take_partial if message.is_streamed else None

    def taken(self, number: int, is_last: bool) -> None:
        if (call := self.open.get(number)) is None:
            return
        if is_last:
            call.untaken.clear()
        elif call.untaken:
            call.untaken.popleft()
        if is_last and call.job is not None:
            self._router.cancel(call.job)
            call.end(None, Cancelled("the call was cancelled"))
        elif call.job is None and not call.untaken:
            del self.open[number]

    def free_caller(self) -> None:
        """Its batch or its load has ended, so it waits for none of the calls that are still open."""
        self.caller.awaited = []
        for call in self.open.values():
            call.waiter = None

    def close(self) -> None:
        """The worker has gone, so nobody waits for its calls. A step goes on, for the next run to take its answer."""
        self.free_caller()
        calls, self.open, self.is_closed = self.open, {}, True
        for call in calls.values():
            call.untaken.clear()
            job, call.job = call.job, None
            if job is not None and (call.step is None or job.request.method == GRPC_STREAM_INFER):
                self._router.cancel(job)

    def _is_repeat(self, call: OpenCall, request: InferRequest, flags: SequenceStep, held: Iterable[InHand]) -> bool:
        """If an earlier run has sent this step, the call gets that one's answer. If not, it is noted for the next."""
        held = [each for each in held if (own := each.job.request.sequence) and own.id == flags.id] or list(held)
        key, jobs = (request.model, flags.id), [each.job for each in held]
        for each in held if flags.is_start else ():
            each.started.add(key)
        if all(each.has_responded or key in each.started for each in held):
            return False
        earlier = self.steps.find_repeated(key, request, jobs)
        step = earlier or StepCall(request, self.account)
        step.jobs = {job: answered_by(job) for job in jobs}
        if earlier is None:
            call.step = key, step
            self.steps.add(key, step)
        elif step.answer:
            call.end(*step.answer)
        else:
            step.on_end = call.end
        return earlier is not None


def answered_by(job: Job) -> Job | StepCall:
    """What must succeed too for its answer to reach a client: the ensembles above it, and a Python model's request."""
    while (call := _call_of(job)) is None:
        if job.parent is None:
            return job
        job = job.parent
    return call.step[1] if call.step else job


def note_wait(job: Job, workers: Sequence[Caller]) -> None:
    """A job is about to queue for these workers. Raises EdgeError if none of them can be free before it has ended."""
    call = next(filter(None, map(_call_of, _lineage(job))), None)
    if call is None or (waiter := call.waiter) is None:
        return
    waiter.awaited = [entry for entry in waiter.awaited if not entry[0].done] + [(job, workers)]
    if is_deadlocked(waiter):
        waiter.awaited.pop()
        raise ModelCrashed(
            f"call cycle: every worker of model '{job.request.model}' waits, directly or not, for this call to end; "
            "break the cycle, or give that model more instances"
        )


def is_deadlocked(start: Caller) -> bool:
    """Whether a worker is among some that each wait for a job that only the others, or they themselves, could run."""
    needs: dict[Caller, list[Sequence[Caller]]] = {}
    unseen = [start]
    while unseen:
        if (worker := unseen.pop()) not in needs:
            needs[worker] = [
                [each for each in able if each.runs(job)] or able for job, able in worker.awaited if not job.done
            ]
            unseen += [each for able in needs[worker] for each in able]
    stuck = set(needs)
    while free := {each for each in stuck if not any(able and stuck.issuperset(able) for able in needs[each])}:
        stuck -= free
    return start in stuck


def _call_of(job: Job) -> OpenCall | None:
    """The call that made this job, if one did. A shadow puts itself in front of that, with it as its argument."""
    on_done = job.on_done.args[0] if isinstance(job.on_done, partial) and job.on_done.args else job.on_done
    return on_done if isinstance(on_done, OpenCall) else None


def _lineage(job: Job | None) -> Iterator[Job]:
    while job is not None:
        yield job
        job = job.parent
