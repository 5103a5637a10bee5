"""Lets one socket serve both HTTP/1.1 and gRPC."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from edge.front.server import Server

# How HTTP/2's greeting begins. No HTTP/1.1 method may have this name.
_HTTP2_START = b"PRI "


class ProtocolSniffer(asyncio.Protocol):
    """Holds a connection until its first bytes tell which protocol it speaks, and then hands it to a buffered one."""

    unsent_bytes = 0

    def __init__(self, server: Server, new_http1: Callable[[], Any], new_http2: Callable[[], Any]) -> None:
        self._server = server
        self._new_http1, self._new_http2 = new_http1, new_http2
        self._opened = server.now
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.register(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.unregister(self)

    def data_received(self, data: bytes) -> None:
        data = self._received = self._received + data
        if len(data) < len(_HTTP2_START) and _HTTP2_START.startswith(data):
            return
        self._server.unregister(self)
        connection = self._new_http2() if data.startswith(_HTTP2_START) else self._new_http1()
        # The transport chooses how to read when it starts to.
        self._transport.pause_reading()
        self._transport.set_protocol(connection)
        self._transport.resume_reading()
        connection.connection_made(self._transport)
        while data and not self._transport.is_closing():
            buffer = connection.get_buffer(-1)
            piece, data = data[: len(buffer)], data[len(buffer) :]
            buffer[: len(piece)] = piece
            connection.buffer_updated(len(piece))

    def is_answering(self) -> bool:
        return False

    def sweep(self, now: float) -> None:
        if now - self._opened > self._server.context.settings.http_idle_timeout_secs:
            self.close()

    def close(self) -> None:
        self._transport.close()

    abort = close
