"""`ModelInfer` and `ModelStreamInfer`."""

import asyncio
from collections import deque
from typing import Any

from edge.api.context import Context
from edge.api.grpc.exchange import Exchange
from edge.api.grpc.limits import Limits
from edge.api.grpc.rpc import Rpc, abort, error_text, headers_of, log_access
from edge.errors import BadRequest, EdgeError
from edge.inference import GRPC_INFER, GRPC_STREAM_INFER
from edge.triton_messages import service_pb2

# A stream is read no further while this many of its requests, or this many bytes, are unanswered.
_WINDOW_REQUESTS = 256
_WINDOW_BYTES = 32 * 1024 * 1024

_serialise = service_pb2.ModelInferResponse.SerializeToString


class Inference:
    def __init__(self, context: Context, limits: Limits) -> None:
        self._context = context
        self._limits = limits

    async def infer(self, _: object, rpc: Rpc) -> bytes:
        """Reads its message itself, so that a caller with no key is refused before any of it is held."""
        context, limits, headers = self._context, self._limits, headers_of(rpc)
        exchange = Exchange(context, limits, GRPC_INFER, headers)
        limits.open_calls += 1
        try:
            try:
                context.access.check_use(headers)
                limits.check_calls()
                data = await limits.read(rpc)
                if data is None:
                    raise BadRequest(
                        "the call has no message, or one that was cut off or is over --http-max-input-size "
                        f"({context.settings.http_max_input_size} bytes)"
                    )
            except EdgeError as error:
                exchange.refuse(error)
            else:
                await exchange.start(data)
                del data
            reply = await exchange.reply(_serialise)
            if exchange.error:
                await abort(rpc, exchange.error)
            return reply
        finally:
            if exchange.held_bytes and not exchange.error:
                # A large reply is held until the caller has read it.
                task = asyncio.current_task()
                assert task is not None
                task.add_done_callback(lambda _: self._finish(rpc, exchange, headers))
            else:
                self._finish(rpc, exchange, headers)

    async def stream_infer(self, _: object, rpc: Rpc) -> None:
        self._limits.open_calls += 1
        try:
            await _Stream(self._context, self._limits, rpc).run()
        finally:
            self._limits.open_calls -= 1

    def _finish(self, rpc: Rpc, exchange: Exchange, headers: Any) -> None:
        self._limits.open_calls -= 1
        exchange.close()
        if self._context.settings.access_log:
            log_access(rpc, GRPC_INFER, headers, exchange.started, exchange.error, exchange.model)


class _Stream:
    """One task submits requests as they come, so that they can share batches; the other answers them in order."""

    def __init__(self, context: Context, limits: Limits, rpc: Rpc) -> None:
        self._context = context
        self._limits = limits
        self._rpc = rpc
        self._headers = headers_of(rpc)
        self._unanswered: deque[Exchange] = deque()
        self._arrived = asyncio.Event()
        self._answered = asyncio.Event()

    async def run(self) -> None:
        try:
            self._context.access.check_use(self._headers)
            self._limits.check_calls()
        except EdgeError as error:
            refused = self._exchange()
            refused.refuse(error)
            self._finish(refused)
            await abort(self._rpc, error)
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._arrived.set())
        try:
            failure = await self._write(reader) or reader.result()
        finally:
            reader.cancel()
            while self._unanswered:
                self._finish(self._unanswered.popleft())
        if failure:
            await abort(self._rpc, failure)

    async def _read(self) -> EdgeError | None:
        """Returns why the stream ends, unless it is because the caller has sent everything."""
        while True:
            while self._is_full():
                self._answered.clear()
                await self._answered.wait()
            try:
                data = await self._limits.read(self._rpc, is_stream=True)
            except EdgeError as error:
                return error
            if data is None:
                return None
            exchange = self._exchange()
            try:
                await exchange.start(data)
            except asyncio.CancelledError:
                self._finish(exchange)
                raise
            del data
            self._unanswered.append(exchange)
            self._arrived.set()
            del exchange

    async def _write(self, reader: "asyncio.Task[Any]") -> EdgeError | None:
        errors_end_it = self._headers.get(b"triton_grpc_error") == b"true"
        while self._unanswered or not reader.done():
            if not self._unanswered:
                self._arrived.clear()
                await self._arrived.wait()
            elif (error := await self._answer(self._unanswered[0], errors_end_it)) is not None:
                return error
        return None

    async def _answer(self, exchange: Exchange, errors_end_it: bool) -> EdgeError | None:
        reply = await exchange.reply(_stream_reply)
        if exchange.error:
            if errors_end_it:
                return exchange.error
            response = service_pb2.ModelInferResponse(id=exchange.id)
            reply = _stream_reply(response, error_text(exchange.error))
        await self._rpc.write(reply)
        self._finish(self._unanswered.popleft())
        self._answered.set()
        return None

    def _is_full(self) -> bool:
        if len(self._unanswered) >= _WINDOW_REQUESTS:
            return True
        limits = self._limits
        if not (limits.request_bytes or limits.reply_bytes):
            return False
        window_bytes = min(_WINDOW_BYTES, self._context.settings.max_body_bytes // 4 + 1)
        return sum(each.held_bytes for each in self._unanswered) >= window_bytes

    def _exchange(self) -> Exchange:
        return Exchange(self._context, self._limits, GRPC_STREAM_INFER, self._headers)

    def _finish(self, exchange: Exchange) -> None:
        exchange.close()
        if self._context.settings.access_log:
            log_access(self._rpc, GRPC_STREAM_INFER, self._headers, exchange.started, exchange.error, exchange.model)


def _stream_reply(response: Any, error_message: str = "") -> bytes:
    response.parameters["triton_final_response"].bool_param = True
    message = service_pb2.ModelStreamInferResponse(error_message=error_message, infer_response=response)
    return message.SerializeToString()  # type: ignore[no-any-return]
