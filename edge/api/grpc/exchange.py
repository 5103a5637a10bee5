"""One inference request over gRPC, from its bytes to those of its reply. Unary calls and streams both run this."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any

from google.protobuf.message import DecodeError

from edge._native.batcher import Job
from edge.api.context import Context
from edge.api.grpc.gathering import Gathering
from edge.api.grpc.limits import Limits
from edge.api.grpc.rpc import check_version, presentable
from edge.core.errors import BadRequest, Cancelled, EdgeError
from edge.core.inference import Headers, InferRequest
from edge.front.codec_threads import LARGE_BYTES, is_slow_to_encode, output_bytes
from edge.wire.protobuf import decode_message, encode_response
from edge.wire.triton_messages import service_pb2


class Exchange:
    """Call `start` or `refuse`, then `reply`, and always `close`. The engine sees each exchange exactly once."""

    __slots__ = (
        "_context", "_ended", "_headers", "_held", "_job", "_limits", "_method", "_reply_bytes", "_request_bytes",
        "error", "id", "model", "started", "version",
    )  # fmt: skip

    def __init__(self, context: Context, limits: Limits, method: str, headers: Headers) -> None:
        self.started = monotonic()
        #: As far as the message could be read.
        self.model = self.version = self.id = ""
        self.error: EdgeError | None = None
        self._context = context
        self._limits = limits
        self._method = method
        self._headers = headers
        self._job: Job | None = None
        #: The job again, from the model's answer until the reply has been made or given up.
        self._held: Job | None = None
        self._ended: asyncio.Future[None] | None = None
        self._request_bytes = self._reply_bytes = 0

    @property
    def held_bytes(self) -> int:
        return self._request_bytes + self._reply_bytes

    async def start(self, data: bytes, gathering: Gathering | None = None) -> None:
        try:
            if len(data) > LARGE_BYTES:
                request = await self._decode_large(data)
            else:
                request = decode_message(self._parse(data), [])
            if request.version:
                check_version(self._context.engine, request.model, request.version)
        except Exception as error:
            self.refuse(presentable(error))
            return
        request.method, request.headers = self._method, self._headers
        if gathering and len(data) <= LARGE_BYTES and self._context.engine.gains_from_company(request):
            await gathering.hold()
        self._job = self._context.engine.submit(request, self._on_done)

    def refuse(self, error: EdgeError) -> None:
        self.error = error
        request = InferRequest(self.model, self.version, [], self.id, method=self._method, headers=self._headers)
        self._context.engine.refuse(request, error)

    async def reply(self, serialise: Callable[[Any], bytes]) -> bytes:
        """Passes the ModelInferResponse through `serialise`. After a failure it is empty, and `error` is set."""
        job = self._job
        if job is not None and job.on_done is not None:
            self._ended = asyncio.get_running_loop().create_future()
            await self._ended
        if job is None or self.error:
            return b""
        try:
            if is_slow_to_encode(job):
                reply = await self._context.codec_threads.encode(job, lambda: _encode(job, serialise))
            else:
                reply = _encode(job, serialise)
        except Exception as error:
            reply, self.error = b"", presentable(error)
        self._release()
        return reply

    def close(self) -> None:
        job = self._job
        if job is None:
            if self.error is None:
                self.refuse(Cancelled("the caller left"))
        elif job.on_done is not None:
            self.error = Cancelled("the caller left")
            self._context.engine.cancel(job)
        elif self._held is not None:
            self.error = self.error or Cancelled("the caller left")
            self._release()
        self._limits.request_bytes -= self._request_bytes
        self._limits.reply_bytes -= self._reply_bytes
        self._request_bytes = self._reply_bytes = 0

    def _release(self) -> None:
        job, self._held = self._held, None
        if job is not None:
            self._context.engine.outcomes.release(job, self.error)

    def _parse(self, data: bytes) -> Any:
        try:
            message = service_pb2.ModelInferRequest.FromString(data)
        except DecodeError:
            raise BadRequest("the message is not a valid ModelInferRequest") from None
        self.model, self.version, self.id = message.model_name, message.model_version, message.id
        return message

    async def _decode_large(self, data: bytes) -> InferRequest:
        try:
            self._limits.check_room()
        except EdgeError:
            # On a stream, the refusal needs the request's id.
            self._parse(data)
            raise
        self._request_bytes = len(data)
        self._limits.request_bytes += len(data)
        return await self._context.codec_threads.run(lambda: decode_message(self._parse(data), []))

    def _on_done(self, job: Job) -> None:
        self.error = job.error
        if job.error is None:
            self._held = job
            self._context.engine.outcomes.hold(job)
        if (size_bytes := output_bytes(job)) > LARGE_BYTES:
            self._reply_bytes = size_bytes
            self._limits.reply_bytes += size_bytes
        if self._ended is not None and not self._ended.done():
            self._ended.set_result(None)


def _encode(job: Job, serialise: Callable[[Any], bytes]) -> bytes:
    assert job.facts is not None
    return serialise(
        service_pb2.ModelInferResponse.FromString(
            b"".join(encode_response(job.request, job.version, job.outputs, job.facts.signature))
        )
    )
