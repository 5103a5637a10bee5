"""One HTTP connection: its calls are answered one at a time and in order, in the express lane or by the app."""

from __future__ import annotations

import asyncio
import socket
from collections import deque
from collections.abc import Sequence
from http import HTTPStatus
from time import monotonic
from typing import TYPE_CHECKING, cast

from edge._native.batcher import Job
from edge._native.http_text import reply_head
from edge.api.http.asgi import run_app
from edge.api.http.call import Call
from edge.api.http.express import Express
from edge.api.http.reader import MIN_BYTES_PER_S, Reader
from edge.api.oip.exchange import Exchange
from edge.api.paths import Area, Target
from edge.api.replies import error_reply
from edge.core.errors import EdgeError, NotFound, Unavailable, quoted
from edge.core.inference import HTTP_INFER, InferRequest
from edge.front.codec_threads import LARGE_BYTES
from edge.host.logs import log

if TYPE_CHECKING:
    from edge.api.http.server import HttpServer

_STATUS_LINES = {status.value: b"HTTP/1.1 %d %b\r\n" % (status, status.phrase.encode()) for status in HTTPStatus}
#: How every reply begins, so it can be sent before the status is known.
_REPLY_START = b"HTTP/1.1 "
_STATUS_LINE_ENDS = {status: line.removeprefix(_REPLY_START) for status, line in _STATUS_LINES.items()}
_RESET_CHECK_RANGE_S = (0.001, 0.25)


