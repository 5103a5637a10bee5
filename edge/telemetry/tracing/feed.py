"""The front's side of the exporter: a bounded buffer of traces, emptied into a supervised process."""

import asyncio
import contextlib
import logging
from collections import deque
from time import monotonic

from edge.host.logs import FloodGuard
from edge.processes.child import Child
from edge.processes.policy import Death
from edge.processes.states import READY, STARTING
from edge.processes.supervisor import SupervisedProcess, Supervisor
from edge.telemetry.tracing import messages
from edge.telemetry.tracing.config import TraceConfig
from edge.telemetry.tracing.messages import Trace

_BUFFER_BYTES, _MESSAGE_BYTES = 8 << 20, 256 << 10
# What a trace and each of its calls are taken to hold, without tensors.
_PART_BYTES = 1024
_INTERVAL_S = 0.2
_TIMEOUT_S = 120.0
#: A collector that is down must not hold up a shutdown.
_CLOSING_S = 3.0


class TraceFeed(SupervisedProcess):
    role = "traces"

    def __init__(self, supervisor: Supervisor, config: TraceConfig) -> None:
        super().__init__(supervisor, "the trace exporter", _TIMEOUT_S, _TIMEOUT_S)
        self.exported = self.dropped = 0
        self._config = config
        self._buffer: deque[tuple[Trace, int]] = deque()
        self._size_bytes = 0
        #: Sent to the process, and not yet reported as exported or dropped.
        self._unsettled = 0
        self._timer: asyncio.TimerHandle | None = None
        self._problems = FloodGuard(burst=2, per_second=1 / 60)

    def admits(self) -> bool:
        """Whether there is room for a trace. If not, it counts as dropped."""
        is_full = self._size_bytes >= _BUFFER_BYTES
        self.dropped += is_full
        return not is_full

    def add(self, trace: Trace, tensor_bytes: int) -> None:
        if self.admits():
            size_bytes = tensor_bytes + _PART_BYTES * (1 + len(trace.calls))
            self._buffer.append((trace, size_bytes))
            self._size_bytes += size_bytes
            self._send_soon()

    async def close(self, deadline: float) -> None:
        deadline = min(deadline, monotonic() + _CLOSING_S)
        while self._buffer and monotonic() < deadline:
            self._send()
            await asyncio.sleep(0.01)
        self.retire(max(0.0, deadline - monotonic()))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.gone.wait(), deadline - monotonic())
        self.kill(None)

    def on_start(self, child: Child) -> None:
        child.send(messages.encode(self._config))

    def on_message(self, message: bytes) -> None:
        report = messages.decode_report(message)
        if self.row.state == STARTING:
            if report.problem:
                self.kill(Death("load_failed", f"cannot start: {report.problem}"))
                return
            self.became_ready()
        self.exported += report.exported
        self.dropped += report.dropped
        self._unsettled -= report.exported + report.dropped
        if report.problem:
            self._problems.log(logging.WARNING, "traces are dropped: %s", report.problem)
        if report.is_answer:
            self.end_work()
        self._send_soon()

    def on_stop(self, death: Death | None) -> None:
        self.dropped += self._unsettled
        self._unsettled = 0

    def _send_soon(self) -> None:
        if self._size_bytes >= _MESSAGE_BYTES:
            self._send()
        if self._buffer and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_INTERVAL_S, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._send()

    def _send(self) -> None:
        if not (self._buffer and self.child and self.row.state == READY):
            return
        traces, until_bytes = [], self._size_bytes - _MESSAGE_BYTES
        while self._buffer and self._size_bytes > until_bytes:
            trace, size_bytes = self._buffer.popleft()
            traces.append(trace)
            self._size_bytes -= size_bytes
        self._unsettled += len(traces)
        self.begin_work(monotonic())
        self.child.send(messages.encode(traces))
