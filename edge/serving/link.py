"""The front's link to one worker process: the shared memory, and the batches on their way through it."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from time import monotonic

from edge._native.batcher import Job
from edge._native.channel import CHANNEL_BYTES, Channel, create_bell
from edge._native.rows import gather, scatter
from edge.core.tensors import TensorSpec
from edge.ipc.messages import Done, Failed, Run, decode_answer, encode
from edge.ipc.polling import FRONT_POLL_S, front_polls
from edge.ipc.slot import Slot, create_memory

_UNSPLITTABLE = Failed("unsplittable", "an output does not have one row for each input row")
_RECALLED = Failed("internal", "the batch was taken back")
#: While the front polls for an answer, other connections get their turn this often.
_POLL_TURN_S = 0.00002
_NOT_SENT = 1 << 62


class InFlightBatch:
    """A batch that has been given to a worker and has not come back."""

    def __init__(self, batch: list[Job], lane: int, since: float) -> None:
        #: Empty once it has been recalled.
        self.batch = batch
        self.lane = lane
        self.since = since
        #: Its place among the batches that the process was sent, from 1.
        self.number = _NOT_SENT
        self.rows = 0
        self.gather_s = 0.0
        #: As in `Run`.
        self.wanted: list[str] | None = None


class Link:
    """Carries batches to one worker and answers back. Two pairs of slots let it start one as the last is done.

    No method waits for the worker. `on_answer` gets each batch back, with its outputs copied to its jobs, and
    `on_error` gets what was raised while an answer was taken. If making it raises OSError, nothing is left open.
    """

    def __init__(
        self, on_answer: Callable[[InFlightBatch, Done | Failed, float], None], on_error: Callable[[Exception], None]
    ) -> None:
        #: Oldest first.
        self.held: list[InFlightBatch] = []
        self.sent_count = 0
        #: The model's, once it has loaded.
        self.outputs: tuple[TensorSpec, ...] = ()
        #: What the worker inherits: the channel's three, then the slots.
        self.fds: list[int] = []
        self._on_answer, self._on_error = on_answer, on_error
        self._last_run_s = 0.0
        self._loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as opened:
            for is_bell in (False, True, True):
                self.fds.append(create_bell() if is_bell else create_memory("edge-channel", CHANNEL_BYTES))
                opened.callback(os.close, self.fds[-1])
            self._channel = Channel(*self.fds, is_front=True)
            self._slots = [opened.enter_context(contextlib.closing(Slot())) for _ in ("inputs", "outputs") * 2]
            self._opened: contextlib.ExitStack | None = opened.pop_all()
        self.fds += [slot.fd for slot in self._slots]
        self._loop.add_reader(self._channel.bell, self._on_bell)

    def close(self) -> None:
        """No answer is delivered after this."""
        if self._opened is not None:
            self._loop.remove_reader(self._channel.bell)
            self._opened.close()
            self._opened = None

    def send(self, batch: list[Job], now: float, is_lone: bool) -> bytes | None:
        """Returns the message if it must go on the socket. After an OSError, the batch is held but was not sent."""
        held = InFlightBatch(batch, 1 - self.held[0].lane if self.held else 0, now)
        self.held.append(held)
        placements, held.rows = gather(batch, self._slots[2 * held.lane])
        held.number = self.sent_count = self.sent_count + 1
        held.gather_s = monotonic() - now
        if len(batch) == 1 and batch[0].whole is None and len(batch[0].request.outputs) not in (0, len(self.outputs)):
            asked = {output.name for output in batch[0].request.outputs}
            held.wanted = [spec.name for spec in self.outputs if spec.name in asked]
        message = encode(Run(placements, held.lane, is_lone, held.wanted))
        if not self._channel.post(message):
            return message
        if front_polls(is_lone, self._last_run_s, self._channel.peer_is_awake_elsewhere):
            self._channel.poll(0, False)
            self._loop.call_soon(self._poll, now + FRONT_POLL_S)
        return None

    def collect(self) -> None:
        """Takes the answers in the channel. Later ones ring again, so a quick worker cannot keep the loop here."""
        try:
            for _ in range(len(self.held) or 1):
                if self._opened is None or not (message := self._channel.take()):
                    break
                self._settle(message)
        except Exception as error:
            self._on_error(error)

    def receive(self, message: bytes) -> None:
        """Takes, in its turn, an answer that was too long for the channel."""
        self.collect()
        if self._opened is not None:
            self._channel.skip()
            self._settle(message)
            self.collect()

    def _on_bell(self) -> None:
        self._channel.clear_bell()
        self.collect()

    def _poll(self, until: float) -> None:
        if not self._channel.poll(_POLL_TURN_S, False) and monotonic() < until:
            self._loop.call_soon(self._poll, until)
        else:
            self._channel.arm()
            self.collect()

    def _settle(self, message: bytes) -> None:
        received, report = monotonic(), decode_answer(message)
        for held in self.held:
            if held.number != _NOT_SENT:
                break
        else:
            raise ValueError(f"{type(report).__name__} came out of turn")
        if isinstance(report, Done):
            self._last_run_s, outputs = report.run_s, self.outputs
            if held.wanted and len(report.outputs) < len(outputs):
                outputs = tuple([spec for spec in outputs if spec.name in held.wanted])
            if not held.batch:
                report = _RECALLED
            elif not scatter(held.batch, self._slots[2 * held.lane + 1], report.outputs, outputs):
                report = _UNSPLITTABLE
        self._on_answer(held, report, received)
