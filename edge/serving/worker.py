"""The front's side of one model worker: its life, and what it is asked and answers."""

import asyncio
import errno
from collections import Counter
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Protocol

from edge._native.batcher import Job
from edge.ipc import messages
from edge.ipc.messages import Done, Failed, Loaded, Start
from edge.processes.child import Child
from edge.processes.policy import Death
from edge.processes.states import STARTING
from edge.processes.supervisor import SupervisedProcess, Supervisor
from edge.serving.link import InFlightBatch, Link
from edge.serving.memory import MemoryBudget
from edge.serving.memory.ledger import Claim, Footprint, Slots


class Owner(Protocol):
    """Each batch given to `run` comes back through exactly one of the last three calls, or from `recall`."""

    memory: MemoryBudget
    footprint: Footprint

    def may_start(self, worker: "Worker") -> bool: ...

    def start_message(self, worker: "Worker") -> Start: ...

    def loaded(self, worker: "Worker", report: Loaded) -> None: ...

    def answered(self, worker: "Worker", batch: list[Job], report: Done, received: float) -> None:
        """The jobs have their outputs."""

    def failed(self, worker: "Worker", batch: list[Job], report: Failed) -> None:
        """The batch is empty if it was recalled."""

    def stopped(self, worker: "Worker", held: list[tuple[list[Job], bool]], death: Death | None) -> None:
        """A process ended. `held` has its batches in order, and whether it had begun each: if not, it is blameless."""


