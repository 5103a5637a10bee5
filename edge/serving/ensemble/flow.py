"""One request's way through an ensemble's steps. Compiled."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from edge._native.account import Account, Charge
from edge._native.batcher import Job
from edge.core.errors import EdgeError, ModelCrashed, ModelNotFound, Unavailable, VersionNotFound, quoted
from edge.core.inference import InferRequest
from edge.core.tensors import Tensor
from edge.serving.ensemble.wiring import Edge, Plan, fitted, reshaped
from edge.serving.outcomes import Counters
from edge.serving.router import Router

#: Less than this shows in the front's measured size, as a small request does.
_CHARGED_FROM_BYTES = 64 * 1024


class Gate:
    """Holds one step to its most open calls."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._waiting: OrderedDict[object, Callable[[], bool]] = OrderedDict()
        self._is_opening = False

    def enter(self, waiter: object, begin: Callable[[], bool]) -> None:
        """`begin` is called in its turn. If it returns true, `leave` must follow."""
        self._waiting[waiter] = begin
        self._open()

    def forget(self, waiter: object) -> None:
        self._waiting.pop(waiter, None)

    def leave(self) -> None:
        self._room += 1
        self._open()

    def _open(self) -> None:
        # A call that is refused leaves at once, and must not nest as deep as the queue is long.
        if not self._is_opening:
            self._is_opening = True
            try:
                while self._room and self._waiting:
                    if self._waiting.popitem(last=False)[1]():
                        self._room -= 1
            finally:
                self._is_opening = False


class Flows:
    """The requests that one ensemble is at work on, and what they share."""

    def __init__(
        self, name: str, router: Router, counters: Counters, account: Account, gates: list[Gate], has_rows: bool
    ) -> None:
        self.open: dict[Job, Flow] = {}
        self.name = name
        self.router = router
        self.counters = counters
        self.account = account
        #: One for each step, or none.
        self.gates = gates
        self.has_rows = has_rows
        #: Told of each request with a sequence as it ends.
        self.on_step_of_sequence: Callable[[Job], None] | None = None

    def start(self, job: Job, inputs: list[Tensor], plan: Plan) -> None:
        flow = self.open[job] = Flow(self, job, inputs, plan)
        flow.start()

    def fail(self, job: Job, error: EdgeError) -> None:
        """Also stops its steps."""
        flow = self.open.get(job)
        if flow is not None:
            flow.stop()
        self.router.outcomes.fail(job, error, self.counters)


