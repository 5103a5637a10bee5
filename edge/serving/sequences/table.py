"""The sequences of one version: which there are, what they hold, and when each ends. It has no clock."""

from collections import OrderedDict
from collections.abc import Callable

from edge._native.batcher import Job
from edge.core.errors import Unavailable
from edge.core.spec import ModelSpec
from edge.serving.python.step_calls import StepCall
from edge.serving.sequences.budget import SequenceBudget, SequenceCharge
from edge.serving.sequences.slots import Slots
from edge.serving.sequences.steps import Sequence, Step


class Table:
    """`wake` is told a sequence that has been given the slot of one that ended."""

    def __init__(
        self, spec: ModelSpec, budget: SequenceBudget, slots: Slots | None, wake: Callable[[Sequence], None]
    ) -> None:
        self.by_id: dict[int | str, Sequence] = {}
        self.idle_timeout_s, self.most = spec.settings.sequence_idle_timeout_s, spec.settings.max_sequences
        #: Those with no step, each with when its last one ended, oldest first.
        self.idle: OrderedDict[Sequence, float] = OrderedDict()
        #: Called once no sequence is left.
        self.on_empty: Callable[[], None] | None = None
        self._spec, self._budget, self._slots, self._wake = spec, budget, slots, wake
        self._unconfirmed: set[Sequence] = set()
        #: Those that have failed, oldest first. They are kept only to say why, so they give way to new ones.
        self._failed: OrderedDict[Sequence, None] = OrderedDict()

    def open(self, sequence_id: int | str) -> Sequence:
        """Raises EdgeError."""
        while len(self.by_id) >= self.most and self._failed:
            if (failed := self._failed.popitem(last=False)[0]) in self.idle and failed.state is None:
                self._remove(failed)
        if len(self.by_id) >= self.most:
            raise Unavailable(f"model '{self._spec.name}' has {self.most} open sequences, which is its maxSequences")
        sequence = Sequence(sequence_id, SequenceCharge(self._budget))
        sequence.charge.take(0, "a new sequence")
        self.by_id[sequence_id] = sequence
        return sequence

    def settle(self, step: Step) -> None:
        """For a step that has ended, in its turn. A failure that its caller has seen in time changes nothing."""
        sequence, flags = step.sequence, step.flags
        is_fatal = step.failure and (step.is_blind or flags.is_start or sequence.state is None)
        if flags.is_end and (is_fatal or not step.failure):
            self.end(sequence, "")
        elif is_fatal and (sequence.state is not None or flags.is_start):
            self.end(sequence, step.failure if step.is_blind else "")

    def rest(self, sequence: Sequence, now: float) -> None:
        """It has no step left."""
        if self.by_id.get(sequence.id) is not sequence:
            return
        if sequence.state is None and not sequence.failure:
            self._remove(sequence)
        else:
            self.idle.setdefault(sequence, now)
            if sequence.state is None:
                self._failed[sequence] = None
                self._free_slot(sequence)

    def end(self, sequence: Sequence, failure: str) -> None:
        """Frees its state and its slot. With a `failure`, later steps are told that until it has gone idle."""
        sequence.forget(failure[:500])
        if failure:
            self._failed[sequence] = None
        # A step that is with the model would otherwise run in its successor's row.
        if not (sequence.steps and sequence.steps[0].part):
            self._free_slot(sequence)

    def await_outcome(self, sequence: Sequence, job: Job | StepCall) -> None:
        """A step has been applied for this job, which can still fail."""
        sequence.unconfirmed.append(job)
        self._unconfirmed.add(sequence)

    def confirm(self, sequence: Sequence) -> None:
        """Ends it if such a job has failed, since its caller would send the step again."""
        if error := next((job.error for job in sequence.unconfirmed if job.error), None):
            self.end(sequence, f"a step was applied, but the request that it was part of failed ({error})")
        sequence.unconfirmed = [job for job in sequence.unconfirmed if not job.done]

    def review(self, now: float) -> None:
        self.expire(now)
        for sequence in list(self._unconfirmed):
            self.confirm(sequence)
        self._unconfirmed = {sequence for sequence in self._unconfirmed if sequence.unconfirmed}

    def expire(self, now: float) -> None:
        while self.idle:
            sequence, since = next(iter(self.idle.items()))
            if now - since < self.idle_timeout_s:
                return
            self._remove(sequence)

    def _free_slot(self, sequence: Sequence) -> None:
        if self._slots and (successor := self._slots.give_back(sequence)):
            self._wake(successor)

    def _remove(self, sequence: Sequence) -> None:
        del self.by_id[sequence.id]
        self.idle.pop(sequence, None)
        self._failed.pop(sequence, None)
        self.end(sequence, "")
        if self.on_empty and not self.by_id:
            self.on_empty()
