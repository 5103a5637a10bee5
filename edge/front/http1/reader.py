"""Turns a connection's bytes into whole calls, within the limits on their size and time."""

import re
from collections.abc import Callable

from edge._native.account import Charge
from edge._native.http_parser import HeaderLines, Parser
from edge._native.http_text import Unfilled
from edge.core.call import Call, Endpoint
from edge.core.errors import BadRequest, EdgeError, RequestTimeout, TooLarge, Unsupported, quoted
from edge.front.codec_threads import LARGE_BYTES
from edge.front.routing import UNREADABLE, RouteTable, Target
from edge.front.server import Server

#: A first read takes no more, because the start of a large body is copied and the rest is not.
FIRST_READ_BYTES = 24 * 1024
# Smaller pieces of a body are joined, because each object takes memory that no budget counts.
_JOINED_BYTES = 1024
_REQUEST_ID = re.compile(rb"[\x21-\x7e]{1,128}")


class HttpCall(Call):
    """A call, with what HTTP/1.1 needs to route it and to frame its reply."""

    method: bytes
    target: Target
    #: The target's, if it takes this method.
    endpoint: Endpoint | None
    #: Its `X-Request-Id`: the caller's, or one that was made up.
    request_id: bytes
    keep_alive: bool
    #: An HTTP/1.0 client keeps the connection only if it is told so.
    has_connection_header: bool
    is_http_10: bool

    def header(self, name: bytes) -> bytes | None:
        """Overridden so that the compiler knows the type of `headers`, and calls it directly."""
        lines = self.headers
        return lines.get(name)