class Connection(asyncio.Protocol):
    def __init__(self, server: HttpServer, areas: frozenset[Area] | None, checks_host: bool) -> None:
        self._server = server
        self._areas = areas
        self._checks_host = checks_host
        #: The latest Host that passed, which spares the next call the check.
        self._known_host: bytes | None = None
        self._status_lines = _STATUS_LINES
        self._reader = Reader(server, self)
        self._transport: asyncio.Transport
        self._call: Call | None = None
        #: What to cancel if the caller leaves.
        self._work: Exchange | asyncio.Task[None] | None = None
        self._pipeline: deque[Call] = deque()
        self._is_surplus = self._write_paused = self._advancing = False
        self._last_reply = server.now
        self._lingering_since = 0.0
        #: As of the last sweep: bytes that the caller has yet to take, and by when it must have taken more.
        self.unsent_bytes = 0
        self._send_by = 0.0
        self._express: Express | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._is_surplus = self._server.register(self)
        if self._server.express and not self._server.logs_access:
            self._express = Express(self, self._server, self._transport)
            self._open_lane_if_at_rest()
            # The transport then calls the native lane with no Python in between. It keeps the method that it finds.
            self.data_received = self._express.lane.data_received  # type: ignore[assignment]
            self._transport.set_protocol(self)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._express:
            self._express.lane.hand_over()
            self._express.lane.close()
            self._express = None
        self._server.connections.discard(self)
        self._reader.detach()
        call, work, self._call, self._work = self._call, self._work, None, None
        # A change to a model is finished even if nobody waits for the answer.
        if call and work and call.target.area != "management":
            work.cancel()
        for each in filter(None, (call, *self._pipeline)):
            self._server.release(each)
        self._pipeline.clear()

    def read(self, data: bytes) -> None:
        self._reader.feed(data)
        if self._reader.began:
            self._reader.receive_directly(self._transport)
        self._open_lane_if_at_rest()

    data_received = read

    def eof_received(self) -> bool:
        """A caller that has left and one that has only finished sending look alike, until they are sent something.

        So the reply's first bytes go now, and one that has left answers with a reset. TLS has no half-close here.
        """
        if self._express:
            self._express.lane.hand_over()
        if self._call is None or not self._transport.can_write_eof():
            return False
        self._call.keep_alive = False
        self._reader.stop()
        self._status_lines = _STATUS_LINE_ENDS
        self._transport.write(_REPLY_START)
        self._watch_for_reset(_RESET_CHECK_RANGE_S[0])
        return True

    def pause_writing(self) -> None:
        self._write_paused = True
        self._open_lane_if_at_rest()

    def resume_writing(self) -> None:
        self._write_paused = False
        self._advance()
        self._open_lane_if_at_rest()

    def objection(self, call: Call) -> EdgeError | None:
        """Why a call will be refused, judged by its head alone."""
        target = call.target
        if self._areas is not None and target.area not in self._areas:
            # Here it is no inference call, and so is not recorded as one.
            call.target = Target(target.path, target.query, "other")
            return NotFound(f"{quoted(target.path)} is not served on this port")
        if self._is_surplus:
            call.keep_alive = False
        try:
            if self._checks_host and call.headers.get(b"host") != self._known_host:
                self._known_host = self._server.context.access.check_host(call.headers)
            if self._server.needs_key and not target.is_open:
                self._server.context.access.check_use(call.headers)
        except EdgeError as error:
            return error
        if self._is_surplus and not target.is_open:
            return Unavailable("the server has too many connections (--max-connections)")
        return None

    def invite_body(self) -> None:
        if self._call is None and not self._pipeline:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def accept(self, call: Call) -> None:
        if self._call is None and not self._pipeline and not self._write_paused:
            self._begin(call)
        else:
            self._pipeline.append(call)
            self._transport.pause_reading()

    def take_over(self, call: Call, job: Job) -> None:
        """Finishes a call that the native lane has begun."""
        exchange = self._exchange(call)
        self._call, self._work = call, exchange
        exchange.resume(job)

    def respond(self, status: int, headers: bytes, chunks: Sequence[bytes | memoryview]) -> None:
        call, server = self._call, self._server
        if call is None:
            return
        self._call = self._work = None
        self._last_reply = server.now
        if call.held_bytes:
            server.release(call)
        keep_alive = call.keep_alive and server.keeps_connections
        headers += call.connection_line(keep_alive)
        size_bytes = 0
        for chunk in chunks:
            size_bytes += len(chunk)
        head = reply_head(self._status_lines[status], server.date_header, headers, call.id, size_bytes)
        if self._transport.is_closing():
            return
        if call.method == b"HEAD":
            self._transport.write(head)
        elif size_bytes > LARGE_BYTES:
            self._transport.writelines([head, *chunks])
        else:
            self._transport.write(b"".join([head, *chunks]))
        if call.started:
            self._log(call, status, size_bytes)
        if not keep_alive:
            self._linger()
        elif self._pipeline:
            self._advance()
        else:
            self._open_lane_if_at_rest()

    def sweep(self, now: float) -> None:
        """Ends a connection that is too slow or has been idle too long."""
        if self._express:
            lane = self._express.lane
            lane.hand_over()
            if lane.has_replied:
                lane.has_replied, self._last_reply = False, now
        settings = self._server.context.settings
        timeout_s = settings.http_idle_timeout_secs
        stall_s = settings.http_read_timeout_secs
        unsent_bytes = self._transport.get_write_buffer_size()
        if not self.unsent_bytes:
            self._send_by = now + stall_s
        elif unsent_bytes != self.unsent_bytes:
            earned_s = abs(self.unsent_bytes - unsent_bytes) / MIN_BYTES_PER_S
            self._send_by = min(now + stall_s, self._send_by + earned_s)
        self.unsent_bytes = unsent_bytes
        if unsent_bytes:
            self._last_reply = now
            if now > self._send_by:
                self.abort()
        elif self._lingering_since:
            if now - self._lingering_since > stall_s:
                self.abort()
        elif self._pipeline:
            # It is the server that has stopped reading.
            self._reader.excuse(now)
        elif self._reader.began:
            self._reader.check_time(now, stall_s)
        elif self._call is None and now - self._last_reply > timeout_s:
            self._transport.close()

    @property
    def is_answering(self) -> bool:
        return self._call is not None or self._transport.get_write_buffer_size() > 0

    def close(self) -> None:
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def _begin(self, call: Call) -> None:
        self._call, server, target = call, self._server, call.target
        if server.logs_access:
            call.started = monotonic()
        if call.error is not None:
            if target.method:
                request = InferRequest(target.model, target.version, [], method=target.method, headers=call.headers)
                server.context.engine.refuse(request, call.error)
            self.respond(*error_reply(target.path, call.error))
        elif target.method == HTTP_INFER and call.method == b"POST" and server.express:
            # The express lane: what the app's infer route does, without the cost of getting there.
            if self._express:
                self._express.begun.append(call)
            exchange = self._work = self._exchange(call)
            exchange.start(call.take_body())
        else:
            self._work = server.start_task(run_app(server.app, call, server.scheme, self.respond))

    def _exchange(self, call: Call) -> Exchange:
        return Exchange(self._server.context, call.target.model, call.target.version, call.headers, self.respond)

    def _open_lane_if_at_rest(self) -> None:
        if self._express:
            is_busy = self._call or self._pipeline or self._write_paused
            self._express.lane.is_open = not is_busy and self._reader.is_between_calls

    def _advance(self) -> None:
        # A loop, because calls that are refused at once would otherwise nest as deep as the pipeline is long.
        if self._advancing or not self._pipeline:
            return
        self._advancing = True
        try:
            while self._pipeline and self._call is None and not self._write_paused:
                self._begin(self._pipeline.popleft())
        finally:
            self._advancing = False
        if not self._pipeline and not self._transport.is_closing():
            self._transport.resume_reading()

    def _watch_for_reset(self, delay_s: float) -> None:
        """The transport reads no more after the end of the input, so it would not notice one."""
        if self._call is None or self._transport.is_closing():
            return
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.abort()
        else:
            later_s = min(2 * delay_s, _RESET_CHECK_RANGE_S[1])
            asyncio.get_running_loop().call_later(delay_s, self._watch_for_reset, later_s)

    def _linger(self) -> None:
        """Closing with input unread would reset the connection, and the caller might lose the reply."""
        is_mid_request = self._reader.gave_up or self._reader.began or self._pipeline
        self._reader.stop()
        while self._pipeline:
            self._server.release(self._pipeline.pop())
        if not is_mid_request:
            self._transport.close()
            return
        self._lingering_since = self._server.now
        self._transport.resume_reading()
        if self._transport.can_write_eof():
            self._transport.write_eof()

    def _log(self, call: Call, status: int, size_bytes: int) -> None:
        fields = {
            "status": status,
            "ms": round((monotonic() - call.started) * 1000, 3),
            "bytes": size_bytes,
            "client": (self._transport.get_extra_info("peername") or [""])[0],
            "request_id": call.id.decode(),
        }
        log.info("%s %s", call.method.decode(), quoted(call.target.path, 200), extra={"fields": fields})
