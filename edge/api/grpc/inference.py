"""`ModelInfer` and `ModelStreamInfer`."""

import asyncio
import math
from collections import deque
from time import monotonic
from typing import Any

import grpc

from edge.api.grpc.exchange import AwaitedExchange as Exchange
from edge.api.grpc.exchange import GrpcEndpoint
from edge.api.grpc.gathering import Gathering
from edge.api.grpc.limits import Limits
from edge.api.grpc.rpc import Rpc, abort, headers_of, log_access
from edge.core.errors import BadRequest, Cancelled, EdgeError, RequestTimeout
from edge.core.inference import GRPC_INFER, GRPC_STREAM_INFER, Headers
from edge.front.context import Context

# A stream is read no further while this many of its requests, or this many bytes, are unanswered.
_WINDOW_REQUESTS = 256
_WINDOW_BYTES = 32 * 1024 * 1024

# A run this short costs less than the trip to the worker and back.
_QUICK_RUN_S = 0.00025


class Inference:
    def __init__(self, context: Context, limits: Limits) -> None:
        self._context = context
        self._limits = limits
        self._gathering = Gathering()
        self._unary_calls = 0
        self._was_quick = False
        self._endpoint = GrpcEndpoint(context.engine, is_stream=False)

    async def infer(self, _: object, rpc: Rpc) -> bytes:
        """Reads its message itself, so that a caller with no key is refused before any of it is held."""
        context, limits, headers = self._context, self._limits, headers_of(rpc)
        exchange = Exchange(context, limits, self._endpoint, headers)
        limits.open_calls += 1
        self._unary_calls += 1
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
                # A lone caller has nobody to wait for.
                if self._unary_calls > 1 and self._was_quick:
                    await self._gathering.hold()
                exchange.start(data)
                del data
            reply = await exchange.reply()
            self._was_quick = 0 <= exchange.run_s < _QUICK_RUN_S
            if exchange.error:
                await abort(rpc, exchange.error)
            return reply
        finally:
            self._unary_calls -= 1
            if exchange.held_bytes and not exchange.error:
                # grpc.aio sends the reply in this same task, and holds it until the caller has read it.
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

    def _finish(self, rpc: Rpc, exchange: Exchange, headers: Headers) -> None:
        self._limits.open_calls -= 1
        exchange.close()
        if self._context.settings.access_log:
            log_access(rpc, GRPC_INFER, headers, exchange.started, exchange.error, exchange.call.model)


class _Stream:
    """One task submits requests as they come, so that they can share batches; another answers them in order."""

    def __init__(self, context: Context, limits: Limits, rpc: Rpc) -> None:
        self._context = context
        self._limits = limits
        self._rpc = rpc
        self._headers = headers_of(rpc)
        self._unanswered: deque[Exchange] = deque()
        self._arrived = asyncio.Event()
        self._answered = asyncio.Event()
        self._writing_since = math.inf

    async def run(self) -> None:
        try:
            self._context.access.check_use(self._headers)
            self._limits.check_calls()
        except EdgeError as error:
            refused = self._exchange()
            refused.refuse(error)
            self._finish(refused)
            await abort(self._rpc, error)
        # By themselves, because a status cannot follow a write that carried them and was given up.
        await self._rpc.send_initial_metadata(())
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._arrived.set())
        writer = asyncio.create_task(self._write(reader))
        try:
            failure = await self._outcome_of(writer) or reader.result()
        finally:
            reader.cancel()
            writer.cancel()
            while self._unanswered:
                self._finish(self._unanswered.popleft())
        if failure:
            await abort(self._rpc, failure)

    async def _outcome_of(self, writer: "asyncio.Task[EdgeError | None]") -> EdgeError | None:
        """Gives up on a caller that reads no replies while it holds a share of the budget."""
        timeout_s = self._context.settings.http_idle_timeout_secs
        while not writer.done():
            if monotonic() - self._writing_since >= timeout_s and self._held_bytes():
                error = self._unanswered[0].error = RequestTimeout(f"the replies were not read for {timeout_s:g} s")
                return error
            await asyncio.wait([writer], timeout=timeout_s / 4)
        return writer.result()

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
            exchange.start(data)
            del data
            self._unanswered.append(exchange)
            self._arrived.set()
            # An idle stream must not keep its last request's tensors.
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
        reply = await exchange.reply()
        if exchange.error and errors_end_it:
            return exchange.error
        self._writing_since = monotonic()
        try:
            await self._rpc.write(reply)
        except grpc.aio.InternalError:
            return Cancelled("the caller left")
        self._writing_since = math.inf
        self._finish(self._unanswered.popleft())
        self._answered.set()
        return None

    def _is_full(self) -> bool:
        window_bytes = min(_WINDOW_BYTES, self._context.settings.max_body_bytes // 4 + 1)
        return len(self._unanswered) >= _WINDOW_REQUESTS or self._held_bytes() >= window_bytes

    def _held_bytes(self) -> int:
        if not (self._limits.request_bytes or self._limits.reply_bytes):
            return 0
        return sum(each.held_bytes for each in self._unanswered)

    def _exchange(self) -> Exchange:
        return Exchange(self._context, self._limits, GrpcEndpoint(self._context.engine, True), self._headers)

    def _finish(self, exchange: Exchange) -> None:
        exchange.close()
        if self._context.settings.access_log:
            log_access(
                self._rpc, GRPC_STREAM_INFER, self._headers, exchange.started, exchange.error, exchange.call.model
            )
