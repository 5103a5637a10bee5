"""The front's side of one model worker: it is loaded, given batches through its slots, and heard back from."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from time import monotonic
from typing import Protocol

from msgspec import Struct

from edge._native.batcher import Job
from edge._native.rows import gather, scatter
from edge.core.inference import HTTP_INFER, HTTP_PREDICTIONS
from edge.ipc import messages
from edge.ipc.messages import Done, Failed, Loaded, Run, Start
from edge.ipc.slot import Slot
from edge.processes.child import Child
from edge.processes.policy import Death
from edge.processes.states import STARTING
from edge.processes.supervisor import SupervisedProcess, Supervisor

_UNSPLITTABLE = Failed("unsplittable", "an output does not have one row for each input row")
_RECALLED = Failed("internal", "the batch was taken back")


class _Sent(Struct, eq=False, gc=False):
    #: Empty once it has been recalled.
    batch: list[Job]
    number: int
    slots: int
    since: float
    rows: int = 0
    gather_s: float = 0.0
    #: As in `Run`.
    wanted: list[str] | None = None


class Owner(Protocol):
    """Each batch given to `run` comes back through exactly one of the last three calls, or from `recall`."""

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
    """It has two pairs of slots, so that it can hold a second batch and start that the moment the first is done."""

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
        #: The batches that it has answered, by `Done.path`.
        self.runs_by_path: Counter[str] = Counter()
        #: The requests in its latest batch, and in the one before.
        self.recent_requests = (0, 0)
        self._owner = owner
        self._slots: list[Slot] = []
        self._sent: list[_Sent] = []
        self._runs_sent = 0
        self._was_lone = False

    @property
    def holds_two(self) -> bool:
        return len(self._sent) == 2 and bool(self._sent[1].batch)

    @property
    def can_prefetch(self) -> bool:
        """It holds one batch. None is put beside a request that is suspected of ending workers, to share its blame."""
        return len(self._sent) == 1 and not self.retiring and not is_suspect(self._sent[0].batch)

    def run(self, batch: list[Job], now: float) -> None:
        assert self.child and len(self._sent) < 2
        sent = _Sent(batch, self._runs_sent + 1, 1 - self._sent[0].slots if self._sent else 0, now)
        if not self._sent:
            self.begin_work(now)
        self._sent.append(sent)
        try:
            placements, sent.rows = gather(batch, self._slots[2 * sent.slots])
        except OSError as error:
            # Not from here: the owner would answer with the next batch, and nest as deep as its queue is long.
            report = Failed("out_of_memory", f"its slot cannot grow: {error.strerror}")
            asyncio.get_running_loop().call_soon(self._fail_unsent, sent, report)
            return
        self._runs_sent += 1
        self.recent_requests = (len(batch), self.recent_requests[0])
        sent.gather_s = monotonic() - now
        # Lone requests in a row mean a caller that waits for each answer. Under more load the cores have better
        # uses, and gRPC's own threads always need them.
        was_lone, self._was_lone = self._was_lone, len(batch) == 1
        expects_next = was_lone and self._was_lone and batch[0].request.method in (HTTP_INFER, HTTP_PREDICTIONS)
        if batch[0].request.outputs and len(batch) == 1 and batch[0].whole is None:
            sent.wanted = self._fewer_outputs(batch[0])
        self.child.send(messages.encode(Run(placements, sent.slots, expects_next, sent.wanted)))

    def recall(self) -> list[Job]:
        """Takes back the second batch, unless the worker has begun it."""
        if not self.holds_two or not self.row.runs_begun < self._sent[1].number <= self._runs_sent:
            return []
        sent = self._sent[1]
        self.row.recall_run(sent.number)
        batch, sent.batch = sent.batch, []
        return batch

    def may_start(self) -> bool:
        return self._owner.may_start(self)

    def open_descriptors(self) -> Sequence[int]:
        # New slots for each process: the old ones give their memory back, and a dying process cannot write to these.
        for _ in ("inputs", "outputs") * 2:
            self._slots.append(Slot())
        return [slot.fd for slot in self._slots]

    def on_start(self, child: Child) -> None:
        self._runs_sent = 0
        child.send(messages.encode(self._owner.start_message(self)))

    def on_message(self, message: bytes) -> None:
        received = monotonic()
        report = messages.decode_report(message)
        if isinstance(report, Failed) and report.kind == "fatal":
            self.kill(Death("device_error", f"lost its device: {report.message}"))
        elif isinstance(report, Done | Failed) and self._sent and self.report:
            sent, outputs = self._sent[0], self.report.facts.signature.outputs
            if not sent.batch:
                report = _RECALLED
            elif isinstance(report, Done):
                self.runs_by_path[report.path] += 1
                if sent.wanted and len(report.outputs) < len(outputs):
                    outputs = tuple(spec for spec in outputs if spec.name in sent.wanted)
                if not scatter(sent.batch, self._slots[2 * sent.slots + 1], report.outputs, outputs):
                    report = _UNSPLITTABLE
                self.rows, self.gather_s, self.idle_since = sent.rows, sent.gather_s, received
                self.held_s = self.working_since - sent.since
            del self._sent[0]
            self.end_work(received if self._sent else 0.0)
            if isinstance(report, Done):
                self._owner.answered(self, sent.batch, report, received)
            else:
                self._owner.failed(self, sent.batch, report)
        elif isinstance(report, Loaded) and self.row.state == STARTING:
            self.report, self.row.device, self.idle_since = report, report.device, received
            self.on_gpu = report.device != "cpu"
            self.became_ready()
            self._owner.loaded(self, report)
        elif isinstance(report, messages.LoadFailed) and self.row.state == STARTING:
            self.kill(Death("load_failed", f"cannot load: {report.message}"))
        else:
            raise ValueError(f"{type(report).__name__} came out of turn")

    def on_stop(self, death: Death | None) -> None:
        while self._slots:
            self._slots.pop().close()
        held, self._sent = [(sent.batch, self.row.runs_begun >= sent.number) for sent in self._sent], []
        self._owner.stopped(self, held, death)

    def _fewer_outputs(self, job: Job) -> list[str] | None:
        assert self.report
        specs = self.report.facts.signature.outputs
        if len(job.request.outputs) == len(specs):
            return None
        asked = {output.name for output in job.request.outputs}
        return [spec.name for spec in specs if spec.name in asked]

    def _fail_unsent(self, sent: _Sent, report: Failed) -> None:
        if sent in self._sent:
            self._sent.remove(sent)
            if not self._sent:
                self.end_work()
            self._owner.failed(self, sent.batch, report)


def is_suspect(batch: list[Job]) -> bool:
    """Suspects run alone, so the first job tells."""
    return bool(batch) and bool(batch[0].crashes or batch[0].hangs)
