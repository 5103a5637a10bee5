"""The dispatch policy: which worker gets the next batch, and when. It has no clock and no timer. Compiled.

A free worker gets any batch that is due. Under a backlog, a busy worker may also get its next batch early (prefetch),
which goes back to the queue if the run ahead of it drags on (recall). Only the first priority level is prefetched, so a
request never waits for more than one batch of a lower one.
"""

import math

from edge._native.batcher import Batcher
from edge.host.logs import log
from edge.serving.worker import Worker, is_suspect

# A CPU worker prefetches if its runs are this short: the wake-ups between two runs would cost a tenth of its time.
_SHORT_RUN_S = 0.02
_RECALL_AFTER_S = 0.05
# A GPU always prefetches, and its run drags on when it takes this many times as long as the last.
_GPU_PATIENCE = 3
# Copying this much into a slot keeps a worker waiting longer than a fuller batch would save it.
_LONG_COPY_BYTES = 1 << 20
_NEVER = math.inf


class Dispatcher:
    """Moves batches from one batcher to its workers. A call that is given the time returns when to `recall` next."""

    def __init__(self, batcher: Batcher, now: float) -> None:
        self.batcher = batcher
        #: A stack, so that under light load the same few workers stay warm and the rest can be seen to be idle.
        self.free: list[Worker] = []
        self.last_used = now
        #: Busy, but with room for a second batch and a reason to be given one.
        self._can_prefetch: list[Worker] = []
        self._last_run_s = _NEVER

    def release(self, worker: Worker) -> None:
        """The worker has loaded, or has ended a batch."""
        if worker in self._can_prefetch:
            self._can_prefetch.remove(worker)
        if not (worker.retiring or worker.working_since):
            self.free.append(worker)

    def withdraw(self, worker: Worker) -> None:
        for offered in (self.free, self._can_prefetch):
            if worker in offered:
                offered.remove(worker)

    def has_taker(self) -> bool:
        """Whether a request that has just been queued could make `dispatch` send a batch."""
        if self.free:
            return True
        if not self._can_prefetch:
            return False
        return self.batcher.waiting >= self.batcher.size or self._is_long_to_copy() or self._can_prefetch[-1].on_gpu

    def answered(self, worker: Worker, run_s: float, now: float) -> float:
        self.last_used, self._last_run_s = now, run_s
        self.release(worker)
        wake_at = self.dispatch(now)
        if (run_s < _SHORT_RUN_S or worker.on_gpu) and worker.can_prefetch and worker not in self._can_prefetch:
            self._can_prefetch.append(worker)
            wake_at = min(wake_at, self.dispatch(now))
        return wake_at

    def dispatch(self, now: float) -> float:
        """Sends every batch that can go now. Expired jobs must have been removed."""
        batcher, wake_at = self.batcher, _NEVER
        while batcher.waiting and self.free and (batch := batcher.take(now)):
            worker = self.free.pop()
            worker.run(batch, now)
            if worker.on_gpu and worker.can_prefetch:
                self._can_prefetch.append(worker)
        while batcher.waiting and self._can_prefetch and not self.free:
            worker = self._can_prefetch[-1]
            if now - worker.working_since > (self._patience_s(worker) if worker.on_gpu else _SHORT_RUN_S):
                self._can_prefetch.pop()
            elif not (batch := batcher.take(now, not self._takes_partial_batch(worker), True)):
                break
            elif is_suspect(batch):
                batcher.retry([batch])
                break
            else:
                self._can_prefetch.pop().run(batch, now)
                wake_at = min(wake_at, now + self._patience_s(worker))
        if batcher.waiting:
            wake_at = min(wake_at, batcher.next_deadline, batcher.next_due if self.free else _NEVER)
        return wake_at

    def recall(self, workers: list[Worker], now: float) -> float:
        """Requeues each prefetched batch that has waited too long behind a run. `dispatch` must follow."""
        wake_at = _NEVER
        for worker in workers:
            if now < (recall_at := worker.working_since + self._patience_s(worker)):
                wake_at = min(wake_at, recall_at if worker.holds_two else _NEVER)
            elif batch := worker.recall():
                log.debug("%s is slow, so its prefetched batch goes back to the queue", worker.label)
                self.batcher.retry([batch])
        return wake_at

    def _takes_partial_batch(self, worker: Worker) -> bool:
        """A busy GPU does, but not of fewer requests than of late, which would make every batch smaller."""
        return self.batcher.waiting >= max(worker.recent_requests) if worker.on_gpu else self._is_long_to_copy()

    def _is_long_to_copy(self) -> bool:
        return self.batcher.own.size_bytes >= _LONG_COPY_BYTES

    def _patience_s(self, worker: Worker) -> float:
        """How long a run may take before the batch behind it is recalled."""
        is_known = worker.on_gpu and self._last_run_s < _NEVER
        return max(_RECALL_AFTER_S, _GPU_PATIENCE * self._last_run_s if is_known else 0.0)
