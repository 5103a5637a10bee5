"""The gRPC calls that can have many messages: the inference stream, and every method that a coroutine answers."""

import asyncio
from collections import deque
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any

from edge._native.http2 import Stream
from edge._native.infer_message import read_names
from edge.core.call import Call, Reply
from edge.core.errors import Cancelled, EdgeError, InternalError
from edge.core.inference import Partial
from edge.front.codec_threads import LARGE_BYTES
from edge.front.exchange import Exchange
from edge.front.http2.rpc import Method, OpenRpcs, Rpc
from edge.host.logs import log
from edge.wire.compression import inflate

# A stream is read no further while this many of its requests are unanswered, or it holds this many bytes.
_WINDOW_REQUESTS = 256
_WINDOW_BYTES = 32 * 1024 * 1024
# Or fewer, while all streams together have this many, so that a handful of them cannot overflow a model's queue.
_BUSY_WINDOW_REQUESTS, _BUSY_FROM_REQUESTS = 32, 512
# An answer is encoded only while less than this waits for the caller to read it.
_AHEAD_BYTES = 1 << 20
# These messages are parsed on the event loop.
_MAX_CONTROL_BYTES = 1 << 20


class _Request(Call):
    """One message of an inference stream, until its reply is sent."""

    exchange: Exchange
    reply: Reply | None = None
    #: The size of its answer, while that waits for its turn.
    parked_bytes = 0
    #: The size of its inputs in shared memory, which count in the window as a message does.
    shared_bytes = 0


