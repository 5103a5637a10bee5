"""Workers follow demand: more under a standing queue, fewer when idle, and only so many models loaded on demand."""

import asyncio
import math
from contextlib import suppress
from time import monotonic

from msgspec import Struct

from edge.errors import Unavailable
from edge.logs import log
from edge.repository.spec import ModelSettings
from edge.serving.deployment import Deployment

#: A queue that never empties for this long, with every worker loaded and busy, earns another worker.
STANDING_QUEUE_S = 1.0
#: After an on-demand model fails to load, its requests fail at once for this long.
RETRY_LOAD_S = 2.0
#: And for this long it may use free room but evict nothing, or a broken model would empty the box.
RETRY_EVICTION_S = 60.0
_ROOM_CHECK_S = 0.01


class Load(Struct, frozen=True):
    workers: int
    #: How long requests have been waiting without a break while every worker was loaded and busy.
    backlog_s: float
    #: Of the worker that has had nothing to do for longest; 0 while any request waits.
    idle_s: float


def wanted_workers(load: Load, settings: ModelSettings) -> int:
    step = (load.backlog_s >= STANDING_QUEUE_S) - (load.idle_s >= settings.idle_timeout_s)
    return min(settings.worker_limit, max(settings.min_workers, load.workers + step))


class Scaler:
    """`max_loaded` bounds the on-demand models that have a process; 0 is no bound."""

    def __init__(self, max_loaded: int) -> None:
        self._max_loaded = max_loaded or math.inf
        self._resident: set[Deployment] = set()
        self._waiting: dict[Deployment, None] = {}
        self._backlog_since: dict[Deployment, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def review(self, deployments: list[Deployment], now: float) -> None:
        """Called a few times a second with all that are served."""
        backlog_since = {}
        for deployment in deployments:
            pool, settings = deployment.pool, deployment.spec.settings
            if not pool.workers and deployment.batcher.waiting:
                # Its last worker was on its way out, and died with a batch.
                self._waiting[deployment] = None
            if not pool.workers or settings.min_workers == settings.worker_limit:
                continue
            waiting = deployment.batcher.waiting + deployment.awaited_by
            if waiting and not pool.free and pool.loaded_workers == len(pool.workers):
                backlog_since[deployment] = self._backlog_since.get(deployment, now)
            resting = [] if waiting else [worker for worker in pool.workers if not worker.working_since]
            idle_s = now - min((worker.idle_since for worker in resting), default=now)
            count = wanted_workers(Load(len(pool.workers), now - backlog_since.get(deployment, now), idle_s), settings)
            if count != len(pool.workers):
                log.info("%s/%s: scaling to %d workers", deployment.spec.name, deployment.spec.version, count)
                backlog_since.pop(deployment, None)
                with suppress(Unavailable):
                    pool.resize(count)
        self._backlog_since = backlog_since
        self._resident.update(each for each in deployments if each.pool.workers)
        # A loaded model may also have been changed to load on demand.
        if self._count_residents() > self._max_loaded or self._waiting:
            self._make_room_soon(0)

    def demand(self, deployment: Deployment) -> None:
        """Gets a model with no workers its first one, as soon as there is room."""
        if deployment in self._waiting:
            return
        since_failure_s = monotonic() - deployment.failed_at
        is_full = self._count_residents() + len(self._waiting) >= self._max_loaded
        if since_failure_s < (RETRY_EVICTION_S if is_full else RETRY_LOAD_S):
            raise deployment.down_error()
        deployment.pool.load_error = ""
        deployment.workers_changed()
        self._waiting[deployment] = None
        self._make_room_soon(0)

    def _count_residents(self) -> int:
        # Counted from the processes themselves, so that no failure can leave the count wrong.
        self._resident = {
            each for each in self._resident if each.on_demand and (each.pool.workers or each.pool.leaving)
        }
        return len(self._resident)

    def _make_room_soon(self, delay_s: float) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._make_room)

    def _make_room(self) -> None:
        self._timer = None
        self._count_residents()
        for deployment in list(self._waiting):
            if deployment.pool.workers or deployment.is_idle or deployment.closed:
                del self._waiting[deployment]
            elif len(self._resident) < self._max_loaded and deployment not in self._resident:
                del self._waiting[deployment]
                self._resident.add(deployment)
                try:
                    deployment.pool.resize(1)
                except Unavailable as error:
                    deployment.pool.load_error = str(error)
                    deployment.workers_changed()
        staying = [each for each in self._resident if each.pool.workers]
        excess = len(staying) + len(self._waiting) - self._max_loaded
        for deployment in sorted((each for each in staying if each.is_idle), key=lambda each: each.last_used):
            if excess > 0:
                excess -= 1
                log.info("%s/%s: unloading to make room", deployment.spec.name, deployment.spec.version)
                deployment.pool.resize(0)
        if self._waiting:
            self._make_room_soon(_ROOM_CHECK_S)
