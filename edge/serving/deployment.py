"""The Servable that runs one version of one model: a request's way from admission to its answer. Compiled."""

import asyncio
import math
from collections.abc import Awaitable

from msgspec import structs

from edge._native.account import Charge
from edge._native.batcher import BACKGROUND_LEVEL, Batcher, Budget, Job
from edge._native.clock import monotonic
from edge._native.rows import complete
from edge.core import padding
from edge.core.errors import EdgeError, ModelCrashed, Rejected, Unavailable
from edge.core.inference import BACKGROUND, Batching, InferRequest, ModelFacts
from edge.core.spec import ModelSpec, Padding
from edge.host.logs import log
from edge.ipc.messages import DEFAULT_MAX_OUTPUT_BYTES, Done, Failed, RowFailure
from edge.processes.policy import Death
from edge.serving.blame import Quarantine, Verdict, after_death, after_failure
from edge.serving.dispatch import Dispatcher
from edge.serving.outcomes import Counters
from edge.serving.pool import Pool
from edge.serving.resources import SharedResources
from edge.serving.servable import ModelSnapshot
from edge.serving.tasks import facts_for
from edge.serving.worker import Worker
from edge.wire.validate import check_request

# What holding one output of one part of a split request costs, besides its data.
_PART_OVERHEAD_BYTES = 256
# How often a request that runs out of memory alone is run again: after a recall, with a loan, or in a new process.
_MOST_SHORTAGES = 5
# How long idle workers get to free their memory, for each try that there has been.
_RECALL_S = 0.1


