"""Workers follow demand: more under a standing queue, fewer when idle, and only so many models loaded on demand."""

import asyncio
import math
from contextlib import suppress

from msgspec import Struct

from edge.core.errors import Unavailable
from edge.core.spec import ModelSettings
from edge.host.logs import log
from edge.processes.policy import MAX_RESTART_DELAY_S
from edge.serving.deployment import Deployment

#: A queue that never empties for this long, with every worker loaded and busy, earns another worker.
STANDING_QUEUE_S = 1.0
#: An on-demand model that cannot load is tried again after as long as it has been failing, from this up to the cap.
RETRY_LOAD_S = 2.0
#: Where there is no free room it waits this long instead, or a broken model would empty the box.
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
        self._failing_since: dict[Deployment, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def review(self, deployments: list[Deployment], now: float) -> None:
        """Called a few times a second with all that are served."""
        self._retry_failed(deployments, now)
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
            is_on_trial = pool.load_error and not pool.loaded_workers
            resting = [] if waiting or is_on_trial else [worker for worker in pool.workers if not worker.working_since]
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
        if deployment.pool.load_error:
            raise deployment.down_error()
        self._waiting[deployment] = None
        self._make_room_soon(0)

    def _retry_failed(self, deployments: list[Deployment], now: float) -> None:
        """No request asks for this: a model that cannot load is not ready, so a balancer sends it none."""
        self._failing_since = {
            each: self._failing_since.get(each, now) for each in deployments if each.on_demand and each.pool.load_error
        }
        # The longest wait first, so that a model that stays broken cannot keep the free room from one that is mended.
        for deployment in sorted(self._failing_since, key=lambda each: each.failed_at):
            if deployment.pool.workers:
                continue
            is_full = self._count_residents() + len(self._waiting) >= self._max_loaded
            failing_s = deployment.failed_at - self._failing_since[deployment]
            delay_s = RETRY_EVICTION_S if is_full else min(max(RETRY_LOAD_S, failing_s), MAX_RESTART_DELAY_S)
            if now - deployment.failed_at >= delay_s:
                self._waiting[deployment] = None
                # A try in free room gives way to any request. One that has waited for an eviction gets to finish.
                deployment.last_used = now if is_full else -math.inf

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
            is_needed = deployment.pool.load_error or not deployment.is_idle
            if deployment.pool.workers or deployment.closed or not is_needed:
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
