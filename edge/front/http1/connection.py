"""One HTTP/1.1 connection: its calls are answered one at a time and in order, by an exchange or by the app."""

import asyncio
import socket
from collections import deque
from http import HTTPStatus
from time import monotonic
from typing import Any

from edge._native.account import Charge
from edge._native.http_text import write_reply
from edge._native.sockets import receive_now
from edge.core.call import Call, Reply
from edge.core.errors import quoted
from edge.front.codec_threads import LARGE_BYTES
from edge.front.exchange import Exchange
from edge.front.http1.asgi import run_app
from edge.front.http1.head_check import HeadCheck
from edge.front.http1.pieces import PieceWriter
from edge.front.http1.reader import FIRST_READ_BYTES, HttpCall, Reader
from edge.front.http1.sender import Sender
from edge.front.routing import Area, RouteTable
from edge.front.server import Server
from edge.host.logs import log

_STATUS_LINES = {status.value: b"HTTP/1.1 %d %b\r\n" % (status, status.phrase.encode()) for status in HTTPStatus}
#: How every reply begins, so it can be sent before the status is known.
_REPLY_START = b"HTTP/1.1 "
_STATUS_LINE_ENDS = {status: line.removeprefix(_REPLY_START) for status, line in _STATUS_LINES.items()}
# So that a pipeline of calls that are answered at once leaves the loop to other connections.
_CALLS_PER_TURN = 64
# What a call takes while it waits in a pipeline, besides its text.
_CALL_BYTES = 1024
_RESET_CHECK_RANGE_S = (0.001, 0.25)


