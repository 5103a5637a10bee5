"""The HTTP listeners, and the bounds that hold over all of their connections."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Coroutine
from email.utils import formatdate
from time import monotonic
from typing import Any

from edge._native.http_text import RequestIds
from edge.api.context import Context
from edge.api.http.call import Call
from edge.api.http.connection import Connection
from edge.api.paths import Area
from edge.front.access import is_loopback
from edge.front.codec_threads import LARGE_BYTES

_SWEEP_EVERY_S = 0.5
#: Connections over `--max-connections` get one answer, so that health checks still do. Past this many, none.
_MAX_SURPLUS = 1024
BACKLOG = 4096


class HttpServer:
    def __init__(self, context: Context, app: Any, tls: ssl.SSLContext | None) -> None:
        settings = context.settings
        self.context = context
        self.app = app
        self.scheme = "https" if tls else "http"
        self.needs_key = context.access.needs_key
        self.express = settings.express
        self.logs_access = settings.access_log
        self.max_input_bytes = settings.http_max_input_size
        #: A Content-Length of no more digits is neither large nor over the limit.
        self.harmless_length_digits = len(str(min(LARGE_BYTES, self.max_input_bytes))) - 1
        #: False during shutdown: each reply then closes its connection.
        self.keeps_connections = True
        self.connections: set[Connection] = set()
        #: Both as of the last sweep, which spares each request its own timers.
        self.now = monotonic()
        self.date_header = b""
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._listeners: list[asyncio.Server] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._held_bytes = self._set_aside_bytes = 0
        self.next_request_id = RequestIds(os.urandom(6).hex().encode() + b"-").next
        self._sweep()

    async def listen(self, bound: socket.socket, areas: frozenset[Area] | None) -> None:
        """Serves these areas of the API on a socket; None for all."""
        handshake_s = self.context.settings.http_read_timeout_secs if self._tls else None
        checks_host = not self.needs_key and is_loopback(bound.getsockname()[0])
        listener = await self._loop.create_server(
            lambda: Connection(self, areas, checks_host),
            sock=bound,
            backlog=BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=handshake_s,
        )
        self._listeners.append(listener)

    async def close(self, deadline: float) -> None:
        for listener in self._listeners:
            listener.close()
        while monotonic() < deadline and any(connection.is_answering for connection in self.connections):
            await asyncio.sleep(0.01)
        for connection in list(self.connections):
            with contextlib.suppress(RuntimeError):
                connection.close()

    def register(self, connection: Connection) -> bool:
        """Returns whether it is one too many."""
        self.connections.add(connection)
        surplus = len(self.connections) - self.context.settings.max_connections
        if surplus > _MAX_SURPLUS:
            connection.abort()
        return surplus > 0

    def hold(self, call: Call) -> bool:
        """Counts a large body, as far as it has come. One body by itself always fits."""
        self._held_bytes += call.size_bytes - call.held_bytes
        call.held_bytes = call.size_bytes
        return self._held_bytes <= max(self.context.settings.max_body_bytes, call.held_bytes)

    def set_aside(self, size_bytes: int) -> bool:
        """Whether a body may have all of its memory before it has come. A negative size gives that back.

        This has a small budget of its own, so that a caller who only announces a body takes nothing from the others.
        """
        if self._set_aside_bytes + size_bytes > self.context.settings.max_body_bytes // 4:
            return False
        self._set_aside_bytes += size_bytes
        return True

    def release(self, call: Call) -> None:
        self._held_bytes -= call.held_bytes
        call.held_bytes = 0

    def start_task(self, work: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _sweep(self) -> None:
        self._loop.call_later(_SWEEP_EVERY_S, self._sweep)
        now = self.now = monotonic()
        self.date_header = b"date: %b\r\n" % formatdate(usegmt=True).encode()
        behind = [connection for connection in self.connections if connection.unsent_bytes]
        for connection in list(self.connections):
            connection.sweep(now)
        # Of the callers that have been behind for two sweeps, those that hold the most go first.
        excess_bytes = sum(each.unsent_bytes for each in behind) - self.context.settings.max_body_bytes
        for connection in sorted(behind, key=lambda each: -each.unsent_bytes)[:-1]:
            if excess_bytes > 0:
                excess_bytes -= connection.unsent_bytes
                connection.abort()
