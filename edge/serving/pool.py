"""The workers of one deployment: how many there are, which are free, and whether the model loads."""

import asyncio
import os
import shutil
from typing import Protocol

from edge._native.batcher import Job
from edge.core.inference import ModelFacts
from edge.core.spec import ModelSpec
from edge.host.logs import log
from edge.ipc.messages import Done, Failed, Loaded, Start
from edge.processes.policy import Death
from edge.processes.states import BUSY, FAILED, READY
from edge.processes.supervisor import Supervisor
from edge.serving.snapshots import SnapshotFolders
from edge.serving.worker import Worker

# A worker that is killed while it loads says nothing about the model, unless it keeps happening.
_DEATHS_THAT_MEAN_CANNOT_LOAD = 3


class Machine:
    """What all pools share."""

    def __init__(self, supervisor: Supervisor, cores: int, state_dir: str) -> None:
        self.supervisor = supervisor
        self.cores = cores
        self.cache_dir = os.path.join(state_dir, "engines")
        # Hidden, so that a state folder inside a model's does not look like a change to the model.
        self.snapshots = SnapshotFolders(os.path.join(os.path.abspath(state_dir), ".snapshots"))
        self.pools: set[Pool] = set()

    def share_cores(self, spec: ModelSpec) -> tuple[int, bool]:
        """Threads for one of this model's workers, and whether they may spin: only if the front keeps a core."""
        # The two sides of a reload count once.
        specs = {(pool.spec.name, pool.spec.version): pool.spec.settings for pool in self.pools if pool.workers}
        share = max(1, self.cores // max(1, sum(settings.worker_limit for settings in specs.values())))
        in_all = sum(settings.worker_limit * (settings.intra_op_threads or share) for settings in specs.values())
        return spec.settings.intra_op_threads or share, in_all < self.cores


class Consumer(Protocol):
    max_output_bytes: int

    def facts_changed(self) -> None:
        """The model has loaded for the first time."""

    def workers_changed(self) -> None: ...

    def answered(self, worker: Worker, batch: list[Job], report: Done, received: float) -> None: ...

    def failed(self, batch: list[Job], report: Failed) -> None: ...

    def lost(self, held: list[tuple[list[Job], bool]], death: Death | None) -> None: ...


class Pool:
    def __init__(self, machine: Machine, spec: ModelSpec, consumer: Consumer) -> None:
        self.spec = spec
        self.facts: ModelFacts | None = None
        #: Why the latest attempt to load failed; empty after a success.
        self.load_error = ""
        self.load_s = 0.0
        self.workers: list[Worker] = []
        #: A stack, so that under light load the same few workers stay warm and the rest can be seen to be idle.
        self.free: list[Worker] = []
        #: Busy, but with room for a second batch and a reason to be given one.
        self.hungry: list[Worker] = []
        self._leaving: list[Worker] = []
        self._machine = machine
        self._consumer = consumer
        self._deaths_while_loading = 0
        self._snapshot_dir = ""
        machine.pools.add(self)

    @property
    def leaving(self) -> list[Worker]:
        """Retired workers whose process is not yet gone."""
        self._leaving = [worker for worker in self._leaving if not worker.gone.is_set()]
        return self._leaving

    @property
    def loaded_workers(self) -> int:
        return sum(worker.row.state in (READY, BUSY) for worker in self.workers)

    def resize(self, count: int) -> None:
        settings = self.spec.settings
        while len(self.workers) < count:
            number = min(set(range(count)) - {worker.number for worker in self.workers})
            name = f"{self.spec.name}/{self.spec.version}"
            timeouts_s = (settings.load_timeout_s, settings.response_timeout_s)
            self.workers.append(Worker(self._machine.supervisor, self, name, number, timeouts_s))
        while len(self.workers) > count:
            worker = min(self.workers, key=lambda each: (each.row.state in (READY, BUSY), each.idle_since))
            self.workers.remove(worker)
            self._withdraw(worker)
            self.leaving.append(worker)
            worker.retire()

    async def close(self, kill: bool = False) -> None:
        self.resize(0)
        for worker in self.leaving if kill else ():
            worker.kill(None)
        await asyncio.gather(*(worker.gone.wait() for worker in self.leaving))
        self._machine.pools.discard(self)

    async def remove_snapshot(self) -> None:
        """After `close`. Large files take a while to remove."""
        if self._snapshot_dir:
            await asyncio.to_thread(shutil.rmtree, self._snapshot_dir, ignore_errors=True)

    def may_start(self, worker: Worker) -> bool:
        # One worker copies the files and probes the graph; the others are told what it found.
        return self.facts is not None or (worker is self.workers[0] and not self.leaving)

    def start_message(self, worker: Worker) -> Start:
        device_ids = self.spec.settings.device_ids or (0,)
        threads, may_spin = self._machine.share_cores(self.spec)
        device_id = worker.number if device_ids == "all" else device_ids[worker.number % len(device_ids)]
        self._snapshot_dir = self._snapshot_dir or self._machine.snapshots.new_folder()
        cache_dir, max_output_bytes = self._machine.cache_dir, self._consumer.max_output_bytes
        return Start(
            self.spec,
            self.facts,
            device_id,
            threads,
            may_spin,
            cache_dir,
            max_output_bytes,
            self._snapshot_dir,
            len(self.workers) > 1,
        )

    def loaded(self, worker: Worker, report: Loaded) -> None:
        self.load_error, self._deaths_while_loading = "", 0
        self.load_s = worker.idle_since - worker.started
        log.info("%s is ready on %s (pid %d, %.2f s)", worker.label, report.device, worker.row.pid, self.load_s)
        if self.facts is None:
            self._adopt(report)
        self.free.append(worker)
        self._consumer.workers_changed()

    def answered(self, worker: Worker, batch: list[Job], report: Done, received: float) -> None:
        self._release(worker)
        self._consumer.answered(worker, batch, report, received)

    def failed(self, worker: Worker, batch: list[Job], report: Failed) -> None:
        self._release(worker)
        self._consumer.failed(batch, report)

    def stopped(self, worker: Worker, held: list[tuple[list[Job], bool]], death: Death | None) -> None:
        self._withdraw(worker)
        if death and worker.row.state == FAILED:
            self._deaths_while_loading += 1
            is_certain = death.cause in ("load_failed", "startup_timeout")
            if is_certain or self._deaths_while_loading >= _DEATHS_THAT_MEAN_CANNOT_LOAD:
                self.load_error = (
                    death.detail.removeprefix("cannot load: ") if is_certain else f"its worker {death.detail}"
                )
        self._consumer.lost(held, death)
        # The request that did it has had its answer. Backing off would make others wait for a row of such requests.
        if any(had_begun and len(batch) == 1 and not batch[0].wanted for batch, had_begun in held):
            worker.excuse_failures()
        self._consumer.workers_changed()

    def _withdraw(self, worker: Worker) -> None:
        for offered in (self.free, self.hungry):
            if worker in offered:
                offered.remove(worker)

    def _release(self, worker: Worker) -> None:
        if worker in self.hungry:
            self.hungry.remove(worker)
        if not (worker.retiring or worker.working_since):
            self.free.append(worker)

    def _adopt(self, report: Loaded) -> None:
        name = f"{self.spec.name}/{self.spec.version}"
        for warning in (*self.spec.warnings, *report.warnings):
            log.warning("%s: %s", name, warning)
        if report.fallback_reason:
            log.warning("%s runs on the CPU: %s", name, report.fallback_reason)
        if report.placement:
            log.warning("%s runs partly on the CPU: %s", name, report.placement)
        batching = report.facts.batching
        log.info(
            "%s: batching is %s: %s", name, f"on ({batching.size} rows)" if batching.size else "off", batching.reason
        )
        self.facts = report.facts
        self._consumer.facts_changed()
