"""Turns a connection's bytes into whole calls, within the limits. httptools does the parsing."""

import asyncio
import re
from collections.abc import Callable

import httptools

from edge._native.http_text import add_header
from edge.core.call import Call
from edge.core.errors import BadRequest, EdgeError, HeadersTooLarge, RequestTimeout, TooLarge, Unsupported, quoted
from edge.core.inference import MADE_UP_ID
from edge.front.codec_threads import LARGE_BYTES
from edge.front.http1.direct_body import DirectBody
from edge.front.routing import UNREADABLE, Router, Target
from edge.front.server import Server

_MAX_HEAD_BYTES = 64 * 1024
#: A body or a reply may take `--http-read-timeout-secs`, and a second more for each this many bytes that have moved.
MIN_BYTES_PER_S = 1024
_REQUEST_ID = re.compile(rb"[\x21-\x7e]{1,128}")


class HttpCall(Call):
    """A call, with what HTTP/1.1 needs to route it and to frame its reply."""

    method: bytes
    target: Target
    #: Its `X-Request-Id`: the caller's, or one that was made up.
    request_id: bytes
    keep_alive: bool


class Reader:
    """One connection's parser. The `on_*` methods are httptools' callbacks, and times come from the server's clock.

    `judge` sees each call once its head has come, and may set its `error`. `accept` gets it once it is whole or has
    been given up. `invite` is called for a caller that waits to be asked for its body.
    """

    def __init__(
        self,
        server: Server,
        router: Router,
        judge: Callable[[HttpCall], None],
        invite: Callable[[], None],
        accept: Callable[[HttpCall], None],
    ) -> None:
        self._server = server
        self._find_target = router.find
        self._judge, self._invite, self._accept = judge, invite, accept
        self._next_request_id = server.next_request_id
        self._bodies = server.context.bodies
        self._max_input_bytes = server.context.settings.http_max_input_size
        # A Content-Length of no more digits is neither large nor over the limit.
        self._harmless_length_digits = len(str(min(LARGE_BYTES, self._max_input_bytes))) - 1
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._call: HttpCall | None = None
        self._direct: DirectBody | None = None
        self._head_bytes = 0
        # The parser keeps an unfinished header to itself, so what it has swallowed is counted from outside.
        self._swallowed_bytes = 0
        #: When the request in hand began; 0 between requests.
        self.began = 0.0
        self.last_heard = server.now
        self.gave_up = False

    def feed(self, data: bytes) -> None:
        while (parser := self._parser) is not None:
            self.last_heard = self._server.now
            self._swallowed_bytes = len(data) + (self._swallowed_bytes if self.began else 0)
            try:
                parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade(parser.get_method(), parser.get_http_version()) + data[upgrade.args[0] :]
            except httptools.HttpParserCallbackError as error:
                if not isinstance(error.__context__, EdgeError):
                    raise
                self._give_up(error.__context__)
            except httptools.HttpParserError as error:
                self._give_up(BadRequest(f"this is not a valid HTTP/1.1 request: {error}"))
            else:
                if self._swallowed_bytes > _MAX_HEAD_BYTES:
                    self._give_up(_head_too_large())
                return

    def receive_directly(self, transport: asyncio.Transport) -> None:
        """If a large body of known length is under way, has the rest of it go around the parser."""
        call = self._call
        if call is None or call.error or not call.chunks or self._server.scheme != "http":
            return
        size_bytes = int(call.headers.get(b"content-length", 0))
        if size_bytes - call.size_bytes > LARGE_BYTES and self._bodies.reserve(size_bytes):
            self._direct = DirectBody(transport, size_bytes, call.chunks, self._on_direct_bytes)
            call.chunks = []

    def check_time(self, now: float, timeout_s: float) -> None:
        if self.began:
            allowed_s = timeout_s + (self._call.size_bytes / MIN_BYTES_PER_S if self._call else 0)
            if now - self.began > allowed_s or now - self.last_heard > timeout_s:
                self._give_up(
                    RequestTimeout(f"the request came too slowly (--http-read-timeout-secs is {timeout_s:g})")
                )

    def excuse(self, now: float) -> None:
        """Starts the clock of the request in hand again."""
        self.began, self.last_heard = self.began and now, now

    def stop(self) -> None:
        """Whatever arrives from now on is thrown away."""
        self._end_direct()
        if self._call:
            self._bodies.release(self._call)
        self._parser = self._call = None
        self.began = 0.0

    def detach(self) -> None:
        """Breaks the cycle with a connection that has closed, because the collector seldom runs."""
        self.stop()
        self._judge = self._invite = self._accept = None  # type: ignore[assignment]

    def on_message_begin(self) -> None:
        self.began = self.last_heard
        self._url, self._headers, self._head_bytes = b"", {}, 0

    def on_url(self, url: bytes) -> None:
        self._url = self._url + url if self._url else url
        self._head_bytes += len(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + 4
        if self._head_bytes > _MAX_HEAD_BYTES:
            raise _head_too_large()
        if self._call is None:  # Otherwise it is a trailer.
            add_header(self._headers, name, value)

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        if self._head_bytes > _MAX_HEAD_BYTES:
            raise _head_too_large()
        if parser is None or parser.should_upgrade():
            return
        call = self._call = self._new_call(parser.get_method(), self._find_target(self._url), headers)
        call.keep_alive = parser.should_keep_alive()
        self._judge(call)
        if b"transfer-encoding" in headers:
            _check_transfer_codings(headers[b"transfer-encoding"])
        if b"expect" in headers or len(headers.get(b"content-length", b"")) > self._harmless_length_digits:
            if call.error:
                raise call.error
            if b"content-length" in headers:
                # The parser has refused what overflows, but allows more leading zeros than `int` does.
                headers[b"content-length"] = headers[b"content-length"].lstrip(b"0") or b"0"
            if int(headers.get(b"content-length", 0)) > self._max_input_bytes:
                raise self._body_too_large()
            if headers.get(b"expect", b"").lower() == b"100-continue" and parser.get_http_version() != "1.0":
                self._invite()

    def on_body(self, chunk: bytes) -> None:
        call = self._call
        if call is None:
            return
        self._swallowed_bytes = 0
        call.chunks.append(chunk)
        call.size_bytes += len(chunk)
        if call.size_bytes > self._max_input_bytes:
            raise self._body_too_large()
        if call.size_bytes > LARGE_BYTES:
            if call.error:
                raise call.error
            self._bodies.hold(call)

    def on_message_complete(self) -> None:
        call, self._call = self._call, None
        self._swallowed_bytes, self.began = 0, 0.0
        if call is not None:
            if not call.keep_alive:
                self._parser = None
            self._accept(call)

    def _new_call(self, method: bytes, target: Target, headers: dict[bytes, bytes]) -> HttpCall:
        call = HttpCall(headers, target.model, target.version)
        request_id = headers.get(b"x-request-id")
        if request_id is None or not _REQUEST_ID.fullmatch(request_id):
            request_id = headers[b"x-request-id"] = self._next_request_id()
            headers[MADE_UP_ID] = b""
        call.method, call.target, call.request_id, call.keep_alive = method, target, request_id, False
        call.content_encoding = headers.get(b"content-encoding", b"")
        call.accept_encoding = headers.get(b"accept-encoding", b"")
        return call

    def _on_direct_bytes(self, count: int) -> None:
        call, direct = self._call, self._direct
        assert call and direct
        self.last_heard = self._server.now
        call.size_bytes += count
        try:
            if call.size_bytes > LARGE_BYTES:
                self._bodies.hold(call)
        except EdgeError as error:
            self._give_up(error)
            return
        if call.size_bytes == direct.size_bytes:
            call.chunks = [direct.content]
            self._end_direct()
            # The old parser still waits for the body.
            self._parser = httptools.HttpRequestParser(self)
            self.on_message_complete()

    def _end_direct(self) -> None:
        if direct := self._direct:
            self._direct = None
            self._bodies.reserve(-direct.size_bytes)
            direct.close()

    def _body_too_large(self) -> TooLarge:
        return TooLarge(f"the body is over the limit of {self._max_input_bytes} bytes (--http-max-input-size)")

    def _decline_upgrade(self, method: bytes, version: str) -> bytes:
        """Java's client offers HTTP/2 on ordinary requests, and the parser stops there. Gives the head to reread."""
        if self._headers.pop(b"upgrade", None) is None:
            self._give_up(BadRequest("this server is not a proxy"))
        elif self._parser is not None:
            self._parser = httptools.HttpRequestParser(self)
        lines = b"".join(b"%b: %b\r\n" % header for header in self._headers.items())
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._url, version.encode(), lines)

    def _give_up(self, error: EdgeError) -> None:
        if self._parser is None:
            return
        call = self._call or self._new_call(b"", UNREADABLE, {})
        self.stop()
        self.gave_up = True
        # An objection to the head stands, so that a stranger's call is never recorded as anything else.
        call.error, call.keep_alive, call.chunks = call.error or error, False, []
        self._accept(call)


def _check_transfer_codings(value: bytes) -> None:
    """The parser refuses codings that do not end in `chunked`, but would pass on a body that is still compressed."""
    *others, last = (coding.strip() for coding in value.lower().split(b","))
    if last == b"chunked" and any(others):
        raise Unsupported(
            f"Transfer-Encoding {quoted(value.decode('latin-1'))} is not supported; "
            "use chunked alone, and Content-Encoding to compress"
        )


def _head_too_large() -> HeadersTooLarge:
    return HeadersTooLarge(f"the request line and headers are over the limit of {_MAX_HEAD_BYTES} bytes")
