"""Finished traces that wait in the front for the exporter. Compiled."""

from collections import deque
from collections.abc import Callable

from edge.telemetry.tracing.messages import Trace

_BUFFER_BYTES, _MESSAGE_BYTES = 8 << 20, 256 << 10
# What a trace and each of its calls are taken to hold, without tensors.
_PART_BYTES = 1024


class TraceBuffer:
    """A bounded queue. `wake` is called for the first trace, and for each while there are enough for a message."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.size_bytes = self.dropped = 0
        self._wake = wake
        self._traces: deque[tuple[Trace, int]] = deque()

    def admits(self) -> bool:
        """Whether there is room for a trace. If not, it counts as dropped."""
        is_full = self.size_bytes >= _BUFFER_BYTES
        self.dropped += is_full
        return not is_full

    def add(self, trace: Trace, tensor_bytes: int) -> None:
        if self.admits():
            size_bytes = tensor_bytes + _PART_BYTES * (1 + len(trace.calls))
            self._traces.append((trace, size_bytes))
            self.size_bytes += size_bytes
            if self.size_bytes == size_bytes or self.fills_a_message():
                self._wake()

    def fills_a_message(self) -> bool:
        return self.size_bytes >= _MESSAGE_BYTES

    def take(self) -> list[Trace]:
        """The oldest, up to a message's worth."""
        traces, until_bytes = [], self.size_bytes - _MESSAGE_BYTES
        while self._traces and self.size_bytes > until_bytes:
            trace, size_bytes = self._traces.popleft()
            traces.append(trace)
            self.size_bytes -= size_bytes
        return traces
