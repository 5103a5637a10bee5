"""The listeners, and what holds over all of their connections: the count, the clock and the sweep."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable, Coroutine
from email.utils import formatdate
from time import monotonic
from typing import Any, Protocol

from edge._native.http_text import RequestIds
from edge._native.sockets import ReadySet
from edge.front.context import Context
from edge.front.tls_listener import TlsListener

_SWEEP_EVERY_S = 0.5
# Small enough to stay in a core's cache between the kernel's copy and ours.
_READ_BYTES = 256 * 1024
BACKLOG = 4096
# The kernel would take megabytes for each caller that does not read, where nothing counts them or times them out.
_KERNEL_UNSENT_BYTES = 256 * 1024
#: Each this many bytes of a body or a reply earn it a second, up to its timeout ahead of now.
MIN_BYTES_PER_S = 1024
# While requests are refused for memory, a caller must also be quick enough to be done with its own in this long.
_CONTENDED_TRANSFER_S = 300


class ServedConnection(Protocol):
    """A connection, as the server sees it."""

    #: As of the last sweep: bytes that the caller has yet to take.
    unsent_bytes: int

    def is_answering(self) -> bool: ...

    def sweep(self, now: float) -> None:
        """Ends it if it is too slow or has been idle too long."""

    def close(self) -> None: ...

    def abort(self) -> None: ...


class Server:
    """Accepts connections and looks at each twice a second, which spares every request a timer of its own."""

    def __init__(self, context: Context, tls: ssl.SSLContext | None) -> None:
        self.context = context
        self.scheme = "https" if tls else "http"
        #: False during shutdown: each reply then closes its connection.
        self.keeps_connections = True
        self.connections: set[ServedConnection] = set()
        #: Both as of the last sweep.
        self.now = monotonic()
        self.date_header = b""
        #: Every connection reads into this, and has used what it read before another does.
        self.buffer = bytearray(_READ_BYTES)
        self.next_request_id = RequestIds().next
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self.ready_set = ReadySet()
        self._loop.add_reader(self.ready_set.fd, self.ready_set.run)
        self._listeners: list[asyncio.Server | TlsListener] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._refusals, self._contended_until = 0, 0.0
        self._sweep()

    async def listen(self, bound: socket.socket, new_connection: Callable[[], Any]) -> None:
        """`new_connection` gives an asyncio protocol that calls `register`."""
        if bound.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):
                bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _KERNEL_UNSENT_BYTES)
        # What stays on the box needs no TLS.
        if self._tls and bound.family != socket.AF_UNIX:
            bound.listen(BACKLOG)
            timeout_s = self.context.settings.http_read_timeout_secs
            self._listeners.append(TlsListener(bound, new_connection, self._tls, timeout_s, self.context.descriptors))
        else:
            self._listeners.append(await self._loop.create_server(new_connection, sock=bound, backlog=BACKLOG))

    def renew_tls(self, tls: ssl.SSLContext) -> None:
        """Connections that are open keep what they began with."""
        for listener in self._listeners:
            if isinstance(listener, TlsListener):
                listener.tls = tls

    async def close(self, deadline: float) -> None:
        for listener in self._listeners:
            listener.close()
        while monotonic() < deadline and any(connection.is_answering() for connection in self.connections):
            await asyncio.sleep(0.01)
        for connection in list(self.connections):
            with contextlib.suppress(RuntimeError):
                connection.close()

    def register(self, connection: ServedConnection) -> bool:
        """Returns whether it is one too many."""
        self.connections.add(connection)
        return self.context.descriptors.add(connection, len(self.connections) > self.context.settings.max_connections)

    def unregister(self, connection: ServedConnection) -> None:
        self.connections.discard(connection)
        self.context.descriptors.discard(connection)

    def least_rate(self, held_bytes: int) -> float:
        """The bytes a second that a caller must send or read, if this much is held for it."""
        is_contended = self.now < self._contended_until
        return max(MIN_BYTES_PER_S, held_bytes / _CONTENDED_TRANSFER_S if is_contended else 0)

    def start_task(self, work: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _sweep(self) -> None:
        self._loop.call_later(_SWEEP_EVERY_S, self._sweep)
        now = self.now = monotonic()
        self.date_header = b"date: %b\r\n" % formatdate(usegmt=True).encode()
        if (refusals := self.context.account.refusals) > self._refusals:
            self._refusals, self._contended_until = refusals, now + 2 * self.context.settings.http_read_timeout_secs
        self.context.descriptors.shed()
        behind = [connection for connection in self.connections if connection.unsent_bytes]
        for connection in list(self.connections):
            connection.sweep(now)
        # Of the callers that have been behind for two sweeps, those that hold the most go first.
        excess_bytes = sum(each.unsent_bytes for each in behind) - self.context.settings.max_body_bytes
        for connection in sorted(behind, key=lambda each: -each.unsent_bytes)[:-1]:
            if excess_bytes > 0:
                excess_bytes -= connection.unsent_bytes
                connection.abort()