class StreamInfer(Rpc):
    """Each message goes into an exchange as it comes, so that they can share batches. Replies keep their order.

    A decoupled model's request leaves that order with its first response, and each of those is sent as it comes.
    """

    def __init__(self, open_rpcs: OpenRpcs, stream: Stream, method: Method, client: str) -> None:
        super().__init__(open_rpcs, stream, method, client)
        self._window_bytes = min(_WINDOW_BYTES, open_rpcs.context.settings.max_body_bytes // 4 + 1)
        self._errors_end_it = stream.headers.get(b"triton_grpc_error") == b"true"
        self._unanswered: deque[_Request] = deque()
        #: The last of them, while a thread decodes one ahead. The model must get a sequence's steps in order.
        self._deferred: deque[_Request] | None = None
        #: The decoupled requests that have left the order, and what they have to send. The last of each has no Partial.
        self._streaming: set[_Request] = set()
        self._responses: deque[tuple[_Request, Reply, Partial | None]] = deque()
        #: How many unanswered ones may be with the model, going by the size of recent answers. Others are postponed.
        self._most_running = _WINDOW_REQUESTS
        self._answer_bytes = self._shared_bytes = 0
        self._has_input_ended = self._is_sending = self._has_postponed = self._awaits_room = False
        #: The status to end with, once the input has ended and been answered.
        self._ending: EdgeError | None = None
        self._keys = open_rpcs.context.credentials.keys
        #: That of the keys against which the call's own was last checked.
        self._keys_generation = self._keys.generation

    def start(self, is_surplus: bool) -> None:
        super().start(is_surplus)
        self.stream.send_head()

    def take(self, message: bytes, encoding: bytes) -> None:
        if self._keys.generation != self._keys_generation:
            self._keys_generation = self._keys.generation
            if not _keeps_access(self):
                return
        request = _Request(self.call.headers, "", "")
        request.chunks, request.size_bytes, request.content_encoding = [message], len(message), encoding
        self._begin(request)

    def refuse(self, error: EdgeError) -> None:
        if self._has_input_ended or self.stream.is_finished:
            return
        self._has_input_ended, self._ending = True, error
        self.stream.stop_reading()
        if self.open_rpcs.is_closing:
            self._advance()
        else:
            # It counts as one failed inference.
            self._begin_refused(error, b"")

    def refuse_message(self, error: EdgeError, message: bytes) -> None:
        # The stream can carry on only if the caller can be told which request failed.
        if read_names(message)[0]:
            self._begin_refused(error, message)
        else:
            self.refuse(error)

    def cancel(self, error: EdgeError) -> None:
        self.parked_bytes = self.taken_bytes = 0
        self._deferred = None
        self._responses.clear()
        while self._unanswered or self._streaming:
            request = self._unanswered.popleft() if self._unanswered else self._streaming.pop()
            request.exchange.cancel()
            self._forget(request, error)

    def abort(self, error: EdgeError) -> None:
        if not (self._unanswered or self._streaming) and not isinstance(error, Cancelled):
            # No request is left whose line would show this.
            self.log(self.call, error)
        super().abort(error)

    def on_end(self, is_cut_off: bool) -> None:
        if is_cut_off:
            super().on_end(is_cut_off)
        else:
            self._has_input_ended = True
            self._advance()

    def on_sent(self) -> None:
        self._advance()

    def _begin_refused(self, error: EdgeError, message: bytes) -> None:
        request = _Request(self.call.headers, "", "")
        request.error, (request.model, request.version, request.id) = error, read_names(message)
        self._begin(request)

    def _begin(self, request: _Request) -> None:
        if self.open_rpcs.logs_access:
            request.started = monotonic()
        request.exchange = Exchange(self.open_rpcs.context, self.method.action, request, self._respond)
        self._unanswered.append(request)
        self.open_rpcs.streamed_count += 1
        if self._deferred is None:
            self._start(request)
        else:
            request.exchange.defer()
            self._deferred.append(request)
        if self._is_full():
            self.stream.pause()

    def _start(self, request: _Request) -> bool:
        """Returns whether the next may start too."""
        exchange = request.exchange
        exchange.on_partial = partial(self._on_partial, request)
        exchange.start(self._on_answer)
        if self._unanswered and (shared_bytes := exchange.shared_bytes()):
            request.shared_bytes = shared_bytes
            self._shared_bytes += shared_bytes
        return not self._waits_for(exchange)

    def _waits_for(self, exchange: Exchange) -> bool:
        if (decoding := exchange.decoding()) is not None:
            self._deferred = self._deferred or deque()
            decoding.add_done_callback(partial(self._start_deferred, exchange))
        return decoding is not None

    def _start_deferred(self, ahead: Exchange, _: object) -> None:
        if not self._waits_for(ahead):
            self._start_in_turn()

    def _start_in_turn(self) -> None:
        self._awaits_room = False
        while self._deferred:
            # Their messages were small, but each may read a large input from shared memory.
            if self._shared_bytes >= self._window_bytes:
                self._awaits_room = True
                return
            if not self._start(self._deferred.popleft()):
                return
        self._deferred = None

    def _on_partial(self, request: _Request, response: Partial) -> None:
        if request not in self._streaming:
            self._unanswered.remove(request)
            self._streaming.add(request)
        # Encoded now, while the exchange has its job. The chunks are views of the outputs.
        reply = request.exchange.encode_partial(response)
        self._responses.append((request, reply, response))
        self.parked_bytes += reply.size_bytes()
        self._advance()

    def _on_answer(self, request: Any, size_bytes: int) -> None:
        if request in self._streaming:
            request.exchange.resume()
            return
        if size_bytes > LARGE_BYTES or self._answer_bytes:
            self._pace(size_bytes)
        try:
            self.open_rpcs.check_room(size_bytes)
        except EdgeError as error:
            request.exchange.resume(error)
        else:
            request.parked_bytes = size_bytes
            self.parked_bytes += size_bytes
            self._advance()

    def _pace(self, size_bytes: int) -> None:
        """Small requests can ask for large outputs, and a window of them is taken before the first is answered."""
        self._answer_bytes = max(size_bytes, self._answer_bytes // 2)
        self._most_running = max(2, self._window_bytes // max(self._answer_bytes, 1))
        for request in islice(self._unanswered, self._most_running, None):
            request.exchange.postpone()
            self._has_postponed = True

    def _respond(self, request: Any, reply: Reply) -> None:
        request.reply = reply
        if request in self._streaming:
            self._responses.append((request, reply, None))
        self._advance()

    def _advance(self) -> None:
        """Sends the replies whose turn has come. Then ends the call, or opens or shuts its window."""
        if self._is_sending:
            return
        stream, unanswered = self.stream, self._unanswered
        self._is_sending = True
        while unanswered and stream.unsent_bytes < _AHEAD_BYTES:
            if self._has_postponed:
                self._proceed()
            unanswered[0].exchange.resume()
            if not unanswered or unanswered[0].reply is None:
                break
            self._send(unanswered.popleft())
        while self._responses and stream.unsent_bytes < _AHEAD_BYTES:
            self._send_response(*self._responses.popleft())
        self._is_sending = False
        if self._awaits_room:
            self._start_in_turn()
        self.count_unsent()
        if self._has_input_ended and not (unanswered or self._streaming):
            self.finish(self._ending)
        elif self._is_full():
            stream.pause()
        else:
            stream.resume()

    def _proceed(self) -> None:
        self._has_postponed = len(self._unanswered) > self._most_running
        for request in list(islice(self._unanswered, self._most_running)):
            request.exchange.proceed()

    def _is_full(self) -> bool:
        window = _BUSY_WINDOW_REQUESTS if self.open_rpcs.streamed_count >= _BUSY_FROM_REQUESTS else _WINDOW_REQUESTS
        held_bytes = self.taken_bytes + self._shared_bytes + self.parked_bytes + self.stream.unsent_bytes
        has_many = len(self._unanswered) >= min(window, self._most_running) or len(self._streaming) >= _WINDOW_REQUESTS
        return has_many or held_bytes >= self._window_bytes

    def _send_response(self, request: _Request, reply: Reply, response: Partial | None) -> None:
        if response is None:
            self._streaming.remove(request)
            self._send(request)
        elif reply.error and self._errors_end_it:
            self.cancel(Cancelled("an earlier request ended the stream"))
            self.finish(reply.error)
        else:
            self.parked_bytes -= reply.size_bytes()
            self.stream.send(reply.chunks)

    def _send(self, request: _Request) -> None:
        reply = request.reply
        assert reply is not None
        self.parked_bytes -= request.parked_bytes
        if request.size_bytes > LARGE_BYTES:
            self.taken_bytes -= request.size_bytes
            self.hold(self.partial_bytes)
        self._forget(request, reply.error)
        if reply.error and (self._errors_end_it or reply.error is self._ending):
            self.cancel(Cancelled("an earlier request ended the stream"))
            self.finish(reply.error)
        elif reply.chunks:
            self.stream.send(reply.chunks)

    def _forget(self, request: _Request, error: EdgeError | None) -> None:
        self.log(request, error)
        self.open_rpcs.streamed_count -= 1
        self._shared_bytes -= request.shared_bytes
        # The two refer to each other, and tensors must not wait for the garbage collector.
        del request.exchange


class ControlRpc(Rpc):
    """Runs the method's action, an async generator from a message to its replies. The next message waits for that."""

    def __init__(self, open_rpcs: OpenRpcs, stream: Stream, method: Method, client: str) -> None:
        super().__init__(open_rpcs, stream, method, client)
        # A call that needs no key gets one small message, so that it takes nothing from the budget for bodies.
        is_open = method.key == "none"
        self.max_message_bytes = min(self.max_message_bytes, LARGE_BYTES if is_open else _MAX_CONTROL_BYTES)
        self._takes_many = method.is_streamed and not is_open
        self.awaits_message = not self._takes_many
        self._task: asyncio.Task[None] | None = None

    def take(self, message: bytes, encoding: bytes) -> None:
        if self._takes_many:
            if not _keeps_access(self):
                return
            self.stream.pause()
        else:
            self.stream.stop_reading()
        self._task = self.open_rpcs.start_task(self._answer(message, encoding))

    def refuse(self, error: EdgeError) -> None:
        if self._task is None or self._takes_many:
            self.finish(error)

    def cancel(self, error: EdgeError) -> None:
        task, self._task = self._task, None
        # A change to a model is finished even if nobody waits for the answer.
        if task and self.method.key != "change":
            task.cancel()

    def finish(self, error: EdgeError | None) -> None:
        if not self.stream.is_finished:
            self.log(self.call, error)
        super().finish(error)

    def abort(self, error: EdgeError) -> None:
        if not self.stream.is_finished:
            self.log(self.call, error)
        super().abort(error)

    def on_end(self, is_cut_off: bool) -> None:
        if self._takes_many and not is_cut_off:
            self.finish(None)
        else:
            super().on_end(is_cut_off)

    def on_sent(self) -> None:
        self.count_unsent()
        if self._task is None and not self.stream.unsent_bytes:
            self.stream.resume()

    async def _answer(self, message: bytes, encoding: bytes) -> None:
        try:
            message = inflate(message, encoding, self.max_message_bytes)
            is_counted = encoding and len(message) > LARGE_BYTES and not self.stream.is_finished
            if is_counted and (refusal := self.hold_taken(len(message))):
                raise refusal
            async for reply in self.method.action(message):
                self.stream.send([reply])
        except EdgeError as error:
            self.finish(error)
        except Exception:
            log.exception("a gRPC call failed")
            self.finish(InternalError())
        else:
            if not self._takes_many:
                self.finish(None)
        self._task, self.taken_bytes = None, 0
        if self.stream.is_paused:
            self.hold(self.partial_bytes)
        self.on_sent()


def _keeps_access(rpc: Rpc) -> bool:
    """Refuses a stream whose key has been removed since it began."""
    try:
        rpc.open_rpcs.context.access.check_use(rpc.call.headers)
    except EdgeError as error:
        rpc.refuse(error.with_traceback(None))
        return False
    return True
