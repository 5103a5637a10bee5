"""The front's side of the exporter: empties the buffer of traces into a supervised process."""

import asyncio
import contextlib
import logging
from time import monotonic

from edge.host.logs import FloodGuard
from edge.processes.child import Child
from edge.processes.policy import Death
from edge.processes.states import READY, STARTING
from edge.processes.supervisor import SupervisedProcess, Supervisor
from edge.telemetry.tracing import messages
from edge.telemetry.tracing.buffer import TraceBuffer
from edge.telemetry.tracing.config import TraceConfig

_INTERVAL_S = 0.2
_TIMEOUT_S = 120.0
#: A collector that is down must not hold up a shutdown.
_CLOSING_S = 3.0


class TraceFeed(SupervisedProcess):
    role = "traces"

    def __init__(self, supervisor: Supervisor, config: TraceConfig) -> None:
        super().__init__(supervisor, "the trace exporter", _TIMEOUT_S, _TIMEOUT_S)
        self.exported = 0
        self.buffer = TraceBuffer(self._send_soon)
        self._config = config
        #: Sent to the process, and not yet reported as exported or dropped.
        self._unsettled = 0
        self._timer: asyncio.TimerHandle | None = None
        self._problems = FloodGuard(burst=2, per_second=1 / 60)

    @property
    def dropped(self) -> int:
        return self.buffer.dropped

    async def close(self, deadline: float) -> None:
        deadline = min(deadline, monotonic() + _CLOSING_S)
        while self.buffer.size_bytes and monotonic() < deadline:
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
        self.buffer.dropped += report.dropped
        self._unsettled -= report.exported + report.dropped
        if report.problem:
            self._problems.log(logging.WARNING, "traces are dropped: %s", report.problem)
        if report.is_answer:
            self.end_work()
        self._send_soon()

    def on_stop(self, death: Death | None) -> None:
        self.buffer.dropped += self._unsettled
        self._unsettled = 0

    def _send_soon(self) -> None:
        if self.buffer.fills_a_message():
            self._send()
        if self.buffer.size_bytes and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_INTERVAL_S, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._send()

    def _send(self) -> None:
        if not (self.buffer.size_bytes and self.child and self.row.state == READY):
            return
        traces = self.buffer.take()
        self._unsettled += len(traces)
        self.begin_work(monotonic())
        self.child.send(messages.encode(traces))
