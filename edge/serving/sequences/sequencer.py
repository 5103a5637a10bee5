"""The Servable of a sequence model: runs each sequence's steps in order, and keeps its state between them.

State changes only when a step has succeeded, so a step that a dying worker held is just run again. A step that fails
changes nothing. If its caller cannot have seen that before sending the next, the sequence ends, since every later
answer would be wrong.
"""

import asyncio
import math
from collections import deque
from functools import partial
from time import monotonic

from msgspec.structs import replace

from edge._native.batcher import Job
from edge.core.errors import Cancelled, EdgeError, LoadError, ModelCrashed, Unavailable
from edge.core.inference import BACKGROUND, GRPC_STREAM_INFER, ModelFacts, SequenceStep
from edge.core.sequences import Sequencing
from edge.core.tensors import Tensor
from edge.serving.outcomes import Outcomes
from edge.serving.pool import cannot_load
from edge.serving.python.calls import answered_by
from edge.serving.python.step_calls import StepCall
from edge.serving.sequences.budget import SequenceBudget, SequenceCharge
from edge.serving.sequences.instances import Instances
from edge.serving.sequences.slots import Slots
from edge.serving.sequences.steps import Sequence, Step
from edge.serving.sequences.table import Table
from edge.serving.sequences.tensors import StepTensors, check_id, not_started
from edge.serving.servable import ModelSnapshot, Servable
from edge.serving.wrapper import Wrapper

_REVIEW_EVERY_S = 0.05
#: The exchange has charged for a larger request.
_UNCHARGED_BYTES = 64 * 1024