class Connection:
    """An asyncio BufferedProtocol. `areas` and `checks_host` are for its HeadCheck."""

    def __init__(self, server: Server, routes: RouteTable, app: Any, areas: frozenset[Area] | None, checks_host: bool):
        context = self._context = server.context
        self._server = server
        self._app = app
        self._is_express = context.settings.express
        self._cors = context.cors
        self._logs_access = context.settings.access_log
        self._status_lines = _STATUS_LINES
        self._head_check = HeadCheck(context, areas, checks_host)
        self._reader = Reader(server, routes, self._head_check.check, self._invite_body, self._accept)
        self._call: HttpCall | None = None
        #: What to cancel if the caller leaves.
        self._work: Exchange | asyncio.Task[None] | None = None
        self._pipeline: deque[HttpCall] = deque()
        self._advancing = self._has_replied = False
        #: The server's clock and date as of the last sweep, kept here because each reply reads them.
        self._now = self._last_reply = server.now
        self._date_line = server.date_header
        self._calls_left_in_turn = _CALLS_PER_TURN
        self._on_reply: Any = self._respond
        self._lingering_since = 0.0
        self.unsent_bytes = 0
        #: For the calls in the pipeline.
        self._waiting: Charge | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport, self._is_closing = transport, transport.is_closing
        is_plain = transport.get_extra_info("sslcontext") is None and not transport.is_closing()
        self._plain_fd = transport.get_extra_info("socket").fileno() if is_plain else -1
        self._sender = Sender(self._server, transport, self._plain_fd)
        self._head_check.is_surplus = self._server.register(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.unregister(self)
        self._sender.release()
        self._waiting = None
        self._server.ready_set.discard(self._plain_fd, self._read_directly)
        self._reader.detach()
        self._on_reply = None
        call, work, self._call, self._work = self._call, self._work, None, None
        # A change to a model is finished even if nobody waits for the answer.
        if call and work and call.target.route.area != "management":
            work.cancel()
        for each in filter(None, (call, *self._pipeline)):
            self._context.bodies.release(each)
        self._pipeline.clear()

    def get_buffer(self, sizehint: int, /) -> bytearray | memoryview:
        return self._reader.next_buffer()

    def buffer_updated(self, size_bytes: int, /) -> None:
        self._reader.take(size_bytes)
        # The loop reads again at once after a read that fills its buffer, and that is the same turn.
        if size_bytes < FIRST_READ_BYTES:
            self._calls_left_in_turn = _CALLS_PER_TURN
        # A caller that keeps its connection is worth reading directly.
        if self._has_replied and self._plain_fd >= 0 and not self._pipeline and self._transport.is_reading():
            self._start_reading_directly()

    def eof_received(self) -> bool:
        """A caller that has left and one that has only finished sending look alike, until they are sent something.

        So the reply's first bytes go now, and one that has left answers with a reset. TLS has no half-close here.
        """
        if self._call is None or not self._transport.can_write_eof():
            return False
        self._call.keep_alive = False
        self._reader.stop()
        if self._sender.is_writing_pieces():
            return True
        self._status_lines = _STATUS_LINE_ENDS
        self._sender.write(_REPLY_START)
        self._watch_for_reset(_RESET_CHECK_RANGE_S[0])
        return True

    def pause_writing(self) -> None:
        self._sender.pause()

    def resume_writing(self) -> None:
        self._sender.resume()
        self._advance()

    def sweep(self, now: float) -> None:
        self._now, self._date_line, settings = now, self._server.date_header, self._context.settings
        timeout_s = settings.http_idle_timeout_secs
        stall_s = settings.http_read_timeout_secs
        self._sender.sweep(now, stall_s)
        self.unsent_bytes = self._sender.unsent_bytes
        if self._sender.buffered_bytes:
            self._last_reply = now
            if now > self._sender.send_by:
                self.abort()
        elif self._lingering_since:
            if now - self._lingering_since > stall_s:
                self.abort()
        elif self._pipeline:
            # It is the server that has stopped reading.
            self._reader.restart_clock(now)
        elif self._reader.began:
            self._reader.check_time(now, stall_s)
        elif self._call is None and now - self._last_reply > timeout_s:
            self._transport.close()

    def is_answering(self) -> bool:
        return self._call is not None or self._transport.get_write_buffer_size() > 0

    def close(self) -> None:
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def _start_reading_directly(self) -> None:
        """From now until `_pause_reading` or `_resume_reading`, the transport only writes."""
        if self._server.ready_set.add(self._plain_fd, self._read_directly):
            self._transport.pause_reading()

    def _read_directly(self) -> None:
        size_bytes = 0 if self._is_closing() else receive_now(self._plain_fd, self._reader.next_buffer())
        if size_bytes > 0:
            self._calls_left_in_turn = _CALLS_PER_TURN
            try:
                self._reader.take(size_bytes)
            except Exception:
                self.abort()
                raise
        elif size_bytes == 0:
            self._resume_reading()

    def _pause_reading(self) -> None:
        self._server.ready_set.discard(self._plain_fd, self._read_directly)
        self._transport.pause_reading()

    def _resume_reading(self) -> None:
        """Through the transport, which also meets the end of the input."""
        self._server.ready_set.discard(self._plain_fd, self._read_directly)
        if not self._is_closing():
            self._transport.resume_reading()

    def _invite_body(self) -> None:
        if self._call is None and not self._pipeline:
            self._sender.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _accept(self, call: HttpCall) -> None:
        if self._call is None and not self._pipeline and not self._sender.is_paused and self._calls_left_in_turn:
            self._calls_left_in_turn -= 1
            self._begin(call)
        else:
            if not self._pipeline:
                self._pause_reading()
                self._advance_soon()
            self._pipeline.append(call)
            self._charge_waiting(call)

    def _charge_waiting(self, call: HttpCall) -> None:
        self._waiting = self._waiting or Charge(self._context.account)
        size_bytes = _CALL_BYTES + (call.size_bytes if call.charge is None else 0)
        self._waiting.set(self._waiting.size_bytes + size_bytes)
        if self._context.account.free_bytes(False) < 0:
            self.abort()

    def _begin(self, call: HttpCall) -> None:
        self._call, endpoint = call, call.endpoint if call.error is None else call.target.endpoint
        if self._cors is not None and call.method == b"OPTIONS":
            # A preflight never has the key, and is no failed inference.
            endpoint = None
        if self._logs_access:
            call.started = monotonic()
        if endpoint is not None and (self._is_express or call.error is not None):
            # The express lane: the exchange that the app's route would run, without the cost of getting there.
            exchange = self._work = Exchange(self._context, endpoint, call, self._on_reply)
            exchange.start()
        elif self._cors is not None and (allowed := self._cors.preflight(call.method, call.target.route, call.headers)):
            self._respond(call, allowed)
        elif call.error is not None:
            self._respond(call, call.target.route.encode_error(call.error))
        else:
            self._work = self._server.start_task(run_app(self._app, call, self._server.scheme, self._respond))

    def _respond(self, answered: Call, reply: Reply) -> None:
        call, server = self._call, self._server
        if call is not answered:
            return
        call.charge = None
        keep_alive = call.keep_alive and server.keeps_connections
        lines = self._date_line
        if self._cors is not None:
            lines += self._cors.header_lines(call.target.route, call.headers)
        if reply.pieces is not None and call.is_http_10:
            keep_alive = False
        elif reply.pieces is not None:
            lines += b"transfer-encoding: chunked\r\n"
        if not keep_alive:
            lines += b"connection: close\r\n"
        elif call.has_connection_header:
            lines += b"connection: keep-alive\r\n"
        size_bytes = reply.size_bytes()
        is_head = call.method == b"HEAD"
        is_whole = size_bytes <= LARGE_BYTES and not is_head and reply.pieces is None
        text = write_reply(self._status_lines[reply.status], lines, call.request_id, reply, is_whole)
        if is_whole or is_head:
            self._sender.write(text)
        elif not self._is_closing() and (writer := self._sender.begin_large(text, reply)) is not None:
            self._work = server.start_task(self._send_pieces(writer, call, reply, keep_alive))
            return
        self._finish(call, reply.status, size_bytes, keep_alive)

    async def _send_pieces(self, writer: PieceWriter, call: HttpCall, reply: Reply, keep_alive: bool) -> None:
        await self._sender.write_pieces(writer, reply, not call.is_http_10)
        if self._call is call:
            self._finish(call, reply.status, writer.size_bytes, keep_alive and call.keep_alive)

    def _finish(self, call: HttpCall, status: int, size_bytes: int, keep_alive: bool) -> None:
        self._call = self._work = None
        self._last_reply, self._has_replied = self._now, True
        if call.started:
            self._log(call, status, size_bytes)
        if (not keep_alive or self._pipeline) and self._is_closing():
            return
        if not keep_alive:
            self._linger()
        elif self._pipeline:
            self._advance()

    def _advance_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        """Begins the calls that wait. Those that are refused at once must neither nest nor keep the loop."""
        if self._advancing or not self._pipeline:
            return
        self._advancing = True
        try:
            for _ in range(_CALLS_PER_TURN):
                if not self._pipeline or self._call is not None or self._sender.is_paused or self._is_closing():
                    break
                self._begin(self._pipeline.popleft())
            else:
                self._advance_soon()
        finally:
            self._advancing = False
        if not self._pipeline and not self._is_closing():
            self._waiting = None
            self._calls_left_in_turn = _CALLS_PER_TURN
            self._resume_reading()

    def _watch_for_reset(self, delay_s: float) -> None:
        """The transport reads no more after the end of the input, so it would not notice one."""
        if self._call is None or self._is_closing():
            return
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.abort()
        else:
            later_s = min(2 * delay_s, _RESET_CHECK_RANGE_S[1])
            asyncio.get_running_loop().call_later(delay_s, self._watch_for_reset, later_s)

    def _linger(self) -> None:
        """Closing with input unread would reset the connection, and the caller might lose the reply."""
        is_mid_request = self._reader.gave_up or self._reader.began or bool(self._pipeline)
        self._reader.stop()
        while self._pipeline:
            self._context.bodies.release(self._pipeline.pop())
        if not is_mid_request:
            self._transport.close()
            return
        self._lingering_since = self._server.now
        self._resume_reading()
        if self._transport.can_write_eof():
            self._transport.write_eof()

    def _log(self, call: HttpCall, status: int, size_bytes: int) -> None:
        peer = self._transport.get_extra_info("peername")
        fields = {
            "status": status,
            "ms": round((monotonic() - call.started) * 1000, 3),
            "bytes": size_bytes,
            "client": peer[0] if isinstance(peer, tuple) else "",
            "request_id": call.request_id.decode(),
        }
        log.info("%s %s", call.method.decode(), quoted(call.target.path, 200), extra={"fields": fields})
