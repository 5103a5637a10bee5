"""Decodes a body that is large, compressed or slow, with each step charged to the account of memory."""

import asyncio
from functools import partial
from traceback import clear_frames

from edge._native.account import Charge
from edge.core.call import Call, Endpoint
from edge.core.errors import EdgeError
from edge.core.inference import InferRequest, ModelFacts
from edge.core.spec import ModelSpec
from edge.front.context import Context
from edge.front.costs import tensor_bytes
from edge.wire.compression import announced_size, inflate

# A body that is slow to decode, such as CSV, takes about a second for each megabyte. Its start shows that.
_LONG_BYTES, _START_BYTES = 1 << 17, 64
_REQUEST = "this request"
_Model = tuple[ModelSpec, ModelFacts] | None


class LargeBody:
    """One call's decoding, and the charges for its inflated body and its tensors.

    They count for as long as this lives. A thread keeps it too, because it can outlive the call that it works for.
    """

    def __init__(self, context: Context, endpoint: Endpoint, call: Call) -> None:
        self._context, self._endpoint, self._call = context, endpoint, call
        self._inflated, self._decoded = Charge(context.account, is_body=True), Charge(context.account)

    def is_quick(self, body: bytes) -> bool:
        return not self._call.content_encoding and self._endpoint.is_quick_to_decode(self._call, body)

    def decode_now(self, body: bytes, model: _Model) -> InferRequest:
        request = self._endpoint.decode(self._call, body, model)
        self._decoded.take(tensor_bytes(request), _REQUEST)
        return request

    def decode_on_thread(self, body: bytes, model: _Model) -> "asyncio.Future[InferRequest]":
        context = self._context
        # A compressed body that says how large it will be is refused before it waits for a thread.
        announced_bytes = announced_size(body, self._call.content_encoding, context.settings.http_max_input_size)
        context.bodies.charge(self._inflated, announced_bytes, len(body))
        is_long = (
            model is not None
            and max(len(body), announced_bytes) > _LONG_BYTES
            and self._endpoint.is_slow_to_decode(body[:_START_BYTES], model[0])
        )
        return context.codec_threads.run(partial(self._inflate_and_decode, body, model), is_long=is_long)

    def _inflate_and_decode(self, body: bytes, model: _Model) -> InferRequest:
        call, grow = self._call, partial(self._grow, len(body))
        try:
            body = inflate(body, call.content_encoding, self._context.settings.http_max_input_size, grow)
            self._decoded.take(self._endpoint.decoding_bytes(call, body), _REQUEST)
            return self.decode_now(body, model)
        except EdgeError as error:
            # The error may wait for the loop, and its frames hold what was inflated.
            clear_frames(error.__traceback__)
            raise

    def _grow(self, own_bytes: int, size_bytes: int) -> None:
        if size_bytes > self._inflated.size_bytes:
            self._context.bodies.charge(self._inflated, size_bytes, own_bytes)
