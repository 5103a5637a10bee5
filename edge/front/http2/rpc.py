"""A gRPC call from its headers to its status: what every kind shares, and the unary inference call."""

import asyncio
import re
import string
from collections.abc import Callable
from time import monotonic
from typing import Any
from urllib.parse import quote

from edge._native.account import Charge
from edge._native.http2 import MAX_HEADER_BYTES, Stream
from edge.core.call import Call, Reply
from edge.core.errors import (
    BadRequest,
    Cancelled,
    EdgeError,
    HeadersTooLarge,
    RequestTimeout,
    TooLarge,
    Unavailable,
    Unsupported,
    quoted,
)
from edge.front.codec_threads import LARGE_BYTES
from edge.front.context import Context
from edge.front.descriptors import MAX_SURPLUS
from edge.front.exchange import Exchange
from edge.host.logs import log

SHUTTING_DOWN = "Server exiting: it is shutting down"
_CODES = (
    "OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS",
    "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED",
    "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED",
)  # fmt: skip
# A status travels percent-encoded in a trailer, and clients refuse trailers above 8 KiB.
_MAX_STATUS_BYTES = 2000
_TINY_BYTES, _MANY_BYTES = 4096, 1 << 20
_UNQUOTED = string.punctuation.replace("%", " ")
_CONTENT_TYPE = re.compile(rb"application/grpc([+;].*)?")
_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_UNIT_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}


def error_text(error: EdgeError) -> str:
    return str(error).encode(errors="backslashreplace")[:_MAX_STATUS_BYTES].decode(errors="ignore")


def _status(error: EdgeError) -> tuple[bytes, bytes]:
    # HTTP/2 allows no space at either end of a value.
    details = re.sub("^ | $", "%20", quote(error_text(error), _UNQUOTED))
    return b"%d" % _CODES.index(error.grpc_code), details.encode()


class Method:
    """One row of gRPC's table. `key` is "none", "use" or "change", and `action` is whatever that kind of call runs."""

    def __init__(self, name: str, kind: type["Rpc"], action: Any, key: str = "use", is_streamed: bool = False) -> None:
        self.name = name
        self.kind = kind
        self.action = action
        self.key = key
        self.is_streamed = is_streamed


class OpenRpcs:
    """Opens calls, and keeps the totals over all connections."""

    def __init__(
        self, context: Context, start_task: Callable[[Any], "asyncio.Task[None]"], least_rate: Callable[[int], float]
    ) -> None:
        self.least_rate = least_rate
        self.context = context
        self.start_task = start_task
        self.loop = asyncio.get_running_loop()
        #: By path.
        self.methods: dict[bytes, Method] = {}
        #: Open calls, and the unanswered requests of inference streams.
        self.open_count = self.streamed_count = 0
        #: Of replies that have been made, and wait for their turn or for their caller to read.
        self.unsent_bytes = 0
        #: For those that wait to be read. An exchange has the charge for one that waits for its turn.
        self.unread = Charge(context.account)
        self.is_closing = False
        self.needs_key = context.access.needs_key
        self.logs_access = context.settings.access_log
        self.max_calls = context.settings.max_connections
        self.max_input_bytes = context.settings.http_max_input_size

    def open(self, client: str, is_surplus: bool, stream: Stream) -> None:
        headers = stream.headers
        method, content_type = self.methods.get(headers.get(b":path", b"")), headers.get(b"content-type", b"")
        is_grpc = content_type == b"application/grpc" or _CONTENT_TYPE.fullmatch(content_type) is not None
        if stream.header_bytes > MAX_HEADER_BYTES:
            stream.finish(*_status(HeadersTooLarge(f"the metadata is over the limit of {MAX_HEADER_BYTES} bytes")))
        elif not is_grpc or headers.get(b":method") != b"POST":
            stream.finish(*_status(BadRequest("this port serves only gRPC")), b"415")
        elif method is None:
            stream.finish(*_status(Unsupported(f"unknown method {quoted(headers[b':path'].decode('latin-1'))}")))
        else:
            rpc = method.kind(self, stream, method, client)
            rpc.start(is_surplus)

    def check_room(self, reply_bytes: int) -> None:
        """No window can bound replies: small requests for large outputs are all taken before one is answered."""
        if reply_bytes > LARGE_BYTES and self.unsent_bytes >= self.context.settings.max_body_bytes:
            raise Unavailable("too many large replies wait to be read (--max-body-bytes)")
        # Many replies that are not quite large must leave the reserve for small requests too.
        if reply_bytes > _TINY_BYTES and self.unsent_bytes > _MANY_BYTES and self.context.account.free_bytes() < 0:
            raise self.context.account.refusal("its reply", reply_bytes)


