"""Keeps a Python model that is run a second time from applying a sequence's step a second time.

After a crash or a batch-mate's fault, `execute` runs again and repeats its calls. A repeat of a step that was applied
gets the first answer. Where that cannot be done, the sequence ends.
"""

from collections.abc import Callable, Sequence

from edge._native.account import Account, Charge
from edge._native.batcher import Job
from edge.core.errors import EdgeError, ModelCrashed
from edge.core.inference import GRPC_STREAM_INFER, InferRequest
from edge.core.tensors import Tensor

#: The model that is called, and the sequence's id.
Key = tuple[str, int | str]
OnEnd = Callable[[list[Tensor] | None, EdgeError | None], None]
_NOT_REPEATED = "the Python model that sent it was run again, and did not send the same step"


class StepCall:
    """One call that names a sequence. Its `done` and `error` are those of the requests that it was made for."""

    def __init__(self, request: InferRequest, account: Account) -> None:
        self.request = request
        #: The jobs that it may be for, since a call does not say. Each has what decides whether its caller is answered.
        self.jobs: dict[Job, Job | StepCall] = {}
        #: Those of them that are being run again, and have yet to repeat it.
        self.owing: set[Job] = set()
        self.is_applied = self.is_lost = False
        self.answer: tuple[list[Tensor] | None, EdgeError | None] | None = None
        #: A repeat that has come before the answer.
        self.on_end: OnEnd | None = None
        self._charge = Charge(account)

    @property
    def done(self) -> bool:
        return all(each.done for each in self.jobs.values())

    @property
    def error(self) -> EdgeError | None:
        """Set once it is certain that no caller gets an answer that was made from it."""
        errors = [each.error for job, each in self.jobs.items() if each.error or job not in self.owing]
        if self.is_lost or (self.done and all(errors)):
            return next(filter(None, errors), ModelCrashed(_NOT_REPEATED))
        return None

    def note_applied(self) -> None:
        self.is_applied = True
        for each in self.jobs.values():
            if isinstance(each, StepCall) and not each.is_applied:
                each.note_applied()

    def end(self, outputs: list[Tensor] | None, error: EdgeError | None) -> None:
        if self.is_applied:
            self.answer = outputs, error
            self._charge.set(sum([len(each.data) for each in (*self.request.inputs, *(outputs or ()))]))
        on_end, self.on_end = self.on_end, None
        if on_end:
            on_end(outputs, error)

    def is_repeated_by(self, other: InferRequest) -> bool:
        """A stream of responses is not kept, so it cannot be given again."""
        own = self.request
        asked = [(each.version, each.sequence, each.outputs, each.parameters, each.inputs) for each in (own, other)]
        return GRPC_STREAM_INFER not in (own.method, other.method) and asked[0] == asked[1]


class StepCalls:
    """Those of one model that are open or were applied, for as long as their requests can be run again."""

    def __init__(self) -> None:
        #: Oldest first.
        self._calls: dict[Key, list[StepCall]] = {}

    def add(self, key: Key, call: StepCall) -> None:
        self._calls.setdefault(key, []).append(call)

    def discard(self, key: Key, call: StepCall) -> None:
        if call in (calls := self._calls.get(key, [])):
            calls.remove(call)

    def begin(self, batch: Sequence[Job]) -> None:
        """These jobs are about to run. It also forgets the calls whose jobs have ended."""
        for key, calls in list(self._calls.items()):
            calls[:] = [call for call in calls if not all(job.done for job in call.jobs)]
            for call in calls:
                call.owing.update(job for job in batch if job in call.jobs)
            if not calls:
                del self._calls[key]

    def find_repeated(self, key: Key, request: InferRequest, jobs: Sequence[Job]) -> StepCall | None:
        """The earlier call that this one repeats. If these jobs have sent another step instead, that one is lost."""
        owed = [call for call in self._calls.get(key, ()) if not call.owing.isdisjoint(jobs)]
        if call := next((each for each in owed if each.is_repeated_by(request)), None):
            call.owing.clear()
            return call
        for each in owed:
            each.is_lost = True
            self.discard(key, each)
        return None