class Deployment:
    """Checks and queues requests, and ends them as its workers report. Its Pool keeps the workers themselves."""

    def __init__(self, spec: ModelSpec, counters: Counters, shared: SharedResources) -> None:
        settings = spec.settings
        self.spec = spec
        self.counters = counters
        self._version = spec.version
        #: The loaded model's signature and batching; batching can be turned off later.
        self.facts: ModelFacts | None = None
        #: A request has succeeded with these files. The counters cannot tell, because they outlive a reload.
        self.has_answered = False
        #: The pool keeps this up to date, so that the usual request need not ask it.
        self.has_loaded_worker = False
        self.max_output_bytes = max(DEFAULT_MAX_OUTPUT_BYTES, shared.max_model_queue_bytes)
        self.quarantine = Quarantine()
        self._has_quarantined = False
        budget = Budget(settings.job_queue_size, shared.max_model_queue_bytes)
        delay_s = settings.max_batch_delay_ms / 1000
        self._levels = levels = spec.levels
        self._default_policy = levels.default_under(settings) if levels else None
        self._batcher = Batcher(budget, shared.budget, delay_s, settings.preferred_batch_sizes, levels is not None)
        self._dispatcher = Dispatcher(self._batcher, monotonic())
        self._outcomes = shared.outcomes
        self._memory = shared.machine.memory
        self._timeout_s = settings.queue_timeout_ms / 1000 or math.inf
        self._padding: Padding | None = None
        self._required_inputs = 0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self.pool: Pool = Pool(self, self._dispatcher, shared)
        self._prepare = self.pool.python_admission() if spec.backend == "python" else None

    def admit(self, job: Job) -> None:
        request, facts = job.request, self.facts
        job.owner, job.version, job.facts = self, self._version, facts
        if facts is None:
            tensors, alone = request.inputs, True
        else:
            if facts.task is not None:
                job.facts = facts = facts_for(request, facts)
            tensors = check_request(request, facts.signature)
            if self._has_quarantined and self.quarantine.known and (error := self.quarantine.find(request)):
                raise error
            if self._padding is not None and padding.is_cheap(tensors, self._padding):
                tensors, job.true_length = padding.pad(tensors, self._padding)
            # An optional input replaces a weight, which has no rows to share out.
            alone = len(tensors) > self._required_inputs and facts is self.facts
        if self._prepare is not None:
            tensors = self._prepare(job, tensors)
            # A Python model's requests are never split, not even at a lower level.
            alone = facts is None or (len(tensors) > 0 and tensors[0].shape[:1] > (self._batcher.size,))
        if not self.has_loaded_worker:
            self.pool.demand()
        timeout_s = request.timeout_s
        job.deadline = job.arrived + (timeout_s if 0 < timeout_s < self._timeout_s else self._timeout_s)
        level_size = self._give_level(job, request) if request.priority or self._levels is not None else 0
        if not self._batcher.add(job, tensors, alone, level_size):
            waiting = self._batcher.waiting
            raise Unavailable(f"Exceeds maximum queue size: {waiting} requests wait for '{request.model}'")
        if job.deadline < self._timer_at or self._dispatcher.has_taker():
            self.advance()

    def cancel(self, job: Job, error: EdgeError) -> None:
        if ended := self._batcher.fail(job, error):
            self._outcomes.deliver_failure(ended, self.counters)

    def withdraw(self, job: Job) -> bool:
        return self._batcher.withdraw(job)

    def status(self) -> ModelSnapshot:
        return self.pool.snapshot(monotonic())

    def loaded(self, workers: int) -> Awaitable[None]:
        return self.pool.wait_for(workers)

    def close(self, reason: str, at_once: bool) -> Awaitable[None]:
        return self.pool.close(reason, at_once)

    def answered(self, worker: Worker, batch: list[Job], report: Done, received: float) -> None:
        now, run_s, input_s, rows = monotonic(), report.run_s, worker.gather_s, worker.rows
        # The worker gets its next batch before any reply is written.
        self._expire(now)
        self._wake_by(self._dispatcher.answered(worker, run_s, now))
        for failure in report.row_failures:
            self._fail_row(batch, failure)
        job = batch[0]
        if job.whole is not None:
            self._bound_split(job, job.whole)
        before_s, after_s, output_s, number = report.preprocess_s, report.postprocess_s, now - received, worker.number
        if before_s:
            run_s = max(0.0, run_s - before_s - after_s)
            for job in batch:
                job = job if job.whole is None else job.whole
                job.preprocess_s += before_s
                job.postprocess_s += after_s
        jobs = complete(batch, run_s, worker.held_s)
        for job in jobs:
            if job.true_length >= 0 and (rules := self.spec.settings.padding):
                job.outputs = padding.trim(job.outputs, rules, job.true_length)
            job.input_s, job.output_s = input_s + job.preprocess_s, output_s + job.postprocess_s
            job.counters, job.answered, job.batch_rows, job.worker = self.counters, now, rows, number
            self.has_answered = True
        self.counters.add_run(rows, input_s + before_s, run_s, output_s + after_s)
        self._outcomes.deliver(jobs)

    def failed(self, worker: Worker, batch: list[Job], report: Failed) -> None:
        self._dispatcher.release(worker)
        # They reached a worker in time, and must not expire for a batch-mate's fault.
        for job in batch:
            job.deadline = math.inf
        if batch and report.kind == "unsplittable" and (len(batch) > 1 or batch[0].whole):
            self._stop_batching(report.message)
            for job in reversed(batch):
                self._batcher.unsplit(job)
        elif batch and report.kind in ("out_of_memory", "no_room"):
            self._after_shortage(worker, batch, report)
        elif batch:
            self._carry_out(after_failure(batch, report), batch)
        self.advance()

    def lost(self, held: list[tuple[list[Job], bool]], death: Death | None) -> None:
        """A process ended with these batches, each with whether it had been begun."""
        shared = len([batch for batch, had_begun in held if batch and had_begun]) > 1
        for batch, had_begun in reversed(held):
            if batch:
                self._carry_out(after_death(batch, had_begun, death, monotonic(), shared=shared), batch)

    def adopt(self, facts: ModelFacts) -> None:
        """The model has loaded for the first time, so the requests that waited for that can be checked."""
        waiting, rules = self._batcher.drain(), self.spec.settings.padding
        self.facts, self._padding = facts, rules if facts.batching.pads else None
        self._required_inputs = len([spec for spec in facts.signature.inputs if not spec.optional])
        size = 1 if facts.batching.is_serial else facts.batching.size
        self._batcher.configure(size, facts.batching.splits, rules.max_elements if rules else 0)
        for job in waiting:
            try:
                self.admit(job)
            except EdgeError as error:
                self.cancel(job, error)

    def advance(self) -> None:
        """Drops what has expired, sends the batches that can go, and sets the timer for whatever comes next."""
        now = monotonic()
        self._expire(now)
        self._wake_by(self._dispatcher.dispatch(now))

    def fail_waiting(self, reason: str) -> None:
        if self.pool.closed:
            self._set_timer(math.inf)
        for job in self._batcher.drain():
            self.cancel(job, Unavailable(reason))

    def _give_level(self, job: Job, request: InferRequest) -> int:
        """Sets the job's level, and its deadline by that level's policy. Returns how many may wait there."""
        levels, priority = self._levels, request.priority
        if priority == BACKGROUND:
            job.level = BACKGROUND_LEVEL
            return 0
        if levels is None or self._default_policy is None:
            return 0
        level = priority if 1 <= priority <= levels.count else levels.default_level
        policy = levels.policies.get(level, self._default_policy)
        timeout_s, limit_s = request.timeout_s, policy.timeout_ms / 1000 or math.inf
        job.deadline = job.arrived + (timeout_s if policy.allows_override and 0 < timeout_s < limit_s else limit_s)
        job.level, job.delays = min(level, BACKGROUND_LEVEL - 1), policy.delays
        return policy.size

    def _carry_out(self, verdict: Verdict, batch: list[Job]) -> None:
        self._batcher.retry(verdict.retries)
        if verdict.error:
            self.cancel(batch[0], verdict.error)
        if verdict.error and verdict.remember:
            self._has_quarantined = True
            self.quarantine.add(batch[0].request, verdict.error, monotonic())
            # Its caller's own retries may be waiting already.
            for job in self._batcher.all_waiting():
                if error := self.quarantine.find(job.request):
                    self.cancel(job, error)

    def _after_shortage(self, worker: Worker, batch: list[Job], report: Failed) -> None:
        """Halves the batch. A request that is alone is tried again if there is more memory to be had."""
        runs, claim, job, needed_bytes = self._memory.runs, worker.claim, batch[0], report.needed_bytes
        # On a GPU it may be the device that ran out, and the budget knows nothing of that.
        is_in_front, host_bytes = report.kind == "no_room", 0 if worker.on_gpu else needed_bytes
        input_bytes = sum([each.size_bytes for each in batch])
        has_more = not is_in_front and runs.lend(claim, host_bytes, input_bytes, monotonic())
        is_clogged = not (is_in_front or has_more) and runs.is_clogged(claim)
        may_try_again = len(batch) == 1 and job.shortages < _MOST_SHORTAGES
        job.shortages += len(batch) == 1
        if may_try_again and (has_more or is_clogged):
            self._batcher.retry([batch])
        elif may_try_again and runs.could_fit(claim, host_bytes) and runs.recall(claim):
            self.pool.deferred += 1
            asyncio.get_running_loop().call_later(_RECALL_S * job.shortages, self._retry_deferred, batch)
        elif len(batch) == 1 and is_in_front and needed_bytes:
            # They are in a slot as well.
            self.cancel(job, self._memory.account.refusal(report.message, 2 * needed_bytes))
        elif len(batch) == 1 and not (is_in_front or worker.on_gpu):
            self.cancel(job, runs.refusal(claim, needed_bytes, report.message))
        else:
            self._carry_out(after_failure(batch, report), batch)
        if is_clogged:
            worker.kill(Death("memory", f"ran out of memory, and kept {claim.row.taken_bytes >> 20} MiB"))

    def _retry_deferred(self, batch: list[Job]) -> None:
        self.pool.deferred -= 1
        self._batcher.retry([batch])
        if self.pool.closed:
            self.fail_waiting("the model was unloaded")
        else:
            self.advance()

    def _bound_split(self, part: Job, whole: Job) -> None:
        """Each part may hold its rows' share of the limit, so a request that is too large ends at its first."""
        size_bytes = sum([len(tensor.data) + _PART_OVERHEAD_BYTES for tensor in part.outputs])
        if size_bytes * whole.rows > self.max_output_bytes * part.rows:
            excess = f"would be over the limit of {self.max_output_bytes >> 20} MiB"
            self.cancel(part, Rejected(f"the outputs of {whole.rows} rows {excess}; send fewer rows at a time"))
        elif part.wanted and whole.charge is None:
            try:
                # For all of its parts, and for the copy that joins them.
                whole.charge = Charge(self._memory.account)
                whole.charge.take(2 * size_bytes * whole.rows // part.rows, "its outputs")
            except EdgeError as error:
                self.cancel(part, error)

    def _fail_row(self, batch: list[Job], failure: RowFailure) -> None:
        row = failure.row
        for job in batch:
            row -= job.rows
            if row < 0 or job is batch[-1]:
                self.cancel(job, (Rejected if failure.callers_fault else ModelCrashed)(failure.message))
                return

    def _stop_batching(self, reason: str) -> None:
        if self.facts and self._batcher.size:
            log.warning("%s: batching is now off: %s", self.pool.label, reason)
            self.facts, self._padding = structs.replace(self.facts, batching=Batching(0, reason)), None
            self._batcher.configure(0)

    def _expire(self, now: float) -> None:
        if now >= self._batcher.next_deadline:
            for job in self._batcher.expire(now):
                job.queue_s = now - job.arrived
                self.cancel(job, Unavailable(f"Request timeout expired after {job.queue_s * 1000:.0f} ms in the queue"))

    def _wake_by(self, when: float) -> None:
        if when < self._timer_at:
            self._set_timer(when)

    def _set_timer(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_at = None, when
        if when < math.inf:
            self._timer = asyncio.get_running_loop().call_later(when - monotonic(), self._on_timer)

    def _on_timer(self) -> None:
        # The loop's timers count whole milliseconds. One that fires early is just set again.
        self._timer, self._timer_at = None, math.inf
        self._wake_by(self._dispatcher.recall(self.pool.workers + self.pool.leaving(), monotonic()))
        self.advance()
