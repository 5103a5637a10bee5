"""One sequence, and the steps that wait in it."""

from collections import deque
from collections.abc import Callable

from edge._native.batcher import Job
from edge.core.errors import EdgeError
from edge.core.inference import BACKGROUND, InferRequest, SequenceStep
from edge.core.tensors import Tensor
from edge.serving.python.step_calls import StepCall
from edge.serving.sequences.budget import SequenceCharge


class Sequence:
    """All that is held under one id. Its queue may hold an end, and then the start of the id's next use."""

    def __init__(self, sequence_id: int | str, charge: SequenceCharge) -> None:
        self.id = sequence_id
        #: In the order of their arrival. Only the first can be with the model.
        self.steps: deque[Step] = deque()
        #: The state inputs of the next step. None unless it is open.
        self.state: list[Tensor] | None = None
        self.charge = charge
        #: Why it has ended before its last step. It is kept to tell the steps that follow.
        self.failure = ""
        #: How often it has been started.
        self.starts = 0
        #: The version that its latest start asked for. None once the id has been started on another version.
        self.address: str | None = None
        #: Its latest start was background work, such as a shadow's.
        self.is_background = False
        #: The headers of the gRPC stream that sent its latest step, which identify that stream.
        self.stream: object = None
        #: For a model that keeps state itself: the instance whose slot it has, and which of that one's slots.
        self.instance: int | None = None
        self.row = 0
        #: Callers' jobs, such as an ensemble's, that a step was applied for and that can still fail.
        self.unconfirmed: list[Job | StepCall] = []

    def is_closed_to(self, request: InferRequest) -> bool:
        """A Python model's shadow sends every step a second time, and must not move a caller's sequence."""
        return request.priority == BACKGROUND and not self.is_background

    def forget(self, failure: str = "") -> None:
        self.state, self.failure, self.unconfirmed = None, failure, []
        self.charge.release()


class Step:
    """One request's place in a sequence, and its job's `owner`. One that fails early stays, to act in its turn."""

    def __init__(
        self,
        sequence: Sequence,
        flags: SequenceStep,
        job: Job | None,
        on_cancel: "Callable[[Step, Job, EdgeError], None]",
    ) -> None:
        self.sequence = sequence
        self.flags = flags
        #: None once it has ended.
        self.job = job
        #: The job that runs it.
        self.part: Job | None = None
        #: Why it has failed; empty unless it has.
        self.failure = ""
        #: Its caller may have sent the next step without waiting for this one's outcome, or will never learn that.
        self.is_blind = False
        #: The sequence's `starts` when it was applied.
        self.applied_in = 0
        #: For its request, while that waits behind others.
        self.charge: SequenceCharge | None = None
        self._on_cancel = on_cancel

    def cancel(self, job: Job, error: EdgeError) -> None:
        self._on_cancel(self, job, error)

    def withdraw(self, job: Job) -> bool:
        """Never, since a later step could overtake it."""
        return False
