"""The workers of a model that keeps state in its own processes, each behind a queue of its own."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from edge._native.batcher import Job
from edge.core.errors import EdgeError
from edge.core.inference import ModelFacts
from edge.core.spec import ModelSpec
from edge.ipc.messages import Failed
from edge.processes.policy import Death
from edge.serving.blame import after_failure
from edge.serving.deployment import Deployment
from edge.serving.outcomes import Counters
from edge.serving.resources import SharedResources
from edge.serving.servable import ModelSnapshot
from edge.serving.worker import Worker


class Instances:
    """A Servable of one Deployment for each worker, so that a sequence's steps all reach the same process.

    No step runs twice here, since a run that failed may have changed the state all the same.
    """

    def __init__(self, spec: ModelSpec, counters: Counters, shared: SharedResources) -> None:
        self.spec, self.counters = spec, counters
        single = replace(spec.settings, min_workers=min(spec.settings.min_workers, 1), max_workers=1)
        count = max(spec.settings.min_workers, 1)
        self.deployments = tuple(Deployment(replace(spec, settings=single), counters, shared) for _ in range(count))
        #: Told an instance whose process has ended, and how.
        self.on_lost: Callable[[int, str], None] = lambda *_: None
        #: Told a step whose run failed as a whole, before that step ends.
        self.on_spoiled: Callable[[Job], None] = lambda _: None
        for index, deployment in enumerate(self.deployments):
            pool = deployment.pool
            pool.first_number, pool.on_stop = index, partial(self._stopped, index)
            pool.failed = partial(self._failed, deployment)

    @property
    def facts(self) -> ModelFacts | None:
        return next((each.facts for each in self.deployments if each.facts), None)

    def admit(self, job: Job) -> None:
        self.deployments[0].admit(job)

    def cancel(self, job: Job, error: EdgeError) -> None:
        (job.owner or self.deployments[0]).cancel(job, error)

    def withdraw(self, job: Job) -> bool:
        return False

    def status(self) -> ModelSnapshot:
        """It is ready if one instance is, as with the workers of any model."""
        parts = [each.status() for each in self.deployments]
        return replace(
            min(parts, key=lambda part: bool(part.reason)),
            spec=self.spec,
            workers=[worker for part in parts for worker in part.workers],
            leaving=[worker for part in parts for worker in part.leaving],
            active_workers=sum(part.active_workers for part in parts),
            queued_requests=sum(part.queued_requests for part in parts),
            last_restart=max(part.last_restart for part in parts),
            model_bytes=sum(part.model_bytes for part in parts),
            run_bytes=sum(part.run_bytes for part in parts),
        )

    async def loaded(self, workers: int) -> None:
        for each in self.deployments[: max(workers, 1)]:
            await each.loaded(1)

    async def close(self, reason: str, at_once: bool) -> None:
        await asyncio.gather(*(each.close(reason, at_once) for each in self.deployments))

    def _stopped(self, index: int, death: Death | None) -> None:
        self.on_lost(index, death.detail if death else "was stopped")

    def _failed(self, deployment: Deployment, worker: Worker, batch: list[Job], report: Failed) -> None:
        for job in batch:
            if job.wanted and (error := after_failure([job], report).error):
                self.on_spoiled(job)
                deployment.cancel(job, error)
        deployment.failed(worker, [], report)
