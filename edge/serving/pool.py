"""The workers of one deployment: how many there are, whether the model loads, and the state that follows."""

import asyncio
import math
import shutil
from collections.abc import Callable
from functools import cached_property, partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, cast

from edge._native.batcher import Job
from edge.core.errors import LoadError, Unavailable
from edge.core.inference import ModelFacts
from edge.core.spec import ModelSpec
from edge.core.tensors import Tensor
from edge.host.logs import log
from edge.ipc.messages import Done, Failed, Loaded, Start
from edge.processes.policy import Death
from edge.processes.states import BUSY, FAILED, NAMES, READY, can_infer, is_active, why_cannot_infer
from edge.serving.dispatch import Dispatcher
from edge.serving.memory.ledger import Footprint, resting_bytes
from edge.serving.memory.loads import NO_ROOM
from edge.serving.outcomes import Counters
from edge.serving.resources import SharedResources
from edge.serving.servable import ModelSnapshot, ModelState, WorkerSnapshot
from edge.serving.worker import Worker

if TYPE_CHECKING:
    from edge.serving.python.step_calls import StepCalls

# A worker that is killed while it loads says nothing about the model, unless it keeps happening.
_DEATHS_THAT_MEAN_CANNOT_LOAD = 3


class Consumer(Protocol):
    """The Deployment, as its pool sees it."""

    spec: ModelSpec
    facts: ModelFacts | None
    counters: Counters
    max_output_bytes: int
    has_answered: bool
    has_loaded_worker: bool

    def adopt(self, facts: ModelFacts) -> None: ...

    def advance(self) -> None: ...

    def answered(self, worker: Worker, batch: list[Job], report: Done, received: float) -> None: ...

    def failed(self, worker: Worker, batch: list[Job], report: Failed) -> None: ...

    def lost(self, held: list[tuple[list[Job], bool]], death: Death | None) -> None: ...

    def fail_waiting(self, reason: str) -> None: ...