class Worker(SupervisedProcess):
    """A supervised process that holds one version of one model, and at most two batches."""

    role = "worker"

    def __init__(
        self, supervisor: Supervisor, owner: Owner, name: str, number: int, timeouts_s: tuple[float, float]
    ) -> None:
        super().__init__(supervisor, f"{name} worker {number}", *timeouts_s)
        self.number = number
        #: What the current or last process said when it loaded.
        self.report: Loaded | None = None
        self.idle_since = monotonic()
        #: Of the latest batch that it answered: its rows, how long gathering it took, and its wait behind another.
        self.rows = 0
        self.gather_s = self.held_s = 0.0
        self.on_gpu = False
        #: That its session was given for one run.
        self.threads = 0
        #: The batches that it has answered, by `Done.path`.
        self.runs_by_path: Counter[str] = Counter()
        #: The requests in its latest batch, and in the one before.
        self.recent_requests = (0, 0)
        self.claim = Claim(owner.footprint, self.row)
        self._memory = owner.memory
        self._owner = owner
        self._link: Link | None = None
        self._held: list[InFlightBatch] = []

    @property
    def holds_two(self) -> bool:
        return len(self._held) == 2 and bool(self._held[1].batch)

    @property
    def can_prefetch(self) -> bool:
        """It holds one batch. None is put beside a request that is suspected of ending workers, to share its blame."""
        if len(self._held) != 1 or self.retiring or not self._link or self._link.filling:
            return False
        return not is_suspect(self._held[0].batch)

    def run(self, batch: list[Job], now: float) -> None:
        assert self.child and self._link and len(self._held) < 2
        was_idle, recent = not self._held, (len(batch), self.recent_requests[0])
        if not self.claim.is_awake:
            self._memory.runs.wake(self.claim)
        try:
            self._link.send(batch, now, was_idle and recent == (1, 1))
            self.recent_requests = recent
        except OSError as error:
            # Not from here: the owner would answer with the next batch, and nest as deep as its queue is long.
            report = Failed("no_room", f"its slot cannot grow: {error.strerror}")
            if error.errno == errno.ENOMEM:
                report = Failed("no_room", "its inputs", sum(job.size_bytes for job in batch))
            asyncio.get_running_loop().call_soon(self._fail_unsent, self._held[-1], report)
        if was_idle:
            self.begin_work(now)

    def recall(self) -> list[Job]:
        """Takes back the second batch, unless the worker has begun it."""
        if not (self._link and self.holds_two and self.row.runs_begun < self._held[1].number <= self._link.sent_count):
            return []
        held = self._held[1]
        self.row.recall_run(held.number)
        batch, held.batch = held.batch, []
        return batch

    def end_now(self) -> None:
        """The server is exiting, and waits for no more answers."""
        self.kill(None)

    def has_called_since(self, when: float) -> bool:
        """Whether it still waits for another model that it called before then, as only a Python model can."""
        return False

    def may_start(self) -> bool:
        return self._owner.may_start(self)

    def has_room(self, now: float) -> bool:
        return self._memory.loads.may_begin(self.claim, now)

    def open_descriptors(self) -> Sequence[int]:
        if reason := self._memory.loads.begin(self.claim):
            raise OSError(errno.ENOMEM, reason)
        make_room = partial(self._memory.runs.make_room, self.claim)
        # A link for each process: the old one gives its memory back, and a dying process cannot write to this one.
        self._link = Link(self._on_answer, self.reject_message, self._memory.account, make_room)
        self._held = self._link.held
        return self._link.fds

    def on_start(self, child: Child) -> None:
        assert self._link
        self._link.send_long = child.send
        start = self._owner.start_message(self)
        self.threads = start.threads
        child.send(messages.encode(start))

    def on_message(self, message: bytes) -> None:
        assert self._link
        if self.row.state != STARTING:
            self._link.receive(message)
        elif report := self._read_load_report(message):
            self._link.locked_bytes, self._link.outputs = report.locked_bytes, report.facts.signature.outputs
            self._begin_serving(report, self._link)

    def on_exit(self) -> None:
        if 0 < self.claim.load_bytes < self.row.load_peak_bytes:
            # With no reason, this was only too low an estimate, and the next start gets more.
            reason = self._memory.loads.outgrew(self.claim)
            self.kill(Death("load_failed", f"cannot load: {reason}") if reason else None)
        elif self._link:
            self._link.collect_now()

    def on_gone(self) -> None:
        self._memory.loads.forget(self.claim)

    def on_stop(self, death: Death | None) -> None:
        self._memory.loads.stopped(self.claim)
        if self._link:
            self._link.close()
        batches = [(held.batch, self.row.runs_begun >= held.number) for held in self._held]
        self._link, self._held = None, []
        self._owner.stopped(self, batches, death)

    def _read_load_report(self, message: bytes) -> Loaded | None:
        """None if the load has failed, and the process has then been ended."""
        if not isinstance(report := messages.decode_load_report(message), Loaded):
            self.kill(Death("load_failed", f"cannot load: {report.message}"))
        elif reason := self._memory.loads.end(self.claim, report):
            self.kill(Death("load_failed", f"cannot load: {reason}"))
        else:
            return report
        return None

    def _begin_serving(self, report: Loaded, slots: Slots) -> None:
        self.claim.slots = slots
        self.report, self.row.device, self.idle_since = report, report.device, monotonic()
        self.on_gpu = report.device != "cpu"
        self.became_ready()
        self._owner.loaded(self, report)

    def _on_answer(self, held: InFlightBatch, report: Done | Failed, received: float) -> None:
        self.claim.used_at = received
        if isinstance(report, Done):
            self.runs_by_path[report.path] += 1
            self.rows, self.gather_s, self.idle_since = held.rows, held.gather_s, received
            self.held_s = self.working_since - held.since
            self._held.remove(held)
            self.end_work(received if self._held else 0.0)
            self._owner.answered(self, held.batch, report, received)
        elif report.kind == "fatal":
            self.kill(Death("device_error", f"lost its device: {report.message}"))
        else:
            self._held.remove(held)
            if report.kind in ("out_of_memory", "no_room") and self._link:
                self._link.trim()
            self.end_work(received if self._held else 0.0)
            self._owner.failed(self, held.batch, report)

    def _fail_unsent(self, held: InFlightBatch, report: Failed) -> None:
        if held in self._held:
            self._held.remove(held)
            if not self._held:
                self.end_work()
            self._owner.failed(self, held.batch, report)


def is_suspect(batch: list[Job]) -> bool:
    """Suspects run alone, so the first job tells."""
    return bool(batch) and bool(batch[0].crashes or batch[0].hangs)