class Rpc:
    """The handler of one stream. It checks the key, and reads messages within the limits on size, memory and time.

    A kind of call implements `take`, `refuse` and `cancel`.
    """

    def __init__(self, open_rpcs: OpenRpcs, stream: Stream, method: Method, client: str) -> None:
        self.open_rpcs = open_rpcs
        self.stream = stream
        self.method = method
        #: Holds the whole stream's share of the budget for bodies.
        self.call = Call(stream.headers, "", "")
        #: Of large messages that have been taken and not answered, and of the one that is arriving.
        self.taken_bytes = self.partial_bytes = 0
        #: Of answers that wait for their turn.
        self.parked_bytes = 0
        self.max_message_bytes = open_rpcs.max_input_bytes
        self.awaits_message = not method.is_streamed
        self._client = client
        self._deadline: asyncio.TimerHandle | None = None
        self._reserved_bytes = self._counted_bytes = self._unread_bytes = self._moved_bytes = 0
        #: What the connection has written since `_moved_at`, while this call's replies waited for their turn.
        self._waited_bytes = 0
        self._moved_at = 0.0

    def take(self, message: bytes, encoding: bytes) -> None:
        """Starts on a whole message."""
        raise NotImplementedError

    def refuse(self, error: EdgeError) -> None:
        """Takes no more input, and ends with this error once what was taken has been answered."""
        raise NotImplementedError

    def cancel(self, error: EdgeError) -> None:
        """The call has been cut short, so nothing more is sent. This may come more than once."""
        raise NotImplementedError

    def refuse_message(self, error: EdgeError, message: bytes) -> None:
        """There is no room for a message, of which this is all or the start."""
        self.refuse(error)

    def start(self, is_surplus: bool) -> None:
        open_rpcs, headers, key = self.open_rpcs, self.call.headers, self.method.key
        self.stream.handler = self
        open_rpcs.open_count += 1
        if open_rpcs.logs_access:
            self.call.started = monotonic()
        try:
            if key == "change":
                open_rpcs.context.access.check_change(headers)
            elif open_rpcs.needs_key and key == "use":
                open_rpcs.context.access.check_use(headers)
            if is_surplus or open_rpcs.open_count > open_rpcs.max_calls:
                is_health_check = key == "none" and not self.method.is_streamed
                if not is_health_check or open_rpcs.open_count > open_rpcs.max_calls + MAX_SURPLUS:
                    raise Unavailable(
                        f"too many gRPC connections or calls (--max-connections is {open_rpcs.max_calls})"
                    )
            if open_rpcs.is_closing:
                raise Unavailable(SHUTTING_DOWN)
            if (timeout := headers.get(b"grpc-timeout")) is not None:
                self._set_deadline(timeout)
        except EdgeError as error:
            self.refuse(error)

    def on_prefix(self, size_bytes: int) -> bool:
        self.awaits_message = True
        self._unreserve()
        if size_bytes > self.max_message_bytes:
            is_set = self.max_message_bytes == self.open_rpcs.max_input_bytes
            source = "--http-max-input-size" if is_set else "only an inference request may be larger"
            self.refuse(TooLarge(f"the message is over the limit of {self.max_message_bytes} bytes ({source})"))
        elif size_bytes > LARGE_BYTES and self.open_rpcs.context.bodies.reserve(size_bytes):
            self._reserved_bytes = size_bytes
        return size_bytes <= LARGE_BYTES or self._reserved_bytes > 0

    def on_partial(self, size_bytes: int) -> None:
        if (error := self.hold(size_bytes)) is not None and size_bytes > LARGE_BYTES:
            self.awaits_message = False
            self._unreserve()
            self.hold(0)
            self.refuse_message(error, self.stream.skip_message())

    def on_message(self, message: bytes, flags: int) -> None:
        self.awaits_message = False
        self._unreserve()
        encoding = self.call.headers.get(b"grpc-encoding", b"") if flags else b""
        if flags and (flags > 1 or encoding not in (b"gzip", b"deflate")):
            shown = quoted(encoding.decode("latin-1"))
            self.refuse(Unsupported(f"a message is compressed, with grpc-encoding {shown}; use gzip or deflate"))
        elif len(message) > LARGE_BYTES and (error := self.hold_taken(len(message))) is not None:
            self.refuse_message(error, message)
        else:
            if self.partial_bytes:
                self.hold(0)
            self.take(message, encoding)

    def on_end(self, is_cut_off: bool) -> None:
        self.refuse(BadRequest("a message was cut off" if is_cut_off else "the call has no message"))

    def on_sent(self) -> None:
        self.count_unsent()

    def on_close(self) -> None:
        self.open_rpcs.open_count -= 1
        if self._deadline is not None:
            self._deadline.cancel()
        if not self.stream.is_finished:
            self.abort(Cancelled("the caller left"))
        self._release()

    def finish(self, error: EdgeError | None) -> None:
        """Sends the status, after the replies that are queued."""
        if error is None:
            self.stream.finish(b"0")
        else:
            self.stream.finish(*_status(error))
        self._release()

    def abort(self, error: EdgeError) -> None:
        """Sends the status at once, and gives up all work."""
        self.stream.abort(*_status(error))
        self.cancel(error)
        self._release()

    def sweep(self, now: float, written_bytes: int, is_reading: bool) -> None:
        """Ends a call whose caller has stalled in sending or in reading. An idle stream has not stalled.

        `written_bytes` is the connection's progress since the last sweep, and `is_reading` whether it takes input.
        """
        settings, stream = self.open_rpcs.context.settings, self.stream
        # Replies share the connection, so one whose own window is open only waits for its turn.
        is_queued = stream.unsent_bytes and not stream.is_window_shut
        if is_queued:
            self._waited_bytes += written_bytes
        waited_s = now - self._moved_at
        rate = self.open_rpcs.least_rate(max(self.partial_bytes, self._unread_bytes))
        is_moving = stream.moved_bytes - self._moved_bytes + self._waited_bytes >= rate * waited_s
        is_callers_turn = stream.unsent_bytes or (self.awaits_message and is_reading and not stream.is_paused)
        is_over_budget = self.open_rpcs.unsent_bytes > max(settings.max_body_bytes, self._counted_bytes)
        is_over_budget = is_over_budget or self.open_rpcs.context.account.free_bytes() < 0
        if is_moving or not self._moved_at or not is_callers_turn:
            self._moved_at, self._moved_bytes, self._waited_bytes = now, stream.moved_bytes, 0
        elif waited_s >= settings.http_idle_timeout_secs:
            what = "the replies were not read" if stream.unsent_bytes else "the request did not arrive"
            self.abort(RequestTimeout(f"{what} within {settings.http_idle_timeout_secs:g} s"))
        # A slow link takes bytes from the socket in bursts, which can be several sweeps apart.
        elif stream.unsent_bytes and is_over_budget and (not is_queued or waited_s >= settings.http_read_timeout_secs):
            self.abort(
                Unavailable(
                    "the replies were not read, and the server holds too many (--max-body-bytes, --memory-limit)"
                )
            )

    def hold(self, partial_bytes: int) -> EdgeError | None:
        """Counts the messages that were taken, and this much more. Returns the refusal if that is too much."""
        self.partial_bytes = partial_bytes
        self.call.size_bytes = self.taken_bytes + partial_bytes
        try:
            self.open_rpcs.context.bodies.hold(self.call)
        except EdgeError as error:
            return error.with_traceback(None)
        return None

    def hold_taken(self, size_bytes: int) -> EdgeError | None:
        """Counts a whole message in place of its parts. Returns the refusal if there is no room for it."""
        self.taken_bytes += size_bytes
        error = self.hold(0)
        if error is not None:
            self.taken_bytes -= size_bytes
            self.hold(0)
        return error

    def count_unsent(self) -> None:
        size_bytes = self.stream.unsent_bytes + self.parked_bytes
        self.open_rpcs.unsent_bytes += size_bytes - self._counted_bytes
        self._counted_bytes = size_bytes
        # A large reply's memory is freed only with its last byte.
        size_bytes = self.stream.unsent_bytes
        if size_bytes > self._unread_bytes or (self._unread_bytes and size_bytes <= _MANY_BYTES):
            unread = self.open_rpcs.unread
            unread.set(unread.size_bytes + size_bytes - self._unread_bytes)
            self._unread_bytes = size_bytes

    def log(self, call: Call, error: EdgeError | None) -> None:
        if self.open_rpcs.logs_access:
            fields = {
                "status": error.grpc_code if error else "OK",
                "ms": round((monotonic() - call.started) * 1000, 3),
                "model": quoted(call.model) if call.model else "",
                "client": self._client,
                "request_id": call.headers.get(b"x-request-id", b"")[:128].decode(errors="replace"),
            }
            shown = {key: value for key, value in fields.items() if value != ""}
            log.info("gRPC %s", self.method.name, extra={"fields": shown})

    def _set_deadline(self, timeout: bytes) -> None:
        found = _TIMEOUT.fullmatch(timeout)
        if found is None:
            raise BadRequest(f"grpc-timeout is {quoted(timeout.decode('latin-1'))}, not a number and a unit")
        self._deadline = self.open_rpcs.loop.call_later(int(found[1]) * _UNIT_S[found[2]], self._on_deadline)

    def _on_deadline(self) -> None:
        self.abort(RequestTimeout("the call's deadline has passed"))

    def _unreserve(self) -> None:
        if self._reserved_bytes:
            self.open_rpcs.context.bodies.unreserve(self._reserved_bytes)
            self._reserved_bytes = 0

    def _release(self) -> None:
        self.awaits_message = False
        self._unreserve()
        self.count_unsent()
        self.call.charge = None


class UnaryInfer(Rpc):
    """One message into one exchange. The method's action is its `Endpoint`."""

    def __init__(self, open_rpcs: OpenRpcs, stream: Stream, method: Method, client: str) -> None:
        Rpc.__init__(self, open_rpcs, stream, method, client)
        self._exchange: Exchange | None = None
        self._has_begun = False

    def take(self, message: bytes, encoding: bytes) -> None:
        self.call.chunks, self.call.content_encoding = [message], encoding
        self._begin()

    def refuse(self, error: EdgeError) -> None:
        if not self._has_begun:
            self.call.error = error
            self._begin()

    def cancel(self, error: EdgeError) -> None:
        self.refuse(error)
        exchange, self._exchange = self._exchange, None
        if exchange is not None:
            exchange.cancel()
            self.log(self.call, error)

    def _begin(self) -> None:
        self._has_begun = True
        self.stream.stop_reading()
        exchange = self._exchange = Exchange(self.open_rpcs.context, self.method.action, self.call, self._respond)
        exchange.start()

    def _respond(self, call: Call, reply: Reply) -> None:
        self._exchange = None
        if reply.error is None:
            self.stream.send(reply.chunks)
        self.finish(reply.error)
        self.log(call, reply.error)
