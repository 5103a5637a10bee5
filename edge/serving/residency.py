"""The residency policy: how many workers each model has. It has no clock and no timer.

A model gets more under a standing queue and fewer when idle, and those that load on demand give way to others
when there are too many of them or memory is short.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from edge.core.errors import Unavailable
from edge.core.spec import ModelSpec
from edge.host.logs import log
from edge.processes.policy import MAX_RESTART_DELAY_S
from edge.serving.dispatch import Dispatcher
from edge.serving.memory.ledger import Footprint
from edge.serving.memory.loads import Loads
from edge.serving.worker import Worker

#: A queue that never empties for this long, with every worker loaded and busy, earns another worker.
STANDING_QUEUE_S = 1.0
#: An on-demand model that cannot load is tried again after as long as it has been failing, from this up to the cap.
RETRY_LOAD_S = 2.0
#: Where there is no free room it waits this long instead, or a broken model would empty the box.
RETRY_EVICTION_S = 60.0
#: A model that is never idle gives way too, once it has served and another has waited for this long.
TURN_S = 2.0
_ROOM_CHECK_S = 0.01


class Resident(Protocol):
    """What the policy reads and changes of a Pool."""

    label: str
    spec: ModelSpec
    dispatcher: Dispatcher
    workers: list[Worker]
    load_error: str
    failed_at: float
    awaited_by: int
    closed: bool
    footprint: Footprint

    def leaving(self) -> list[Worker]: ...

    def loaded_workers(self) -> int: ...

    def resting_bytes(self) -> int: ...

    def has_work(self) -> bool: ...

    def has_called_since(self, when: float) -> bool: ...

    def resize(self, count: int) -> None: ...

    def workers_changed(self) -> None: ...


class Residency:
    """The only caller of `Pool.resize`.

    `max_loaded` bounds the on-demand models that have a process; 0 is no bound. `wake(delay_s)` asks for a call of
    `make_room` after that long.
    """

    def __init__(self, max_loaded: int, loads: Loads, wake: Callable[[float], None]) -> None:
        self._max_loaded = max_loaded or math.inf
        self._loads = loads
        self._wake = wake
        self._resident: set[Resident] = set()
        #: Those that need a first worker, in the order of their turns.
        self._waiting: dict[Resident, None] = {}
        self._backlog_since: dict[Resident, float] = {}
        self._failing_since: dict[Resident, float] = {}
        self._serving_since: dict[Resident, float] = {}
        self._short_since = math.inf

    def configure(self, pool: Resident) -> None:
        """Brings a new or changed model within its bounds. Raises Unavailable."""
        pool.resize(_within_bounds(pool, len(pool.workers)))

    def shed_spares(self, pool: Resident) -> None:
        """Goes down to `minWorkers` without waiting for `idleTimeout`, unless requests need the workers."""
        least = pool.spec.settings.min_workers
        if _is_idle(pool) or (least and not pool.dispatcher.batcher.waiting):
            pool.resize(least)

    def demand(self, pool: Resident) -> None:
        """Gets a model with no workers its first one, as soon as there is room."""
        self._waiting[pool] = None
        self._wake(0)

    def has_free_room(self, pool: Resident) -> bool:
        """Whether it could get a first worker with no other model giving way."""
        others = self._count_residents() + len(self._waiting) - (pool in self._waiting)
        return others < self._max_loaded and self._loads.fits(pool.footprint)

    def load_failed(self, pool: Resident, now: float) -> None:
        pool.failed_at = now
        if _is_on_demand(pool):
            pool.resize(0)

    def review(self, pools: list[Resident], now: float) -> None:
        """Called a few times a second with all that are served."""
        self._retry_failed(pools, now)
        self._serving_since = {pool: self._serving_since.get(pool, now) for pool in pools if pool.loaded_workers()}
        previous, self._backlog_since = self._backlog_since, {}
        for pool in pools:
            if pool.workers:
                self._resident.add(pool)
                self._scale(pool, previous.get(pool, now), now)
            elif pool.dispatcher.batcher.waiting:
                # Its last worker was on its way out, and died with a batch.
                self._waiting[pool] = None
        # A loaded model may also have been changed to load on demand.
        if self._count_residents() > self._max_loaded or self._waiting or self._loads.is_waiting():
            self._wake(0)

    def make_room(self, now: float) -> None:
        """Starts the waiting models that fit, and unloads others for the rest: idle ones, least recently used first."""
        self._count_residents()
        for pool in list(self._waiting):
            if pool.workers or pool.closed or (_is_idle(pool) and not pool.load_error):
                del self._waiting[pool]
            elif pool not in self._resident and self._has_room(now):
                del self._waiting[pool]
                self._resident.add(pool)
                try:
                    pool.resize(1)
                except Unavailable as error:
                    pool.load_error = str(error)
                    pool.workers_changed()
        staying = [pool for pool in self._resident if pool.workers]
        excess, missing_bytes = len(staying) + len(self._waiting) - self._max_loaded, self._loads.missing_bytes()
        for pool in sorted(staying, key=lambda each: (not _is_idle(each), each.dispatcher.last_used)):
            has_had_its_turn = now - max(self._short_since, self._serving_since.get(pool, now)) >= TURN_S
            is_in_the_way = excess > 0 or (missing_bytes > 0 and pool.loaded_workers())
            if is_in_the_way and (_is_idle(pool) or (has_had_its_turn and not pool.awaited_by)):
                excess, missing_bytes = excess - 1, missing_bytes - pool.resting_bytes()
                log.info("%s: unloading to make room", pool.label)
                self._serving_since.pop(pool, None)
                # Its workers finish what they hold, and the requests in its queue wait for its next turn.
                pool.resize(0)
        is_awaited = any(pool.has_work() or pool.awaited_by for pool in self._waiting)
        self._short_since = (
            min(self._short_since, now) if (excess > 0 and is_awaited) or missing_bytes > 0 else math.inf
        )
        if self._waiting:
            self._wake(_ROOM_CHECK_S)

    def _has_room(self, now: float) -> bool:
        """Models that wait for their calls cannot give way, so if all do, one more is let in: it may be the callee."""
        is_full = len(self._resident) >= self._max_loaded
        return not is_full or all(pool.has_called_since(now - TURN_S) for pool in self._resident)

    def _scale(self, pool: Resident, backlog_since: float, now: float) -> None:
        """Adds or removes at most one worker."""
        step = 0
        if pool.dispatcher.batcher.waiting or pool.awaited_by:
            if not pool.dispatcher.free and pool.loaded_workers() == len(pool.workers):
                self._backlog_since[pool] = backlog_since
                step = int(now - backlog_since >= STANDING_QUEUE_S and self._loads.has_room_for_another(pool.footprint))
        # A worker that is trying a failed load again is not idle.
        elif pool.loaded_workers() or not pool.load_error:
            idle_since = min((worker.idle_since for worker in pool.workers if not worker.working_since), default=now)
            step = -int(now - idle_since >= pool.spec.settings.idle_timeout_s)
        if step and (count := _within_bounds(pool, len(pool.workers) + step)) != len(pool.workers):
            log.info("%s: scaling to %d workers", pool.label, count)
            self._backlog_since.pop(pool, None)
            with suppress(Unavailable):
                pool.resize(count)

    def _retry_failed(self, pools: list[Resident], now: float) -> None:
        """No request asks for this: a model that cannot load is not ready, so a balancer sends it none."""
        self._failing_since = {
            pool: self._failing_since.get(pool, now) for pool in pools if pool.load_error and _is_on_demand(pool)
        }
        # The longest wait first, so that a model that stays broken cannot keep the free room from one that is mended.
        for pool in sorted(self._failing_since, key=lambda each: each.failed_at):
            if pool.workers:
                continue
            is_full = not self.has_free_room(pool)
            failing_s = pool.failed_at - self._failing_since[pool]
            delay_s = RETRY_EVICTION_S if is_full else min(max(RETRY_LOAD_S, failing_s), MAX_RESTART_DELAY_S)
            if now - pool.failed_at >= delay_s:
                self._waiting[pool] = None
                # A try in free room gives way to any request. One that has waited for an eviction gets to finish.
                pool.dispatcher.last_used = now if is_full else -math.inf

    def _count_residents(self) -> int:
        # Counted from the processes themselves, so that no failure can leave the count wrong.
        self._resident = {pool for pool in self._resident if _is_on_demand(pool) and (pool.workers or pool.leaving())}
        return len(self._resident)


def _is_on_demand(pool: Resident) -> bool:
    return pool.spec.settings.min_workers == 0


def _is_idle(pool: Resident) -> bool:
    return not (pool.has_work() or pool.awaited_by)


def _within_bounds(pool: Resident, count: int) -> int:
    return max(pool.spec.settings.min_workers, min(count, pool.spec.settings.worker_limit))
