"""The gRPC port's connections: they move bytes between a socket and the HTTP/2 core, and find callers that are gone."""

import asyncio
import ssl
from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

from edge._native.account import Charge
from edge._native.http2 import MAX_RESETS, Session
from edge.core.errors import Unavailable
from edge.front.codec_threads import LARGE_BYTES
from edge.front.context import Context
from edge.front.http2.rpc import SHUTTING_DOWN, Method, OpenRpcs, Rpc
from edge.front.server import Server

# A few streams may always fill their windows, however small `--max-body-bytes` is.
_MIN_BACKLOG_LIMIT_BYTES = 8 << 20


class GrpcServer(Server):
    """The gRPC port. It has its own count of connections, and shares the budget for bodies with HTTP."""

    def __init__(
        self, context: Context, tls: ssl.SSLContext | None, table: Callable[[OpenRpcs], Iterable[Method]]
    ) -> None:
        super().__init__(context, tls)
        #: The input that streams hold and have not read yet, over all connections.
        self.backlog = Charge(context.account)
        self.open_rpcs = OpenRpcs(context, self.start_task, self.least_rate)
        self.open_rpcs.methods = {f"/{method.name}".encode(): method for method in table(self.open_rpcs)}

    def most_backlog_bytes(self) -> int:
        return max(
            min(self.context.settings.max_body_bytes, self.context.account.free_bytes()), _MIN_BACKLOG_LIMIT_BYTES
        )

    def new_connection(self) -> "Connection":
        return Connection(self)

    async def close(self, deadline: float) -> None:
        """For after the engine has drained: sends the replies that are left, and ends every stream."""
        self.open_rpcs.is_closing = True
        for connection in cast(list[Connection], list(self.connections)):
            connection.send_goaway()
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
        self._is_write_paused = self._is_surplus = self._has_sent_goaway = self._has_pinged = False
        self._is_reading = True
        #: Its part of the server's `backlog`.
        self._backlog_bytes = 0
        #: The bytes in the transport's buffer, and the bytes of replies that had left it, at the last sweep.
        self.unsent_bytes = self._written_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, open_rpcs = cast(asyncio.Transport, transport), self._server.open_rpcs
        self._is_surplus = self._server.register(self)
        peer = transport.get_extra_info("peername")
        client = peer[0] if isinstance(peer, tuple) else ""
        self._session = Session(
            partial(open_rpcs.open, client, self._is_surplus), partial(open_rpcs.loop.call_soon, self._flush)
        )
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.unregister(self)
        self._session.close()
        self._pace_reading()

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._session.receive(self._buffer, nbytes):
            self._pace_reading()

    def pause_writing(self) -> None:
        # A caller that reads nothing must not be able to pile up answers, even refusals.
        self._is_write_paused = True
        self._pace_reading()

    def resume_writing(self) -> None:
        self._is_write_paused, self._heard_at = False, self._server.now
        self._pace_reading()
        # A whole turn later, so that input is read during a long reply too.
        call_soon = self._server.open_rpcs.loop.call_soon
        call_soon(call_soon, self._flush)

    def rpcs(self) -> list[Rpc]:
        return [stream.handler for stream in self._session.streams.values() if isinstance(stream.handler, Rpc)]

    def is_answering(self) -> bool:
        return bool(self.rpcs()) or self._transport.get_write_buffer_size() > 0

    def sweep(self, now: float) -> None:
        settings, session = self._server.context.settings, self._session
        idle_s, stall_s = settings.http_idle_timeout_secs, settings.http_read_timeout_secs
        session.resets_left, self.unsent_bytes = MAX_RESETS, self._transport.get_write_buffer_size()
        written_bytes = max(0, session.sent_bytes - self.unsent_bytes - self._written_bytes)
        self._written_bytes += written_bytes
        for rpc in self.rpcs():
            rpc.sweep(now, written_bytes, self._is_reading)
        self._pace_reading()
        # A caller is not silent while it is the server that has stopped reading.
        if session.has_received or not (self._is_reading or self._is_write_paused):
            self._heard_at, session.has_received = now, False
        if self._is_surplus or not self._server.keeps_connections:
            self.send_goaway()
        silent_s = now - self._heard_at
        if silent_s > idle_s and not self._has_pinged:
            session.ping()
        self._has_pinged = silent_s > idle_s
        if silent_s > (idle_s + 2 * stall_s if session.has_preface else stall_s):
            self.abort()
        elif session.is_over or (self._is_surplus and silent_s > stall_s):
            self.close()

    def send_goaway(self) -> None:
        if not self._has_sent_goaway:
            self._has_sent_goaway = True
            self._session.warn_of_shutdown()

    def close(self) -> None:
        self._session.terminate()
        self._is_write_paused = False
        self._flush()

    def abort(self) -> None:
        self._transport.abort()

    def _pace_reading(self) -> None:
        """Stops or starts reading. Flow control bounds one stream's backlog, and only this bounds them all."""
        server, backlog_bytes = self._server, self._session.backlog_bytes
        server.backlog.set(server.backlog.size_bytes + backlog_bytes - self._backlog_bytes)
        self._backlog_bytes = backlog_bytes
        is_over_limit = backlog_bytes > LARGE_BYTES and server.backlog.size_bytes > server.most_backlog_bytes()
        should_read = not (is_over_limit or self._session.is_turn_spent or self._is_write_paused)
        if should_read != self._is_reading and not self._transport.is_closing():
            self._is_reading = should_read
            if should_read:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()

    def _flush(self) -> None:
        if self._is_write_paused or self._transport.is_closing():
            return
        if self._session.start_turn() or self._backlog_bytes or not self._is_reading:
            self._pace_reading()
        self._transport.writelines(self._session.take_output())
        if self._session.is_over:
            self._session.close()
            self._transport.close()
