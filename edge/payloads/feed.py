"""The front's side of one processor: a bounded buffer, emptied into a supervised process one delivery at a time."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Sequence
from time import monotonic

from msgspec import Struct, structs

from edge._native.call_buffer import CallBuffer
from edge.core.settings import Settings
from edge.host.logs import FloodGuard, log
from edge.payloads import messages
from edge.payloads.headers import HeaderFilter, ReplayProof
from edge.payloads.messages import Call, Delivery, Piece, Start
from edge.payloads.uri import ProcessorSpec
from edge.processes.child import Child
from edge.processes.policy import Death
from edge.processes.states import READY, STARTING
from edge.processes.supervisor import SupervisedProcess, Supervisor

# Writing one message holds the loop, so this bounds how long: about 200 small calls, or a slice of a large one.
_MESSAGE_BYTES = 256 * 1024
_STARTUP_TIMEOUT_S = 120.0
_WARN_EVERY_S = 60.0


class ProcessorStatistics(Struct, frozen=True):
    """What has become of the calls that were selected for one processor."""

    #: Unique in a server, and free of credentials and paths.
    label: str
    #: Processed without an error; for a receiver, accepted by it.
    delivered_calls: int
    #: Lost for want of room, in the buffer or on disk.
    dropped_calls: int
    #: The processor raised, crashed or hung on them, or the receiver refused them.
    failed_calls: int
    buffered_calls: int
    buffered_bytes: int
    restarts: int
    #: On disk, waiting for a receiver.
    spooled_bytes: int = 0


class Feed(SupervisedProcess):
    role = "payloads"

    def __init__(
        self,
        supervisor: Supervisor,
        spec: ProcessorSpec,
        settings: Settings,
        id_prefix: str,
        allowed_headers: HeaderFilter | None,
        proof: ReplayProof,
    ) -> None:
        # A receiver's timeout is for its socket, not for writing the spool.
        self._hang_s = spec.timeout_s if spec.kind != "http" else _STARTUP_TIMEOUT_S
        super().__init__(supervisor, f"payload processor {spec.label}", _STARTUP_TIMEOUT_S, self._hang_s)
        self._spec, self._settings = spec, settings
        limits = (settings.payload_buffer_calls, settings.payload_buffer_bytes)
        #: The first `_in_flight` of its calls are with the process, and the first `_due` are to go.
        self._buffer = CallBuffer(Call, spec, *limits, id_prefix, allowed_headers, proof.holds, self._end_interval_soon)
        self.observe = self._buffer.observe
        self._in_flight = self._lost_in_flight = self._due = 0
        self._unsent: Iterator[Piece | Delivery] = iter(())
        #: The process counts each call as it begins it. These are that count before the delivery, and when last seen.
        self._begun_before = self._begun_seen = 0
        self._delivered = self._dropped_by_process = self._failed = self._restarts = self._spooled_bytes = 0
        self._dropped_when_warned, self._warn_at = 0, 0.0
        self._cannot_start = self._was_excused = False
        self._log_fds: list[int] = []
        self._notices = FloodGuard(burst=10, per_second=0.2)
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(settings.payload_interval_secs, self._tick)

    @property
    def _dropped(self) -> int:
        return self._buffer.dropped + self._dropped_by_process

    def statistics(self) -> ProcessorStatistics:
        counts = (self._delivered, self._dropped, self._failed, len(self._buffer), self._buffer.size_bytes)
        return ProcessorStatistics(self._spec.label, *counts, self._restarts, self._spooled_bytes)

    async def close(self, deadline: float) -> None:
        self._timer.cancel()
        while self._buffer and not self._cannot_start and monotonic() < deadline:
            self._end_interval()
            await asyncio.sleep(0.01)
        self.retire(max(0.0, deadline - monotonic()))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.gone.wait(), deadline - monotonic())
        if self._buffer:
            log.warning("%s did not take its last %d calls", self.label, len(self._buffer))
        self.kill(None)

    def open_descriptors(self) -> Sequence[int]:
        # The logger writes to the server's log itself: relaying its lines would cost callers their time.
        if self._spec.kind == "logger":
            self._log_fds.append(os.dup(2))
        return self._log_fds

    def on_start(self, child: Child) -> None:
        child.send(messages.encode(Start(self._spec, self._settings.log_format, self._settings.log_level)))

    def on_message(self, message: bytes) -> None:
        match messages.decode_report(message):
            case messages.Taken() if self._in_flight:
                if not self._send_part():
                    self._count_delivered(self._in_flight)
                    self._release(self._in_flight)
                    self.end_work()
                    self._send()
            case messages.Tally(delivered, dropped, failed, spooled_bytes):
                self._delivered += delivered
                self._dropped_by_process += dropped
                self._failed += failed
                self._lost_in_flight += dropped + failed
                self._spooled_bytes = self._spooled_bytes if spooled_bytes is None else spooled_bytes
            case messages.Notice(level, text):
                self._notices.log(level, "%s: %s", self.label, text)
            case messages.Ready() if self.row.state == STARTING:
                self._cannot_start = False
                self.became_ready()
                log.info("%s is ready (pid %d)", self.label, self.row.pid)
                self._send()
            case messages.CannotStart(reason):
                self.kill(Death("load_failed", f"cannot start: {reason}"))
            case report:
                raise ValueError(f"{type(report).__name__} came out of turn")

    def check(self, now: float) -> None:
        # The timeout is for one call, not for a delivery of many.
        if self.working_since and self.row.runs_begun != self._begun_seen:
            self._begun_seen, self.working_since = self.row.runs_begun, now
        super().check(now)

    def kill(self, death: Death | None) -> None:
        if death and death.cause == "hang":
            death = Death("hang", f"did not return within {self._hang_s:g} s (timeout_secs)")
        super().kill(death)

    def on_stop(self, death: Death | None) -> None:
        while self._log_fds:
            os.close(self._log_fds.pop())
        if death is None:
            return
        self._restarts += 1
        self._cannot_start = death.cause == "load_failed"
        if self._in_flight:
            # The call in hand is given up, or it could end every process to come. A flush counts as one call more.
            reached = self.row.runs_begun - self._begun_before
            if not (reached or self._was_excused):
                # It may have been syncing, or dead already. Only a second time is the first call to blame.
                self._was_excused, self._in_flight = True, 0
                return
            reached = max(1, reached)
            self._failed += reached <= self._in_flight
            self._count_delivered(min(reached - 1, self._in_flight))
            self._release(min(reached, self._in_flight))

    def _tick(self) -> None:
        self._timer = self._loop.call_later(self._settings.payload_interval_secs, self._tick)
        self._end_interval()
        if self._dropped > self._dropped_when_warned and monotonic() >= self._warn_at:
            log.warning("%s had no room for %d calls", self.label, self._dropped - self._dropped_when_warned)
            self._dropped_when_warned, self._warn_at = self._dropped, monotonic() + _WARN_EVERY_S

    def _end_interval(self) -> None:
        # An interval that is still being delivered is not made longer, so that its flush does come.
        self._due = self._due or len(self._buffer)
        self._send()

    def _end_interval_soon(self) -> None:
        if not self._due:
            self._due = len(self._buffer)
            self._loop.call_soon(self._send)

    def _send(self) -> None:
        if not self._due or self.row.state != READY:
            return
        calls, total = self._buffer.oldest(self._due, _MESSAGE_BYTES)
        delivery = Delivery(calls, flush=len(calls) == self._due)
        self._unsent = _in_pieces(delivery) if total > _MESSAGE_BYTES else iter((delivery,))
        self._in_flight, self._lost_in_flight = len(calls), 0
        self._begun_before = self._begun_seen = self.row.runs_begun
        self.begin_work(monotonic())
        self._send_part()

    def _send_part(self) -> bool:
        if (part := next(self._unsent, None)) is None:
            return False
        assert self.child
        self.child.send(messages.encode(part))
        return True

    def _count_delivered(self, finished: int) -> None:
        # A receiver's calls are only spooled by now, and are counted as it accepts them.
        if self._spec.kind != "http":
            self._delivered += max(0, finished - self._lost_in_flight)

    def _release(self, count: int) -> None:
        self._buffer.release(count)
        self._due -= count
        self._in_flight, self._was_excused, self._unsent = 0, False, iter(())


def _in_pieces(delivery: Delivery) -> Iterator[Piece | Delivery]:
    (call,) = delivery.calls
    tensors = call.inputs + call.outputs
    for position, tensor in enumerate(tensors):
        data = memoryview(tensor.data)
        for start in range(0, len(data), _MESSAGE_BYTES):
            yield Piece(position, data[start : start + _MESSAGE_BYTES])
    bare = [structs.replace(tensor, data=b"") for tensor in tensors]
    split = len(call.inputs)
    yield Delivery([structs.replace(call, inputs=bare[:split], outputs=bare[split:])], delivery.flush)
