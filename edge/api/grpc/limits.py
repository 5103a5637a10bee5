"""The bounds that hold over all gRPC calls: how many are open, and the memory that their messages take."""

import asyncio
from time import monotonic
from typing import Any

from edge.api.grpc.rpc import Rpc
from edge.core.errors import EdgeError, RequestTimeout, Unavailable
from edge.core.settings import Settings
from edge.host.proc import resident_bytes

_SWEEP_EVERY_S = 0.05
_NO_ROOM = "the server holds too many large messages (--max-body-bytes); try again"


class Limits:
    """grpcio shows a message only once it is whole, and has no bound of its own on those that are still arriving.

    So those are judged by the front's resident memory: while it grows past all that the settings allow, the calls that
    wait for a message are ended, which frees what has come of it.
    """

    def __init__(self, settings: Settings) -> None:
        self.open_calls = 0
        #: Of large requests that have not been answered, and of large replies that have not been sent.
        self.request_bytes = 0
        self.reply_bytes = 0
        #: Why nothing more is read; empty until shutdown.
        self.closed = ""
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        #: The tasks that wait for a message, oldest first: since when, and whether it is a stream's.
        self._readers: dict[asyncio.Task[Any], tuple[float, bool]] = {}
        self._interrupted: dict[asyncio.Task[Any], EdgeError] = {}
        self._is_sweeping = False
        self._resident_bytes = resident_bytes()
        payload_bytes = settings.payload_buffer_bytes * len(settings.payload_processor)
        allowed_bytes = 2 * (settings.max_body_bytes + settings.http_max_input_size) + settings.max_queued_bytes
        self._ceiling_bytes = self._resident_bytes + allowed_bytes + payload_bytes

    def check_calls(self) -> None:
        if self.open_calls > self._settings.max_connections:
            raise Unavailable(f"too many open gRPC calls (--max-connections is {self._settings.max_connections})")

    def check_room(self) -> None:
        """For a large request that `request_bytes` does not count yet. One message by itself always fits."""
        if max(self.request_bytes, self.reply_bytes) >= self._settings.max_body_bytes:
            raise Unavailable(_NO_ROOM)

    async def read(self, rpc: Rpc, is_stream: bool = False) -> bytes | None:
        """The call's next message; None if there is none. Raises EdgeError."""
        if self.closed:
            raise Unavailable(self.closed)
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._readers[task] = monotonic(), is_stream
        if not self._is_sweeping:
            self._is_sweeping = True
            self._loop.call_later(_SWEEP_EVERY_S, self._sweep)
        try:
            message = await rpc.read()
        except asyncio.CancelledError:
            error = self._interrupted.pop(task, None)
            if error is None or task.uncancel():
                raise
            raise error from None
        finally:
            self._readers.pop(task, None)
        return message if isinstance(message, bytes) else None

    def close(self, reason: str) -> None:
        self.closed = reason
        for task in list(self._readers):
            self._interrupt(task, Unavailable(reason))

    def _interrupt(self, task: "asyncio.Task[Any]", error: EdgeError) -> None:
        del self._readers[task]
        self._interrupted[task] = error
        task.cancel()

    def _sweep(self) -> None:
        self._is_sweeping = bool(self._readers)
        if not self._is_sweeping:
            return
        self._loop.call_later(_SWEEP_EVERY_S, self._sweep)
        now, timeout_s = monotonic(), self._settings.http_idle_timeout_secs
        before, self._resident_bytes = self._resident_bytes, resident_bytes()
        # Freed memory may stay resident, so only growth shows that messages are piling up.
        is_over = self._resident_bytes > max(self._ceiling_bytes, before + self._settings.http_max_input_size // 16)
        # A stream that waits is most often just idle, so streams are the last resort.
        ends_streams = is_over and self._resident_bytes > self._ceiling_bytes * 1.5
        waiting = [
            (task, since, stream) for task, (since, stream) in self._readers.items() if ends_streams or not stream
        ]
        for position, (task, since, is_stream) in enumerate(waiting):
            if is_over and position and now - since >= _SWEEP_EVERY_S:
                self._interrupt(task, Unavailable(_NO_ROOM))
            elif now - since >= timeout_s and not is_stream:
                self._interrupt(task, RequestTimeout(f"the request did not arrive within {timeout_s:g} s"))
