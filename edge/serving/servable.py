"""What the rest of the server sees of a served model: the Servable interface, and a snapshot of its state."""

from collections.abc import Awaitable
from typing import Literal, Protocol

from msgspec import Struct

from edge._native.batcher import Job
from edge.core.errors import EdgeError
from edge.core.inference import ModelFacts
from edge.core.spec import ModelSpec
from edge.ipc.messages import Loaded
from edge.serving.outcomes import Counters

ModelState = Literal["ready", "on_demand", "loading", "recovering", "failed"]


class WorkerSnapshot(Struct, frozen=True, gc=False):
    #: Among its model's workers, and among all of the server's.
    number: int
    server_index: int
    #: One of `processes.states.NAMES`.
    state: str
    #: Empty if it can infer. Otherwise its state, or "frozen" or "dying" for one that is still listed as loaded.
    problem: str
    is_loaded: bool
    #: Both are 0 while it has no process.
    pid: int
    memory_bytes: int
    device: str
    #: On the clock of `time.monotonic`; 0 before its first start.
    started: float
    #: What its current or last process said when it loaded.
    report: Loaded | None
    runs_by_path: dict[str, int]
    #: For one run of its session; 0 if it has none.
    threads: int = 0


class ModelSnapshot(Struct, frozen=True, gc=False):
    """The state of one version at one moment. Every report on a model is made from this."""

    spec: ModelSpec
    facts: ModelFacts | None
    state: ModelState
    #: Why it is not ready; empty when it is.
    reason: str
    #: Why the latest attempt to load failed; empty after a success.
    load_error: str
    load_s: float
    workers: list[WorkerSnapshot]
    #: Retired, but with a process still.
    leaving: list[WorkerSnapshot]
    #: Those that `/ping` counts: loaded, on their first start, or within their time to recover.
    active_workers: int
    queued_requests: int
    #: What happened to the latest worker that was lost.
    last_restart: str
    #: Set until a user's handler has answered a request, or the file in `warmup.json`.
    unproved_reason: str
    #: The running totals themselves, because a copy would be most of the cost of a health check.
    counters: Counters
    #: Its part of the memory budget: its workers at rest, and what they hold or may take for runs.
    model_bytes: int = 0
    run_bytes: int = 0
    #: None for a model without sequences.
    open_sequences: int | None = None

    @property
    def loaded_workers(self) -> int:
        return sum(worker.is_loaded for worker in self.workers)

    @property
    def threads(self) -> int:
        return max((worker.threads for worker in self.workers), default=0)

    @property
    def devices(self) -> str:
        return ",".join(sorted({worker.device for worker in self.workers} - {""}))

    @property
    def memory_bytes(self) -> int:
        return sum(worker.memory_bytes for worker in self.workers)

    @property
    def reports(self) -> list[Loaded]:
        return [worker.report for worker in self.workers if worker.report]


class Servable(Protocol):
    """Something that answers requests under a name and version. It may pass them on to other Servables."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def facts(self) -> ModelFacts | None:
        """Its signature and batching; None until it has first loaded."""

    @property
    def counters(self) -> Counters: ...

    def admit(self, job: Job) -> None:
        """Becomes the job's `owner` and later ends it through `Outcomes`, or raises EdgeError."""

    def cancel(self, job: Job, error: EdgeError) -> None:
        """Ends a job with this error and counts it, admitted or not, unless it has ended already."""

    def withdraw(self, job: Job) -> bool:
        """Forgets a job that has not begun to run, as if it had never come. Returns whether it could."""

    def status(self) -> ModelSnapshot:
        """Never loads the model or waits for a worker."""

    def loaded(self, workers: int) -> Awaitable[None]:
        """Waits for this many loaded workers, or all if it has fewer; with none, it asks for one. Raises LoadError."""

    def close(self, reason: str, at_once: bool) -> Awaitable[None]:
        """Answers the requests that it holds, or with `at_once` fails them for this reason, and ends its processes."""


class Splitter(Protocol):
    """Chooses among one model's versions, for the requests that name none."""

    def pick(self, now: float) -> Servable:
        """The next one's."""

    def route(self, job: Job, chosen: Servable | None) -> Servable:
        """This job's. `chosen` is the one that its request was decoded for, if any."""