class Flow:
    """Submits each step when its inputs exist. It holds the tensors between them until the request ends."""

    def __init__(self, flows: Flows, job: Job, inputs: list[Tensor], plan: Plan) -> None:
        self._flows = flows
        self._job = job
        self._plan = plan
        self._tensors = {}
        for tensor in reshaped(inputs, plan.input_shapes) if plan.input_shapes else inputs:
            self._tensors[tensor.name] = tensor
        self._rows = inputs[0].shape[0] if self._flows.has_rows and inputs else 1
        self._waits = plan.waits.copy()
        self._calls_left = len(self._waits)
        #: The steps' own jobs, by their place in the plan, while they are open.
        self._parts: dict[int, Job] = {}
        self._size_bytes = 0
        self._charge: Charge | None = None
        self._is_over = False

    def start(self) -> None:
        if not self._calls_left:
            self._finish()
        for place in self._plan.first:
            self._offer(place)

    def withdraw(self) -> bool:
        """Only while its one open call, the first, is still in a queue."""
        if len(self._parts) != 1 or self._calls_left < len(self._waits) or self._job.request.sequence is not None:
            return False
        for part in self._parts.values():
            if not part.owner.withdraw(part):
                return False
        self._job.done, self._job.on_done = True, None
        self.stop()
        return True

    def stop(self) -> None:
        flows, parts = self._flows, self._parts
        self._is_over, self._parts, self._tensors, self._charge = True, {}, {}, None
        del flows.open[self._job]
        # Behind a step that is stuck, a gate would otherwise keep the body of every request that gave up.
        for gate in flows.gates:
            gate.forget(self)
        for place, part in parts.items():
            flows.router.cancel(part)
            if flows.gates:
                flows.gates[self._plan.calls[place].step].leave()
        if self._job.request.sequence is not None and flows.on_step_of_sequence is not None:
            flows.on_step_of_sequence(self._job)

    def _offer(self, place: int) -> None:
        if not self._flows.gates:
            self._call(place)
        elif not self._is_over:
            self._flows.gates[self._plan.calls[place].step].enter(self, partial(self._call, place))

    def _call(self, place: int) -> bool:
        """Returns whether `_on_done` or `stop` will see to the call, or has."""
        call, own = self._plan.calls[place], self._job.request
        inputs = self._read(call.inputs)
        if inputs is None:
            return False
        request = InferRequest(
            call.model, call.version, inputs, own.id, call.requested, False, own.timeout_s, own.method, own.headers,
            own.priority, own.sequence, own.parameters,
        )  # fmt: skip
        part = self._flows.router.submit_for(self._job, request, partial(self._on_done, place))
        if part.done or part.error is not None:
            return True
        if self._is_over:
            # Another of its calls expired as this one was queued.
            self._flows.router.cancel(part)
            return False
        self._parts[place] = part
        return True

    def _on_done(self, place: int, part: Job) -> None:
        flows, job, call = self._flows, self._job, self._plan.calls[place]
        self._parts.pop(place, None)
        if part.error is not None:
            # A member that has been unloaded is no fault of the caller's.
            kind = Unavailable if isinstance(part.error, ModelNotFound | VersionNotFound) else type(part.error)
            self._fail(kind, str(part.error))
        else:
            job.queue_s += part.queue_s
            job.input_s += part.input_s
            job.run_s += part.run_s
            job.output_s += part.output_s
            job.preprocess_s += part.preprocess_s
            job.postprocess_s += part.postprocess_s
            self._keep(part.outputs, call.outputs)
            self._calls_left -= 1
            if not self._calls_left:
                self._finish()
            for reader in call.readers:
                self._waits[reader] -= 1
                if not self._waits[reader]:
                    self._offer(reader)
        if flows.gates:
            flows.gates[call.step].leave()

    def _keep(self, outputs: list[Tensor], names: dict[str, str]) -> None:
        for tensor in outputs:
            name = names.get(tensor.name)
            if name is not None:
                self._tensors[name] = tensor
                self._size_bytes += len(tensor.data)
        if self._size_bytes > _CHARGED_FROM_BYTES:
            charge = self._charge = self._charge or Charge(self._flows.account)
            charge.set(self._size_bytes)

    def _read(self, edges: list[Edge]) -> list[Tensor] | None:
        """None if the request is over, as it is once a tensor that is needed has proved to be missing."""
        if self._is_over:
            return None
        tensors = []
        for edge in edges:
            tensor = self._tensors.get(edge.tensor)
            if tensor is not None:
                shape = tensor.shape if len(tensor.shape) == edge.rank else fitted(tensor.shape, edge)
                tensors.append(Tensor(edge.name, tensor.datatype, shape, tensor.data))
            elif not edge.is_optional:
                self._fail(ModelCrashed, f"unexpected deadlock: nothing gave the tensor {quoted(edge.tensor)}")
                return None
        return tensors

    def _finish(self) -> None:
        flows, job = self._flows, self._job
        outputs = self._read(self._plan.outputs)
        if outputs is not None:
            if self._plan.output_shapes:
                outputs = reshaped(outputs, self._plan.output_shapes)
            self.stop()
            flows.counters.add_run(self._rows, job.input_s, job.run_s, job.output_s)
            flows.router.outcomes.succeed(job, outputs, flows.counters)

    def _fail(self, kind: type[EdgeError], message: str) -> None:
        # Not every kind takes a message.
        error = kind.__new__(kind, f"in ensemble '{self._flows.name}', {message}")
        self._flows.fail(self._job, error)