class Pool:
    """Starts and retires one deployment's workers, and hears from them. Only the residency policy calls `resize`."""

    def __init__(self, deployment: Consumer, dispatcher: Dispatcher, shared: SharedResources) -> None:
        self.spec = deployment.spec
        self.label = f"{deployment.spec.name}/{deployment.spec.version}"
        self.dispatcher = dispatcher
        self.workers: list[Worker] = []
        #: Why the latest attempt to load failed; empty after a success.
        self.load_error = ""
        #: When the model was last seen to be unable to load.
        self.failed_at = -math.inf
        #: Callers in `wait_for`.
        self.awaited_by = 0
        self.closed = False
        #: Work outside both the queue and a run: batches that wait for memory, and decoupled requests still open.
        self.deferred = 0
        #: Told a job that a Python model has taken, and will answer after its batch has ended.
        self.on_left_open: Callable[[Job], None] = lambda _: None
        #: For a pool that is one of a model's several: where its workers' numbers start, and who hears of their ends.
        self.first_number = 0
        self.on_stop: Callable[[Death | None], None] | None = None
        self.memory, self.footprint = shared.machine.memory, Footprint(self.spec, shared.machine.has_gpu)
        # The workers' reports on batches go straight to the compiled code.
        self.answered = deployment.answered
        self.failed: Callable[[Worker, list[Job], Failed], None] = deployment.failed
        self._deployment = deployment
        self._router = shared.router
        self._machine, self._residency = shared.machine, shared.residency
        self._leaving: list[Worker] = []
        self._first_report: Loaded | None = None
        self._load_s = 0.0
        self._deaths_while_loading = 0
        #: Set while a task that was found from the files is left out, because a load with it failed. It is tried once.
        self._task_problem, self._may_drop_task = "", bool(self.spec.task and not self.spec.settings.handler)
        self._lost_a_batch = False
        self._last_restart = self._copy_dir = ""
        self._changed = asyncio.Event()
        shared.machine.pools.add(self)

    def leaving(self) -> list[Worker]:
        """Retired workers whose process is not yet gone."""
        if self._leaving:
            self._leaving = [worker for worker in self._leaving if not worker.gone.is_set()]
        return self._leaving

    def loaded_workers(self) -> int:
        return sum(worker.row.state in (READY, BUSY) for worker in self.workers)

    def resting_bytes(self) -> int:
        return resting_bytes(worker.claim for worker in self.workers)

    def has_work(self) -> bool:
        is_running = any(worker.working_since for worker in self.workers + self.leaving())
        return is_running or self.dispatcher.batcher.waiting + self.deferred > 0

    def has_called_since(self, when: float) -> bool:
        return any(worker.has_called_since(when) for worker in self.workers + self.leaving())

    def resize(self, count: int) -> None:
        """Raises Unavailable if the server has no room for another process."""
        self.footprint.is_on_demand = self.spec.settings.min_workers == 0
        timeouts_s = (self.spec.settings.load_timeout_s, self.spec.settings.response_timeout_s)
        while len(self.workers) < count:
            numbers = range(self.first_number, self.first_number + count)
            number = min(set(numbers) - {worker.number for worker in self.workers})
            self.workers.append(self._new_worker(number, timeouts_s))
        while len(self.workers) > count:
            self._retire(min(self.workers, key=lambda each: (each.row.state in (READY, BUSY), each.idle_since)))

    @cached_property
    def step_calls(self) -> "StepCalls":
        from edge.serving.python.step_calls import StepCalls

        return StepCalls()

    def python_admission(self) -> Callable[[Job, list[Tensor]], list[Tensor]]:
        from edge.serving.python.admission import prepare

        return partial(prepare, cast(list[Any], self.workers))

    def demand(self) -> None:
        """For a request that finds no loaded worker: sees that one is on its way, or raises Unavailable."""
        if self.load_error and not self.loaded_workers():
            raise Unavailable(cannot_load(self.spec, self.load_error))
        if not self.workers:
            self._residency.demand(self)

    async def wait_for(self, workers: int) -> None:
        self.awaited_by += 1
        try:
            while self.loaded_workers() < max(1, min(workers, len(self.workers))):
                if self.closed:
                    raise LoadError(f"'{self.spec.name}' was unloaded while it was loading")
                if self.load_error:
                    raise LoadError(self.load_error)
                self.demand()
                await self._changed.wait()
        finally:
            self.awaited_by -= 1

    async def close(self, reason: str, at_once: bool) -> None:
        while self.has_work() and not at_once:
            await asyncio.sleep(0.01)
        self.closed = True
        while self.workers:
            self._retire(self.workers[-1])
        for worker in self.leaving() if at_once else ():
            worker.end_now()
        await asyncio.gather(*(worker.gone.wait() for worker in self.leaving()))
        self._machine.pools.discard(self)
        self._deployment.fail_waiting(reason)
        self._notify()
        if self._copy_dir:
            await asyncio.to_thread(shutil.rmtree, self._copy_dir, ignore_errors=True)

    def snapshot(self, now: float) -> ModelSnapshot:
        deployment, settings = self._deployment, self.spec.settings
        workers = [_worker_snapshot(worker, now) for worker in self.workers]
        state, reason = self._state(workers)
        active = sum([is_active(worker.row, now, settings.max_retry_timeout_s) for worker in self.workers])
        # A model that has failed without ever loading gets no grace.
        if deployment.facts is None and any(worker.row.recovering_since for worker in self.workers):
            active = 0
        claims = [worker.claim for worker in self.workers + self.leaving()]
        return ModelSnapshot(
            spec=deployment.spec,
            facts=deployment.facts,
            state=state,
            reason=reason,
            load_error=self.load_error,
            load_s=self._load_s,
            workers=workers,
            leaving=[_worker_snapshot(worker, now) for worker in self.leaving()],
            active_workers=active,
            queued_requests=self.dispatcher.batcher.waiting,
            last_restart=self._last_restart,
            unproved_reason=self._why_unproved(
                self.spec.path if self.spec.backend == "python" else settings.handler or ""
            ),
            counters=deployment.counters,
            model_bytes=resting_bytes(claims),
            run_bytes=sum([claim.run_bytes for claim in claims]),
        )

    def may_start(self, worker: Worker) -> bool:
        # One worker copies the files and probes the graph; the others are told what it found.
        return self._first_report is not None or (worker is self.workers[0] and not self.leaving())

    def start_message(self, worker: Worker) -> Start:
        device_ids = self.spec.settings.device_ids or (0,)
        threads, may_spin = self._machine.share_cores(self.spec)
        device_id = worker.number if device_ids == "all" else device_ids[worker.number % len(device_ids)]
        self._copy_dir = self._copy_dir or self._machine.copies.new_folder()
        cache_dir, max_output_bytes = self._machine.cache_dir, self._deployment.max_output_bytes
        return Start(
            self.spec,
            self._first_report.facts if self._first_report else None,
            device_id,
            threads,
            may_spin,
            cache_dir,
            max_output_bytes,
            self._copy_dir,
            len(self.workers) > 1,
            self._machine.cores,
            worker.number,
            self._task_problem,
        )

    def loaded(self, worker: Worker, report: Loaded) -> None:
        self.load_error, self._deaths_while_loading = "", 0
        self._load_s = worker.idle_since - worker.started
        log.info("%s is ready on %s (pid %d, %.2f s)", worker.label, report.device, worker.row.pid, self._load_s)
        if self._first_report is None:
            self._adopt(report)
        if self._lost_a_batch:
            # Native code often aborts when it is refused memory, so the retries get all that can be had.
            self._lost_a_batch = False
            self.memory.runs.wake(worker.claim)
            self.memory.runs.lend(worker.claim, self.memory.account.spare_bytes // 3, 0, monotonic())
        self.dispatcher.release(worker)
        self.workers_changed()

    def stopped(self, worker: Worker, held: list[tuple[list[Job], bool]], death: Death | None) -> None:
        self.dispatcher.withdraw(worker)
        if death:
            self._last_restart, restarts = death.detail, self._deployment.counters.restarts_by_cause
            restarts[death.cause] = restarts.get(death.cause, 0) + 1
        if death and worker.row.state == FAILED:
            self._deaths_while_loading += 1
            if death.cause in ("load_failed", "startup_timeout"):
                self._fail_load(death, death.detail.removeprefix("cannot load: "))
            elif self._deaths_while_loading >= _DEATHS_THAT_MEAN_CANNOT_LOAD:
                self._fail_load(death, f"its worker {death.detail}")
        if len(held) > 1 and held[1][0]:
            log.debug("%s has ended, so its prefetched batch goes back to the queue", worker.label)
        if death and death.cause == "crash" and "SIGKILL" not in death.detail:
            self._lost_a_batch = any(batch and had_begun for batch, had_begun in held)
        if self.on_stop:
            self.on_stop(death)
        self._deployment.lost(held, death)
        # The request that did it has had its answer. Backing off would make others wait for a row of such requests.
        if any(had_begun and len(batch) == 1 and not batch[0].wanted for batch, had_begun in held):
            worker.excuse_failures()
        self.workers_changed()

    def workers_changed(self) -> None:
        self._deployment.has_loaded_worker = self.loaded_workers() > 0
        if self.load_error and not self.loaded_workers():
            self._residency.load_failed(self, monotonic())
            self._deployment.fail_waiting(cannot_load(self.spec, self.load_error))
        self._notify()
        self._deployment.advance()

    def _fail_load(self, death: Death, reason: str) -> None:
        """Nobody asked for a found task, so a first load that it may have made too large or slow is tried without."""
        may_be_the_task = death.cause != "load_failed" or NO_ROOM in reason
        if self._may_drop_task and may_be_the_task and not self._has_done_task():
            self._task_problem, self._may_drop_task = f"the model did not load with it: {reason}", False
            self.footprint.forget_loads()
            return
        self.load_error = reason
        if self._first_report is None:
            self._task_problem = ""

    def _has_done_task(self) -> bool:
        """Of any version of the model, since an update must not take the task from its callers."""
        versions = self._router.versions(self.spec.name).values()
        return any(each.facts and each.facts.working_task for each in versions)

    def _new_worker(self, number: int, timeouts_s: tuple[float, float]) -> Worker:
        supervisor = self._machine.supervisor
        if self.spec.backend != "python":
            return Worker(supervisor, self, self.label, number, timeouts_s)
        from edge.serving.python.worker import PythonWorker

        return PythonWorker(supervisor, self, self._deployment, self._router, number, timeouts_s)

    def _retire(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self.dispatcher.withdraw(worker)
        self._leaving.append(worker)
        self._deployment.has_loaded_worker = self.loaded_workers() > 0
        worker.claim.is_leaving = True
        worker.retire()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _adopt(self, report: Loaded) -> None:
        for warning in (*self.spec.warnings, *report.warnings):
            log.warning("%s: %s", self.label, warning)
        if report.fallback_reason:
            log.warning("%s runs on the CPU: %s", self.label, report.fallback_reason)
        if report.placement:
            log.warning("%s runs partly on the CPU: %s", self.label, report.placement)
        size, reason = report.facts.batching.size, report.facts.batching.reason
        log.info("%s: batching is %s: %s", self.label, f"on ({size} rows)" if size else "off", reason)
        if (task := report.facts.task) and task.problem:
            log.info("%s takes only tensors, as it cannot work as %s: %s", self.label, task.name, task.problem)
        self._first_report, self._may_drop_task = report, False
        self._deployment.adopt(report.facts)

    def _state(self, workers: list[WorkerSnapshot]) -> tuple[ModelState, str]:
        problems = [worker.problem for worker in workers]
        if "" in problems:
            return "ready", ""
        if self.load_error:
            return "failed", f"cannot load: {self.load_error}"
        has_loaded = any(worker.row.has_loaded for worker in self.workers)
        state: ModelState = "recovering" if has_loaded else "loading" if workers else "on_demand"
        # Unloaded, or loading for a request, is how an on-demand model should be.
        if not (self.spec.settings.min_workers or has_loaded):
            return state, ""
        return state, f"no worker can infer ({', '.join(problems)})" if self._first_report else "loading"

    def _why_unproved(self, handler: str) -> str:
        if not handler.endswith(".py") or self._deployment.has_answered:
            return ""
        if any(worker.report and worker.report.sample for worker in self.workers):
            return ""
        if self.spec.backend == "python":
            return "execute is unproved: it has answered no request yet, and there is no model_warmup or warmup.json"
        return f"{handler} is unproved: it has answered no request yet, and no warmup.json holds a file for it"


def cannot_load(spec: ModelSpec, why: object) -> str:
    return f"model '{spec.name}' version {spec.version} cannot load: {why}"


def _worker_snapshot(worker: Worker, now: float) -> WorkerSnapshot:
    row = worker.row
    return WorkerSnapshot(
        number=worker.number,
        threads=worker.threads,
        server_index=row.index,
        state=NAMES[row.state],
        problem="" if can_infer(row, now) else why_cannot_infer(row),
        is_loaded=row.state in (READY, BUSY),
        pid=row.pid,
        memory_bytes=row.memory_bytes if row.pid else 0,
        device=row.device,
        started=worker.started,
        report=worker.report,
        runs_by_path=dict(worker.runs_by_path),
    )
