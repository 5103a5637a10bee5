"""The front's link to one worker process: the shared memory, and the batches on their way through it."""

import asyncio
import contextlib
import errno
import os
from collections.abc import Callable
from functools import partial

from edge._native.account import Account, Charge
from edge._native.batcher import Job
from edge._native.channel import CHANNEL_BYTES, Channel, create_bell
from edge._native.clock import monotonic
from edge._native.rows import gather, scatter
from edge.core.tensors import TensorSpec
from edge.ipc.messages import Done, Failed, Placement, Run, decode_answer, encode
from edge.ipc.polling import FRONT_POLL_S, front_polls
from edge.ipc.slot import Slot, create_memory
from edge.serving.stepped_copy import Copies, SteppedCopy

_UNSPLITTABLE = Failed("unsplittable", "an output does not have one row for each input row")
_RECALLED = Failed("internal", "the batch was taken back")
#: While the front polls for an answer, other connections get their turn this often.
_POLL_TURN_S = 0.00002
_NOT_SENT = 1 << 62
#: An input slot is counted in steps of this.
_SLOT_STEP_BYTES = 64 * 1024
#: More than this is copied in steps.
_STEPPED_BYTES = 6 << 20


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
    `on_error` gets what was raised while an answer was taken. `make_room` is asked before a slot grows, and for
    outputs that the account has no room for. If making it raises OSError, nothing is left open.
    """

    def __init__(
        self,
        on_answer: Callable[[InFlightBatch, Done | Failed, float], None],
        on_error: Callable[[Exception], None],
        account: Account,
        make_room: Callable[[int], bool],
    ) -> None:
        #: Oldest first.
        self.held: list[InFlightBatch] = []
        self.sent_count = 0
        #: The model's, once it has loaded.
        self.outputs: tuple[TensorSpec, ...] = ()
        #: What the worker inherits: the channel's three, then the slots.
        self.fds: list[int] = []
        #: The memory of both input slots, and the start of each slot that must never be emptied.
        self.input_bytes = self.locked_bytes = 0
        self._on_answer, self._on_error = on_answer, on_error
        self._account, self._make_room = account, make_room
        #: By lane: how far its input slot has been written, and whether it is to be emptied once it is free.
        self._filled_bytes, self._should_trim = [0, 0], [False, False]
        #: Of the last batch's inputs, and of the first one's outputs. No other may follow either until it is done.
        self.filling: SteppedCopy | None = None
        self._copying: SteppedCopy | None = None
        #: Sends a batch's message if it is too long for the channel.
        self.send_long: Callable[[bytes], None] | None = None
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
            for copy in filter(None, (self.filling, self._copying)):
                copy.cancel()
            self._opened = self.filling = self._copying = self.send_long = None

    def output_bytes(self) -> int:
        """The memory of both output slots, besides what is page-locked."""
        return sum([max(0, slot.filled_bytes() - self.locked_bytes) for slot in self._slots[1::2]])

    def trim(self) -> None:
        """Gives back the slots' memory: now for a lane that is free, and else before its next batch."""
        self._should_trim = [True, True]
        for lane in {0, 1} - {held.lane for held in self.held}:
            self._trim_lane(lane)

    def send(self, batch: list[Job], now: float, is_lone: bool) -> None:
        """After an OSError, the batch is held but was not sent."""
        held = InFlightBatch(batch, 1 - self.held[0].lane if self.held else 0, now)
        self.held.append(held)
        if self._should_trim[held.lane]:
            self._trim_lane(held.lane)
        size_bytes = 0
        for job in batch:
            size_bytes += job.size_bytes
        if size_bytes > self._filled_bytes[held.lane] + _SLOT_STEP_BYTES:
            self._grow_lane(held.lane, size_bytes)
        later: Copies | None = [] if size_bytes > _STEPPED_BYTES else None
        placements, held.rows = gather(batch, self._slots[2 * held.lane], later)
        if later:
            self.filling = SteppedCopy(later, partial(self._post, held, placements, is_lone))
            self.filling.start()
        else:
            self._post(held, placements, is_lone)

    def _post(self, held: InFlightBatch, placements: list[Placement], is_lone: bool) -> None:
        batch, now, self.filling = held.batch, held.since, None
        held.number = self.sent_count = self.sent_count + 1
        held.gather_s = monotonic() - now
        if len(batch) == 1 and batch[0].whole is None and len(batch[0].request.outputs) not in (0, len(self.outputs)):
            asked = {output.name for output in batch[0].request.outputs}
            held.wanted = [spec.name for spec in self.outputs if spec.name in asked]
        message = encode(Run(placements, held.lane, is_lone, held.wanted))
        if not self._channel.post(message):
            assert self.send_long
            self.send_long(message)
        elif front_polls(is_lone, self._last_run_s, self._channel.peer_is_awake_elsewhere):
            self._channel.poll(0, False)
            self._loop.call_soon(self._poll, now + FRONT_POLL_S)

    def collect(self) -> None:
        """Takes the answers in the channel. Later ones ring again, so a quick worker cannot keep the loop here."""
        try:
            for _ in range(len(self.held) or 1):
                if self._opened is None or self._copying is not None or not (message := self._channel.take()):
                    break
                self._settle(message)
        except Exception as error:
            self._on_error(error)

    def collect_now(self) -> None:
        """As `collect`, without giving the loop a turn."""
        self.collect()
        while self._copying is not None:
            self._copying.finish_now()
            self.collect()

    def receive(self, message: bytes) -> None:
        """Takes, in its turn, an answer that was too long for the channel."""
        self.collect_now()
        if self._opened is not None:
            self._channel.skip()
            self._settle(message)
            self.collect()

    def _grow_lane(self, lane: int, size_bytes: int) -> None:
        if not self._make_room(size_bytes - self._filled_bytes[lane]):
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        self._filled_bytes[lane] = size_bytes
        self.input_bytes = sum(self._filled_bytes)
        self._make_room(0)

    def _trim_lane(self, lane: int) -> None:
        self._should_trim[lane], self._filled_bytes[lane] = False, 0
        self.input_bytes = sum(self._filled_bytes)
        for slot in self._slots[2 * lane : 2 * lane + 2]:
            slot.empty(self.locked_bytes)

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
            if held.batch and (facts := held.batch[0].facts) is not None and facts.task is not None:
                # A batch for the model's task has outputs of its own.
                outputs = facts.signature.outputs
            if held.wanted and len(report.outputs) < len(outputs):
                wanted = set(held.wanted)
                outputs = tuple([spec for spec in outputs if spec.name in wanted])
            size_bytes = 0
            for placement in report.outputs:
                size_bytes += placement[3]
            later: Copies | None = [] if size_bytes > _STEPPED_BYTES else None
            if not held.batch:
                report = _RECALLED
            elif not (self._account.has_room(size_bytes) or self._make_room(size_bytes)):
                report = Failed("no_room", "its outputs", size_bytes)
            elif not scatter(held.batch, self._slots[2 * held.lane + 1], report.outputs, outputs, later):
                report = _UNSPLITTABLE
            elif later:
                charge = Charge(self._account)
                charge.set(size_bytes)
                self._copying = SteppedCopy(later, partial(self._on_copied, charge, held, report, received))
                self._copying.start()
                return
        self._on_answer(held, report, received)

    def _on_copied(self, charge: Charge, held: InFlightBatch, report: Done, received: float) -> None:
        self._copying = None
        charge.set(0)
        try:
            self._on_answer(held, report, received)
        except Exception as error:
            self._on_error(error)
        self._loop.call_soon(self.collect)
