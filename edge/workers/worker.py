"""The front's side of one model worker: it is loaded, given batches through its slots, and heard back from."""

import asyncio
from collections.abc import Sequence
from time import monotonic
from typing import Protocol

from edge._native.batcher import Job, gather, scatter
from edge.ipc import messages
from edge.ipc.messages import Done, Failed, Loaded, Run, Start
from edge.ipc.slot import Slot
from edge.workers.child import Child
from edge.workers.policy import Death
from edge.workers.states import STARTING
from edge.workers.supervisor import Seat, Supervisor

_UNSPLITTABLE = Failed("unsplittable", "an output does not have one row for each input row")


class Owner(Protocol):
    """Each batch given to `run` comes back through exactly one of the last three calls."""

    def may_start(self, worker: "Worker") -> bool: ...

    def start_message(self, worker: "Worker") -> Start: ...

    def loaded(self, worker: "Worker", report: Loaded) -> None: ...

    def answered(self, worker: "Worker", batch: list[Job], report: Done, received: float) -> None:
        """The jobs have their outputs, and the worker can take another batch."""

    def failed(self, worker: "Worker", batch: list[Job], report: Failed) -> None: ...

    def stopped(self, worker: "Worker", batch: list[Job], had_begun: bool, death: Death | None) -> None:
        """A process ended, with or without a batch. One that it had not begun cannot be what ended it."""


class Worker(Seat):
    role = "worker"

    def __init__(
        self, supervisor: Supervisor, owner: Owner, name: str, number: int, timeouts_s: tuple[float, float]
    ) -> None:
        super().__init__(supervisor, f"{name} worker {number}", *timeouts_s)
        self.number = number
        #: What the current or last process said when it loaded.
        self.report: Loaded | None = None
        self.idle_since = monotonic()
        #: Of the latest batch: its rows, and how long gathering it took.
        self.rows = 0
        self.gather_s = 0.0
        self._owner = owner
        self._slots: list[Slot] = []
        self._batch: list[Job] = []
        self._runs_sent = 0

    def run(self, batch: list[Job], now: float) -> None:
        assert self.child
        self._batch = batch
        self._runs_sent += 1
        self.begin_work(now)
        try:
            placements, self.rows = gather(batch, self._slots[0])
        except OSError as error:
            # Not from here: the owner would answer with the next batch, and nest as deep as its queue is long.
            report = Failed("out_of_memory", f"its slot cannot grow: {error.strerror}")
            asyncio.get_running_loop().call_soon(self._fail_unsent, batch, report)
            return
        self.gather_s = monotonic() - now
        self.child.send(messages.encode(Run(placements)))

    def may_start(self) -> bool:
        return self._owner.may_start(self)

    def open_descriptors(self) -> Sequence[int]:
        # New slots for each process: the old ones give their memory back, and a dying process cannot write to these.
        for _ in ("inputs", "outputs"):
            self._slots.append(Slot())
        return [slot.fd for slot in self._slots]

    def on_start(self, child: Child) -> None:
        self._runs_sent = 0
        child.send(messages.encode(self._owner.start_message(self)))

    def on_message(self, message: bytes) -> None:
        received = monotonic()
        report = messages.decode_report(message)
        batch = self._batch
        if isinstance(report, Done) and batch and self.report:
            has_rows = scatter(batch, self._slots[1], report.outputs, self.report.facts.signature.outputs)
            self.idle_since = received
            self._end_batch()
            if has_rows:
                self._owner.answered(self, batch, report, received)
            else:
                self._owner.failed(self, batch, _UNSPLITTABLE)
        elif isinstance(report, Failed) and batch:
            if report.kind == "fatal":
                self.kill(Death("device_error", f"lost its device: {report.message}"))
            else:
                self._end_batch()
                self._owner.failed(self, batch, report)
        elif isinstance(report, Loaded) and self.row.state == STARTING:
            self.report, self.row.device, self.idle_since = report, report.device, received
            self.became_ready()
            self._owner.loaded(self, report)
        elif isinstance(report, messages.LoadFailed) and self.row.state == STARTING:
            self.kill(Death("load_failed", f"cannot load: {report.message}"))
        else:
            raise ValueError(f"{type(report).__name__} came out of turn")

    def on_stop(self, death: Death | None) -> None:
        while self._slots:
            self._slots.pop().close()
        batch, self._batch = self._batch, []
        self._owner.stopped(self, batch, self.row.runs_begun >= self._runs_sent, death)

    def _fail_unsent(self, batch: list[Job], report: Failed) -> None:
        if batch is self._batch:
            self._runs_sent -= 1
            self._end_batch()
            self._owner.failed(self, batch, report)

    def _end_batch(self) -> None:
        self._batch = []
        self.end_work()