class Reader:
    """One connection's calls, as far as they have come. Times are from the server's coarse clock.

    `check_head` sees each call once its head has come, and may set its `error`. `accept` gets it once it is whole or
    has been given up. `invite` is called for a caller that waits to be asked for its body.
    """

    def __init__(
        self,
        server: Server,
        routes: RouteTable,
        check_head: Callable[[HttpCall], None],
        invite: Callable[[], None],
        accept: Callable[[HttpCall], None],
    ) -> None:
        self._server = server
        self._routes = routes
        self._check_head, self._invite, self._accept = check_head, invite, accept
        self._next_request_id = server.next_request_id
        self._bodies = server.context.bodies
        self._max_input_bytes = server.context.settings.http_max_input_size
        self._parser: Parser | None = Parser()
        self._call: HttpCall | None = None
        self._buffer, self._first_buffer = server.buffer, memoryview(server.buffer)[:FIRST_READ_BYTES]
        #: The part of a large body that is still to come, in the block that will be decoded.
        self._unfilled: memoryview | None = None
        self._route(b"", b"", UNREADABLE)
        #: When the request in hand began, or 0 between requests. Its bytes move this on, though never past now.
        self.began = 0.0
        #: For the start of a request that has not come in one read, besides what its call has.
        self._charge: Charge | None = None
        self._counted_bytes = 0
        self.gave_up = False

    def next_buffer(self) -> bytearray | memoryview:
        """Where the next read goes."""
        if self._unfilled is not None:
            return self._unfilled
        return self._buffer if self.began or self._parser is None else self._first_buffer

    def take(self, size_bytes: int) -> None:
        """That much has been read."""
        parser = self._parser
        if parser is None:
            return
        try:
            if self._unfilled is None:
                parser.feed(self._buffer, size_bytes)
            else:
                self._fill(parser, size_bytes)
            while self._parser is not None and (event := parser.next()) is not None:
                if event is True:
                    self._end_call()
                elif isinstance(event, HeaderLines):
                    self._begin_call(parser, event)
                else:
                    self._add_to_body(event, len(event))
            if self._parser is not None and not parser.is_idle:
                self._await_more(parser, size_bytes)
        except EdgeError as error:
            self._give_up(error.with_traceback(None))

    def check_time(self, now: float, timeout_s: float) -> None:
        size_bytes = self._call.size_bytes if self._call else 0
        earned_s = (size_bytes - self._counted_bytes) / self._server.least_rate(size_bytes)
        self.began, self._counted_bytes = min(now, self.began + earned_s), size_bytes
        if now - self.began > timeout_s:
            self._give_up(RequestTimeout(f"the request came too slowly (--http-read-timeout-secs is {timeout_s:g})"))

    def restart_clock(self, now: float) -> None:
        """Starts the clock of the request in hand again."""
        self.began = self.began and now

    def stop(self) -> None:
        """Whatever arrives from now on is thrown away."""
        self._end_direct()
        if self._call:
            self._bodies.release(self._call)
        self._parser = self._call = self._charge = None
        self.began = 0.0

    def detach(self) -> None:
        """Breaks the cycle with a connection that has closed, because the collector seldom runs."""
        self.stop()
        self._check_head = self._invite = self._accept = None  # type: ignore[assignment]

    def _await_more(self, parser: Parser, size_bytes: int) -> None:
        if not self.began:
            self.began, self._counted_bytes, self._charge = self._server.now, 0, Charge(self._server.context.account)
        if self._call is not None and self._call.charge is not None:
            self._charge = None
        elif self._charge is not None:
            self._charge.take(min(self._charge.size_bytes + size_bytes, LARGE_BYTES), "this request")
        if self._unfilled is None and parser.remaining_bytes > LARGE_BYTES:
            self._receive_directly(parser)

    def _route(self, method: bytes, url: bytes, target: Target) -> None:
        self._method, self._url, self._target = method, url, target
        self._model, self._version = target.model, target.version
        # A GET is for few models, and the app decides whether it is an inference call at all.
        self._endpoint = target.endpoint if method in target.route.methods and method != b"GET" else None

    def _new_call(self, headers: HeaderLines) -> HttpCall:
        call = HttpCall(headers, self._model, self._version)
        request_id = headers.get(b"x-request-id")
        if request_id is None or not _REQUEST_ID.fullmatch(request_id):
            request_id = headers.made_up_id = self._next_request_id()
        call.method, call.target, call.endpoint, call.request_id = (
            self._method,
            self._target,
            self._endpoint,
            request_id,
        )
        return call

    def _begin_call(self, parser: Parser, headers: HeaderLines) -> None:
        if parser.url is not self._url or parser.method is not self._method:
            if parser.method == b"CONNECT":
                raise BadRequest("this server is not a proxy")
            if (target := self._routes.find(parser.url)) is UNREADABLE:
                raise BadRequest("this is not a valid HTTP/1.1 request: its URL is malformed or not percent-encoded")
            self._route(parser.method, parser.url, target)
        call = self._call = self._new_call(headers)
        call.content_encoding = headers.get(b"content-encoding", b"")
        call.accept_encoding = headers.get(b"accept-encoding", b"")
        options = headers.get(b"connection")
        call.has_connection_header, call.is_http_10 = options is not None, parser.is_http_10
        call.keep_alive = not parser.is_http_10 if options is None else _keeps_alive(options, parser.is_http_10)
        self._check_head(call)
        if (codings := headers.get(b"transfer-encoding")) is not None:
            # HTTP/1.0 has no chunks, so a proxy may have taken them for the next request.
            call.keep_alive = call.keep_alive and not parser.is_http_10
            _check_transfer_codings(codings)
        expectation = headers.get(b"expect")
        if call.error is not None and (expectation is not None or parser.remaining_bytes > LARGE_BYTES):
            raise call.error
        if parser.remaining_bytes > self._max_input_bytes:
            raise self._body_too_large()
        if expectation is not None and expectation.lower() == b"100-continue" and not parser.is_http_10:
            self._invite()

    def _add_to_body(self, chunk: bytes | None, size_bytes: int) -> None:
        call = self._call
        assert call is not None
        if chunk is not None and call.chunks and len(call.chunks[-1]) + size_bytes <= _JOINED_BYTES:
            call.chunks[-1] += chunk
        elif chunk is not None:
            call.chunks.append(chunk)
        call.size_bytes += size_bytes
        if call.size_bytes > self._max_input_bytes:
            raise self._body_too_large()
        if call.size_bytes > LARGE_BYTES:
            if call.error:
                raise call.error
            self._bodies.hold(call)

    def _end_call(self) -> None:
        call, self._call, self._charge, self.began = self._call, None, None, 0.0
        assert call is not None
        if not call.keep_alive:
            self._parser = None
        self._accept(call)

    def _receive_directly(self, parser: Parser) -> None:
        """Has the rest of a body of known length go from the socket straight into one block, if there is room."""
        call = self._call
        assert call is not None
        if b"content-length" in call.headers and self._bodies.reserve(call.size_bytes + parser.remaining_bytes):
            block = Unfilled(call.size_bytes + parser.remaining_bytes)
            view = block.view()
            view[: call.size_bytes] = call.take_body()
            call.chunks, self._unfilled = [block.content], view[call.size_bytes :]

    def _fill(self, parser: Parser, size_bytes: int) -> None:
        assert self._unfilled is not None
        self._unfilled = self._unfilled[size_bytes:]
        parser.remaining_bytes -= size_bytes
        self._add_to_body(None, size_bytes)
        if not parser.remaining_bytes:
            self._end_direct()

    def _end_direct(self) -> None:
        if self._unfilled is not None and self._call is not None:
            self._unfilled = None
            self._bodies.unreserve(len(self._call.chunks[0]))

    def _body_too_large(self) -> TooLarge:
        return TooLarge(f"the body is over the limit of {self._max_input_bytes} bytes (--http-max-input-size)")

    def _give_up(self, error: EdgeError) -> None:
        if self._call is None:
            self._route(b"", b"", UNREADABLE)
        call = self._call or self._new_call(HeaderLines())
        self.stop()
        self.gave_up = True
        # An earlier refusal wins: a call with no key must be recorded as denied, and so reach no payload processor.
        call.error, call.keep_alive, call.chunks = call.error or error, False, []
        self._accept(call)


def _keeps_alive(options: bytes, is_http_10: bool) -> bool:
    if options == b"keep-alive":
        return True
    words = [word.strip() for word in options.lower().split(b",")]
    return b"keep-alive" in words if is_http_10 else b"close" not in words


def _check_transfer_codings(value: bytes) -> None:
    """The parser takes any Transfer-Encoding for chunks."""
    *others, last = [coding.strip() for coding in value.lower().split(b",")]
    if last != b"chunked":
        raise BadRequest("this is not a valid HTTP/1.1 request: its Transfer-Encoding does not end in chunked")
    if any(others):
        raise Unsupported(
            f"Transfer-Encoding {quoted(value.decode('latin-1'))} is not supported; "
            "use chunked alone, and Content-Encoding to compress"
        )