class Sequencer(Wrapper):
    """In front of `Instances`, a sequence also takes a slot in one of them, and lasts only as long as its process."""

    def __init__(self, inner: Servable, outcomes: Outcomes, budget: SequenceBudget) -> None:
        super().__init__(inner, outcomes)
        spec = inner.spec
        sequencing = spec.sequencing or Sequencing()
        self._settings, self._sequencing, self._budget = spec.settings, sequencing, budget
        self._instances: tuple[Servable, ...] = (inner,)
        self._slots: Slots | None = None
        if isinstance(inner, Instances):
            self._instances, self._slots = inner.deployments, Slots(len(inner.deployments), sequencing.slots)
            inner.on_lost, inner.on_spoiled = self._lose_instance, _spoil
            for deployment in inner.deployments:
                deployment.pool.on_left_open = self._pass_turn
        #: Steps that a decoupled model has taken and is still answering, each with its part and its instance.
        self._answering: dict[Step, tuple[Job, int | None]] = {}
        self._tensors: StepTensors | None = None
        self.table = Table(spec, budget, self._slots, self._advance)
        #: Those whose first step may be able to go on. Ending one step can start another, so this replaces recursion.
        self._due: deque[Sequence] = deque()
        self._is_advancing = False
        self._timer: asyncio.TimerHandle | None = None
        self._loading: asyncio.Future[None] | None = None

    @property
    def facts(self) -> ModelFacts | None:
        if (inner := self.inner.facts) and (self._tensors is None or self._tensors.inner is not inner):
            self._tensors = StepTensors(self.spec, self._sequencing, inner)
        return self._tensors.facts if self._tensors else None

    def admit(self, job: Job) -> None:
        request, settings = job.request, self._settings
        job.version, job.facts = self.spec.version, self.facts
        flags = check_id(request, self._sequencing)
        self.table.expire(job.arrived)
        if (sequence := self.table.by_id.get(flags.id)) is None:
            if not flags.is_start:
                raise not_started(flags.id, request.model, "")
            sequence = self.table.open(flags.id)
            self._timer = self._timer or asyncio.get_running_loop().call_later(_REVIEW_EVERY_S, self._review)
        elif sequence.is_closed_to(request):
            raise Unavailable("background work, such as a shadow's, cannot send a step of a caller's sequence")
        if flags.is_start:
            sequence.address, sequence.is_background = request.version, request.priority == BACKGROUND
        step = Step(sequence, flags, job, self._cancel_step)
        if sequence.steps or job.facts is None or self._slots:
            if (waiting := len(sequence.steps)) > settings.job_queue_size:
                raise Unavailable(f"Exceeds maximum queue size: {waiting} steps of its sequence wait")
            size_bytes = min(sum([len(tensor.data) for tensor in request.inputs]), _UNCHARGED_BYTES)
            step.charge = SequenceCharge(self._budget)
            step.charge.take(size_bytes, "a step that must wait")
        job.owner = step
        self._enqueue(step, job)

    def cancel(self, job: Job, error: EdgeError) -> None:
        if isinstance(job.owner, Step):
            job.owner.cancel(job, error)
            return
        # It was refused, and so leaves a gap in its sequence.
        flags = job.request.sequence
        sequence = self.table.by_id.get(flags.id) if flags else None
        if flags and sequence and not job.done and not sequence.is_closed_to(job.request):
            self._enqueue_failure(sequence, flags, f"an earlier step failed ({error})", job)
        self.outcomes.fail(job, error, self.counters)

    def withdraw(self, job: Job) -> bool:
        return False

    def status(self) -> ModelSnapshot:
        snapshot, sequences = self.inner.status(), self.table.by_id.values()
        hidden, workers = self._sequencing.input_names, []
        for worker in snapshot.workers:
            if worker.report:
                sample = tuple(each for each in worker.report.sample if each[0] not in hidden)
                worker = replace(worker, report=replace(worker.report, sample=sample))
            workers.append(worker)
        busy = [each.steps for each in sequences if each.steps] if len(sequences) > len(self.table.idle) else []
        queued = snapshot.queued_requests + sum([len(steps) - (steps[0].part is not None) for steps in busy])
        open_count = sum([not each.failure for each in sequences])
        return replace(snapshot, facts=self.facts, workers=workers, queued_requests=queued, open_sequences=open_count)

    async def close(self, reason: str, at_once: bool) -> None:
        """Answers the steps that it holds, and waits for no others."""
        while not at_once and len(self.table.by_id) > len(self.table.idle):
            # Their slots are needed for the backlog.
            self.table.expire(math.inf)
            await asyncio.sleep(0.01)
        self._fail_all(Unavailable(reason))
        self.table.expire(math.inf)
        await self.inner.close(reason, at_once)

    def release(self, sequence: Sequence) -> None:
        """Ends it behind the steps that it holds, because its id has been started on another version."""
        sequence.address = None
        self._enqueue_failure(sequence, SequenceStep(sequence.id, is_end=True), "it was started again", None)

    def end_streamed(self, stream: object, error: EdgeError) -> None:
        """Ends the sequences of a stream that has lost a message, which may have been a step of any of them."""
        for sequence in [each for each in self.table.by_id.values() if each.stream is stream]:
            failure = f"a message of its stream could not be read ({error})"
            self._enqueue_failure(sequence, SequenceStep(sequence.id), failure, None)

    def _enqueue(self, step: Step, job: Job | None) -> None:
        sequence = step.sequence
        if job is not None:
            request = job.request
            sequence.stream = request.headers if request.method == GRPC_STREAM_INFER else None
        step.is_blind = job is None or bool(sequence.steps) or sequence.stream is not None
        if sequence.steps:
            sequence.steps[-1].is_blind = True
        sequence.steps.append(step)
        self.table.idle.pop(sequence, None)
        self._advance(sequence)

    def _enqueue_failure(self, sequence: Sequence, flags: SequenceStep, failure: str, job: Job | None) -> None:
        # A second gap behind the first changes nothing, so refusals cannot lengthen the queue.
        if not (sequence.steps and sequence.steps[-1].failure):
            step = Step(sequence, flags, None, self._cancel_step)
            step.failure = failure
            self._enqueue(step, job)

    def _advance(self, sequence: Sequence) -> None:
        self._due.append(sequence)
        if self._is_advancing:
            return
        self._is_advancing = True
        try:
            while self._due:
                self._take_turns(self._due.popleft())
        finally:
            self._is_advancing = False

    def _take_turns(self, sequence: Sequence) -> None:
        """Until a step is with the model or has to wait, or none is left."""
        steps = sequence.steps
        while steps:
            if (step := steps[0]).job is None:
                steps.popleft()
                self.table.settle(step)
            elif step.part is not None or not self._begin(step, step.job):
                return
        self.table.rest(sequence, monotonic())

    def _begin(self, step: Step, job: Job) -> bool:
        """Passes it to the model, or fails it. False if it has to wait for the load or for a slot."""
        sequence, flags = step.sequence, step.flags
        if (facts := self.facts) is None or self._tensors is None:
            self._loading = self._loading or asyncio.ensure_future(self._load())
            return False
        job.facts = facts
        if sequence.unconfirmed:
            self.table.confirm(sequence)
        try:
            if (state := self._tensors.initial if flags.is_start else sequence.state) is None:
                raise not_started(sequence.id, job.request.model, sequence.failure)
            request = self._tensors.request_for(job.request, flags, state)
        except EdgeError as error:
            self._fail(step, error)
            return True
        if self._slots and not self._slots.take(sequence):
            return False
        if self._slots and self._sequencing.keeps_rows:
            request.sequence = replace(flags, row=sequence.row)
        if flags.is_start:
            sequence.forget()
            sequence.starts += 1
        part = step.part = Job(request, partial(self._on_done, step), job.arrived)
        part.parent, part.is_counted, step.charge = job, False, None
        inner = self._instances[sequence.instance or 0]
        try:
            inner.admit(part)
        except EdgeError as error:
            inner.cancel(part, error)
        return True

    def _on_done(self, step: Step, part: Job) -> None:
        job, sequence = step.job, step.sequence
        assert job is not None
        job.take_times(part)
        try:
            if part.error is not None:
                raise part.error
            outputs = self._commit(step, job, part.outputs)
        except EdgeError as error:
            # The model's own state has moved on if only keeping the answer failed.
            step.is_blind |= part.error is None and self._slots is not None
            self._fail(step, error)
        else:
            step.job = step.part = None
            self.outcomes.succeed(job, outputs, self.counters)
        self._advance(sequence)

    def _pass_turn(self, part: Job) -> None:
        """A decoupled model may need later steps before it can finish this one's answer, so they do not wait."""
        assert part.parent is not None
        job, step = part.parent, part.parent.owner
        try:
            self._commit(step, job, [])
        except EdgeError as error:
            step.is_blind = True
            step.cancel(job, error)
            return
        self._answering[step], part.on_done = (part, step.sequence.instance), partial(self._on_answered, step, job)
        step.job = step.part = None
        self._advance(step.sequence)

    def _on_answered(self, step: Step, job: Job, part: Job) -> None:
        del self._answering[step]
        self.end_like(job, part)
        if part.error is not None:
            step.cancel(job, part.error)

    def _commit(self, step: Step, job: Job, outputs: list[Tensor]) -> list[Tensor]:
        """Keeps the new state, and gives the client's outputs. After EdgeError nothing has changed."""
        sequence = step.sequence
        assert self._tensors
        if sequence.failure:
            raise not_started(sequence.id, job.request.model, sequence.failure)
        outputs, state = self._tensors.split(outputs)
        if not step.flags.is_end:
            sequence.charge.take(sum([len(tensor.data) for tensor in state]), "its sequence's state")
        sequence.state, step.applied_in = state, sequence.starts
        if (outermost := answered_by(job)) is not job:
            self.table.await_outcome(sequence, outermost)
            if isinstance(outermost, StepCall):
                outermost.note_applied()
        return outputs

    def _fail(self, step: Step, error: EdgeError) -> None:
        """Ends its job now. What that means for the sequence is settled in its turn."""
        job, step.job, step.part, step.charge = step.job, None, None, None
        step.failure = step.sequence.failure or f"an earlier step failed ({error})"
        step.is_blind |= isinstance(error, Cancelled)
        if job is not None:
            self.outcomes.fail(job, error, self.counters)

    def _cancel_step(self, step: Step, job: Job, error: EdgeError) -> None:
        sequence = step.sequence
        if step.job is not None:
            if part := step.part:
                part.on_done = None
                self.inner.cancel(part, error)
            self._fail(step, error)
            self._advance(sequence)
        elif step in self._answering:
            self.inner.cancel(self._answering[step][0], error)
        elif job.error is not None and step.applied_in == sequence.starts and sequence.state is not None:
            # Its caller would send it again, and it would be applied twice.
            self.table.end(sequence, f"a step was applied, but its answer was lost ({error})")
            self._advance(sequence)

    def _lose_instance(self, instance: int, detail: str) -> None:
        """A start that the process held runs again in the next. Every other sequence there has lost its state."""
        cause = f"its worker {detail}, and the model's own state was lost"
        for sequence in [each for each in self.table.by_id.values() if each.instance == instance]:
            if sequence.state is not None:
                self.table.end(sequence, cause)
                if sequence.steps and (step := sequence.steps[0]).job:
                    step.cancel(step.job, ModelCrashed(f"{cause}; start the sequence again"))
        for part in [part for part, held_by in self._answering.values() if held_by == instance]:
            self.inner.cancel(part, ModelCrashed(cause))

    def _review(self) -> None:
        """Runs while there are sequences. Steps that are with the model have their time limits there."""
        now = monotonic()
        self.table.review(now)
        limit_s = self._settings.queue_timeout_ms / 1000 or math.inf
        backlog = self._slots.backlog if self._slots else ()
        for sequence in list(self.table.by_id.values() if self._loading else backlog):
            job = sequence.steps[0].job if sequence.steps and sequence.steps[0].part is None else None
            if job and now - job.arrived >= min(limit_s, job.request.timeout_s or math.inf):
                cause = "the model to load" if self._loading else "a free slot"
                error = f"timeout of the corresponding sequence has been expired while it waited for {cause}"
                self._fail_steps(sequence, Unavailable(error))
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_REVIEW_EVERY_S, self._review) if self.table.by_id else None

    async def _load(self) -> None:
        try:
            await self.inner.loaded(1)
        except EdgeError as error:
            self._fail_all(Unavailable(cannot_load(self.spec, error)) if isinstance(error, LoadError) else error)
        self._loading = None
        for sequence in list(self.table.by_id.values()):
            self._advance(sequence)

    def _fail_all(self, error: EdgeError) -> None:
        for sequence in list(self.table.by_id.values()):
            self._fail_steps(sequence, error)

    def _fail_steps(self, sequence: Sequence, error: EdgeError) -> None:
        # The last one first, so that none of them gets its turn.
        for step in list(reversed(sequence.steps)):
            if step.job is not None:
                step.cancel(step.job, error)


def _spoil(part: Job) -> None:
    assert part.parent is not None
    part.parent.owner.is_blind = True
