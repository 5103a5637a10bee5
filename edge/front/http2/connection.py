"""The gRPC port's connections: they move bytes between a socket and the HTTP/2 core, and find callers that are gone."""

import asyncio
import ssl
from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

from edge._native.http2 import MAX_RESETS, Session
from edge.core.errors import Unavailable
from edge.front.context import Context
from edge.front.http2.rpc import SHUTTING_DOWN, Calls, Method, Rpc
from edge.front.server import Server


class GrpcServer(Server):
    """The gRPC port. It has its own count of connections, and shares the budget for bodies with HTTP."""

    def __init__(
        self, context: Context, tls: ssl.SSLContext | None, table: Callable[[Calls], Iterable[Method]]
    ) -> None:
        super().__init__(context, tls)
        if tls:
            tls.set_alpn_protocols(["h2"])
        self.calls = Calls(context, self.start_task)
        self.calls.methods = {f"/{method.name}".encode(): method for method in table(self.calls)}

    def new_connection(self) -> "Connection":
        return Connection(self)

    async def close(self, deadline: float) -> None:
        """For after the engine has drained: sends the replies that are left, and ends every stream."""
        self.calls.is_closing = True
        for connection in cast(list[Connection], list(self.connections)):
            connection.send_away()
            for rpc in connection.rpcs():
                rpc.refuse(Unavailable(SHUTTING_DOWN))
        await super().close(deadline)


class Connection(asyncio.BufferedProtocol):
    """One HTTP/2 connection. All that its calls send in one turn of the loop goes out in one write."""

    def __init__(self, server: GrpcServer) -> None:
        self._server = server
        self._buffer = server.buffer
        self._transport: asyncio.Transport
        self._session: Session
        self._heard_at = server.now
        self._is_write_paused = self._is_surplus = self._is_sent_away = self._has_pinged = False
        #: As of the last sweep.
        self.unsent_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, calls = cast(asyncio.Transport, transport), self._server.calls
        self._is_surplus = self._server.register(self)
        client = (transport.get_extra_info("peername") or [""])[0]
        self._session = Session(
            partial(calls.open, client, self._is_surplus), partial(calls.loop.call_soon, self._flush)
        )
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._session.close()

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._session.receive(self._buffer, nbytes)
        if self._session.has_greeted:
            self._heard_at = self._server.now

    def pause_writing(self) -> None:
        # A caller that reads nothing must not be able to pile up answers, even refusals.
        self._is_write_paused = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._is_write_paused, self._heard_at = False, self._server.now
        if not self._transport.is_closing():
            self._transport.resume_reading()
        # A whole turn later, so that input is read during a long reply too.
        call_soon = self._server.calls.loop.call_soon
        call_soon(call_soon, self._flush)

    def rpcs(self) -> list[Rpc]:
        return [stream.handler for stream in self._session.streams.values() if isinstance(stream.handler, Rpc)]

    def is_answering(self) -> bool:
        return bool(self.rpcs()) or self._transport.get_write_buffer_size() > 0

    def sweep(self, now: float) -> None:
        settings, session = self._server.context.settings, self._session
        idle_s, stall_s = settings.http_idle_timeout_secs, settings.http_read_timeout_secs
        session.resets_left, self.unsent_bytes = MAX_RESETS, self._transport.get_write_buffer_size()
        for rpc in self.rpcs():
            rpc.sweep(now)
        if self._is_surplus or not self._server.keeps_connections:
            self.send_away()
        silent_s = now - self._heard_at
        if silent_s > idle_s and not self._has_pinged:
            session.ping()
        self._has_pinged = silent_s > idle_s
        if silent_s > (idle_s + 2 * stall_s if session.has_greeted else stall_s):
            self.abort()
        elif session.is_over or (self._is_surplus and silent_s > stall_s):
            self.close()

    def send_away(self) -> None:
        if not self._is_sent_away:
            self._is_sent_away = True
            self._session.warn_of_shutdown()

    def close(self) -> None:
        self._session.terminate()
        self._is_write_paused = False
        self._flush()

    def abort(self) -> None:
        self._transport.abort()

    def _flush(self) -> None:
        if self._is_write_paused or self._transport.is_closing():
            return
        self._transport.writelines(self._session.take_output())
        if self._session.is_over:
            self._session.close()
            self._transport.close()
