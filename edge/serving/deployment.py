"""One version of one model being served: its queue, and the traffic between the queue and its workers."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from msgspec import Struct, structs

from edge._native.batcher import Batcher, Budget, Job
from edge._native.counters import Counters
from edge._native.rows import complete
from edge.core import padding
from edge.core.errors import EdgeError, LoadError, ModelCrashed, Rejected, Unavailable
from edge.core.inference import Batching, ModelFacts
from edge.core.spec import ModelSpec, Padding
from edge.core.tensors import Tensor
from edge.host.logs import log
from edge.ipc.messages import DEFAULT_MAX_OUTPUT_BYTES, Done, Failed, RowFailure
from edge.processes.policy import Death
from edge.serving.blame import Culprits, Verdict, after_death, after_failure
from edge.serving.outcomes import Outcomes
from edge.serving.pool import Machine, Pool
from edge.serving.worker import Worker, is_suspect
from edge.wire.validate import check_request

# Padding is done on the loop, a piece at a time, and it only saves runs. A request past these gains nothing from it.
_MAX_PADDED_PIECES = 4096
_MAX_PADDED_BYTES = 16 << 20
# Under a backlog, a worker whose runs are this short is handed its next batch early: the wake-ups between two runs
# would cost a tenth of its time. If the run in hand then drags on, that batch goes back to the queue.
_SHORT_RUN_S = 0.02
_RECALL_AFTER_S = 0.05
# A GPU is always handed its next batch early, and a run drags on when it takes this many times as long as the last.
_GPU_PATIENCE = 3
# A run this short costs less than the trip to the worker and back.
_QUICK_RUN_S = 0.00025
# What holding one output of one part of a split request costs, besides its data.
_PART_OVERHEAD_BYTES = 256


class Surroundings(Struct, frozen=True):
    """What all deployments share."""

    machine: Machine
    outcomes: Outcomes
    budget: Budget
    max_model_queue_bytes: int
    #: Asks for a first worker for a model that loads on demand. Raises Unavailable.
    demand: Callable[["Deployment"], None]


class Deployment:
    def __init__(self, spec: ModelSpec, counters: Counters, surroundings: Surroundings) -> None:
        settings = spec.settings
        self.spec = spec
        self.counters = counters
        #: A request has succeeded with these files. The counters cannot tell, because they outlive a reload.
        self.has_answered = False
        self.max_output_bytes = max(DEFAULT_MAX_OUTPUT_BYTES, surroundings.max_model_queue_bytes)
        self.pool = Pool(surroundings.machine, spec, self)
        #: The pool's, except that batching may since have been turned off.
        self.facts: ModelFacts | None = None
        self.culprits = Culprits()
        self.batcher = Batcher(
            Budget(settings.job_queue_size, surroundings.max_model_queue_bytes),
            surroundings.budget,
            settings.max_batch_delay_ms / 1000,
            settings.preferred_batch_sizes,
        )
        #: Callers in `loaded`.
        self.awaited_by = 0
        self.last_used = monotonic()
        #: When the model was last seen to be unable to load.
        self.failed_at = -math.inf
        self.last_death: Death | None = None
        self._outcomes = surroundings.outcomes
        self._demand = surroundings.demand
        self._timeout_s = settings.client_timeout_ms / 1000 or math.inf
        self._required_inputs = 0
        self._last_run_s = math.inf
        self._is_down = self.closed = False
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    @property
    def on_demand(self) -> bool:
        return self.spec.settings.min_workers == 0

    @property
    def has_work(self) -> bool:
        return self.batcher.waiting > 0 or any(worker.working_since for worker in self.pool.workers + self.pool.leaving)

    @property
    def is_idle(self) -> bool:
        return not (self.has_work or self.awaited_by)

    @property
    def is_quick_and_free(self) -> bool:
        would_go_at_once = bool(self.pool.free) and not self.spec.settings.max_batch_delay_ms
        return would_go_at_once and self._last_run_s < _QUICK_RUN_S and self.batcher.size > 1

    def admit(self, job: Job) -> None:
        """Queues a request, or raises EdgeError."""
        facts, pool, batcher = self.facts, self.pool, self.batcher
        request = job.assign(self, self.spec.version, facts, self._timeout_s)
        tensors, alone = request.inputs, True
        if facts is not None:
            tensors = check_request(request, facts.signature)
            if self.culprits.known and (error := self.culprits.find(request)):
                raise error
            if facts.batching.pads and (rules := self.spec.settings.padding) and _is_cheap_to_pad(tensors, rules):
                tensors, job.true_length = padding.pad(tensors, rules)
            # An optional input replaces a weight, which has no rows to share out.
            alone = len(tensors) > self._required_inputs
        if not pool.workers:
            self._demand(self)
        elif self._is_down:
            raise self.down_error()
        if 0 < request.timeout_s < self._timeout_s:
            job.deadline = job.arrived + request.timeout_s
        if not batcher.add(job, tensors, alone):
            raise Unavailable(f"Exceeds maximum queue size: {batcher.waiting} requests wait for '{request.model}'")
        may_stage = pool.hungry and (batcher.waiting >= batcher.size or pool.hungry[-1].on_gpu)
        if pool.free or may_stage or job.deadline < self._timer_at:
            self._advance()

    def fail(self, job: Job, error: EdgeError) -> None:
        """Ends a job, unless it has ended already."""
        if ended := self.batcher.fail(job, error):
            self._outcomes.record_failure(ended, self.counters)
            self._outcomes.deliver((ended,))

    def down_error(self) -> Unavailable:
        return Unavailable(f"model '{self.spec.name}' version {self.spec.version} cannot load: {self.pool.load_error}")

    async def loaded(self, workers: int) -> None:
        """Waits until this many workers are loaded, or all that it has if they are fewer. Raises LoadError."""
        self.awaited_by += 1
        try:
            while self.pool.loaded_workers < max(1, min(workers, len(self.pool.workers))):
                if self.closed:
                    raise LoadError(f"'{self.spec.name}' was unloaded while it was loading")
                if self.pool.load_error:
                    raise LoadError(self.pool.load_error)
                await self._changed.wait()
        finally:
            self.awaited_by -= 1

    async def drain(self) -> None:
        """For a deployment that gets no more requests: answers those that it has, then ends its workers."""
        while self.has_work:
            await asyncio.sleep(0.01)
        await self.close("the model was unloaded", kill=False)

    async def close(self, reason: str, kill: bool) -> None:
        self.closed = True
        await self.pool.close(kill)
        for job in self.batcher.drain():
            self.fail(job, Unavailable(reason))
        self._set_timer(math.inf)
        self._notify()
        await self.pool.remove_snapshot()

    def facts_changed(self) -> None:
        waiting = self.batcher.drain()
        facts = self.facts = self.pool.facts
        assert facts is not None
        self._required_inputs = sum(not spec.optional for spec in facts.signature.inputs)
        self._is_down = False
        budget = self.spec.settings.padding.max_elements if self.spec.settings.padding else 0
        self.batcher.configure(facts.batching.size, facts.batching.splits, budget)
        for job in waiting:
            try:
                self.admit(job)
            except EdgeError as error:
                self.fail(job, error)

    def workers_changed(self) -> None:
        self._is_down = bool(self.pool.load_error) and not self.pool.loaded_workers
        if self._is_down:
            self.failed_at = monotonic()
            if self.on_demand:
                self.pool.resize(0)
            for job in self.batcher.drain():
                self.fail(job, self.down_error())
        self._notify()
        self._advance()

    def answered(self, worker: Worker, batch: list[Job], report: Done, received: float) -> None:
        now = self.last_used = monotonic()
        rows, gather_s, self._last_run_s = worker.rows, worker.gather_s, report.run_s
        # The worker gets its next batch before any reply is written.
        self._advance()
        if (report.run_s < _SHORT_RUN_S or worker.on_gpu) and worker.can_prefetch and worker not in self.pool.hungry:
            self.pool.hungry.append(worker)
            if self.batcher.waiting:
                self._advance()
        for failure in report.row_failures:
            self._fail_row(batch, failure)
        if batch[0].whole:
            self._bound_split(batch[0], batch[0].whole)
        jobs = complete(batch, report.run_s, worker.held_s)
        if settings := self.spec.settings.padding:
            for job in jobs:
                if job.true_length >= 0:
                    job.outputs = padding.trim(job.outputs, settings, job.true_length)
        self.has_answered |= bool(jobs)
        self.counters.add_run(jobs, rows, gather_s, report.run_s, now - received, now)
        self._outcomes.deliver(jobs)

    def failed(self, batch: list[Job], report: Failed) -> None:
        if batch and report.kind == "unsplittable" and (len(batch) > 1 or batch[0].whole):
            self._stop_batching(report.message)
            for job in reversed(batch):
                job.deadline = math.inf
                self.batcher.unsplit(job)
        elif batch:
            # They reached a worker in time, and must not expire for a batch-mate's fault.
            for job in batch:
                job.deadline = math.inf
            self._carry_out(after_failure(batch, report), batch)
        self._advance()

    def lost(self, held: list[tuple[list[Job], bool]], death: Death | None) -> None:
        if death:
            self.last_death = death
            restarts = self.counters.restarts_by_cause
            restarts[death.cause] = restarts.get(death.cause, 0) + 1
        shared = sum(bool(batch) and had_begun for batch, had_begun in held) > 1
        for batch, had_begun in reversed(held):
            if batch:
                self._carry_out(after_death(batch, had_begun, death, monotonic(), shared=shared), batch)

    def _carry_out(self, verdict: Verdict, batch: list[Job]) -> None:
        self.batcher.retry(verdict.retries)
        if verdict.error:
            self.fail(batch[0], verdict.error)
        if verdict.error and verdict.remember:
            self.culprits.add(batch[0].request, verdict.error, monotonic())
            # Its caller's own retries may be waiting already.
            for job in self.batcher.all_waiting():
                if error := self.culprits.find(job.request):
                    self.fail(job, error)

    def _bound_split(self, part: Job, whole: Job) -> None:
        """Each part may hold its rows' share of the limit, so a request that is too large ends at its first."""
        size_bytes = sum(len(tensor.data) + _PART_OVERHEAD_BYTES for tensor in part.outputs)
        if size_bytes * whole.rows > self.max_output_bytes * part.rows:
            excess = f"would be over the limit of {self.max_output_bytes >> 20} MiB"
            self.fail(part, Rejected(f"the outputs of {whole.rows} rows {excess}; send fewer rows at a time"))

    def _fail_row(self, batch: list[Job], failure: RowFailure) -> None:
        row = failure.row
        for job in batch:
            row -= job.rows
            if row < 0 or job is batch[-1]:
                self.fail(job, (Rejected if failure.callers_fault else ModelCrashed)(failure.message))
                return

    def _stop_batching(self, reason: str) -> None:
        if self.facts and self.batcher.size:
            log.warning("%s/%s: batching is now off: %s", self.spec.name, self.spec.version, reason)
            self.facts = structs.replace(self.facts, batching=Batching(0, reason))
            self.batcher.configure(0)

    def _advance(self) -> None:
        """Drops what has expired, gives each free worker a batch, and sets the timer for whichever comes next."""
        batcher, free, now = self.batcher, self.pool.free, monotonic()
        if now >= batcher.next_deadline:
            for job in batcher.expire(now):
                job.queue_s = now - job.arrived
                self.fail(job, Unavailable(f"Request timeout expired after {job.queue_s * 1000:.0f} ms in the queue"))
        while free and (batch := batcher.take(now)):
            worker = free.pop()
            worker.run(batch, now)
            if worker.on_gpu and worker.can_prefetch:
                self.pool.hungry.append(worker)
        while not free and (hungry := self.pool.hungry):
            worker = hungry[-1]
            if now - worker.working_since > (self._patience_s(worker) if worker.on_gpu else _SHORT_RUN_S):
                hungry.pop()
            elif not (batch := batcher.take(now, not self._takes_partial_batch(worker))):
                break
            elif is_suspect(batch):
                batcher.retry([batch])
                break
            else:
                hungry.pop().run(batch, now)
                self._wake_by(now + self._patience_s(worker))
        if batcher.waiting:
            self._wake_by(min(batcher.next_deadline, batcher.next_due) if free else batcher.next_deadline)

    def _takes_partial_batch(self, worker: Worker) -> bool:
        """A busy GPU does, but not of fewer requests than of late, which would make every batch smaller."""
        return worker.on_gpu and self.batcher.waiting >= max(worker.recent_requests)

    def _patience_s(self, worker: Worker) -> float:
        """How long a run may take before the batch behind it goes back to the queue."""
        is_known = worker.on_gpu and self._last_run_s < math.inf
        return max(_RECALL_AFTER_S, _GPU_PATIENCE * self._last_run_s if is_known else 0)

    def _wake_by(self, when: float) -> None:
        if when < self._timer_at:
            self._set_timer(when)

    def _set_timer(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at = when
        self._timer = None if when == math.inf else self._loop.call_later(when - monotonic(), self._on_timer)

    def _on_timer(self) -> None:
        # The loop's timers count whole milliseconds. One that fires early is just set again.
        self._timer, self._timer_at = None, math.inf
        for worker in self.pool.workers + self.pool.leaving:
            if monotonic() < (recall_at := worker.working_since + self._patience_s(worker)):
                if worker.holds_two:
                    self._wake_by(recall_at)
            else:
                self.batcher.retry([worker.recall()])
        self._advance()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _is_cheap_to_pad(tensors: list[Tensor], rules: Padding) -> bool:
    for tensor in tensors:
        if (rule := rules.inputs.get(tensor.name)) and rule.axis < len(tensor.shape):
            size_bytes, length = len(tensor.data), tensor.shape[rule.axis]
            if not size_bytes or math.prod(tensor.shape[: rule.axis]) > _MAX_PADDED_PIECES:
                return False
            if size_bytes // length * max(rules.buckets) > _MAX_PADDED_BYTES:
                return False
    return True
