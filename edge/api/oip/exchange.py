"""One infer call over HTTP, from its body to its reply. The express lane and the Litestar route both run this."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from edge._native.batcher import Job
from edge.api.context import Context
from edge.api.replies import JSON_TYPE, Reply, Respond, answer_reply, error_reply
from edge.core.errors import Cancelled, EdgeError, InternalError
from edge.core.inference import Headers, InferRequest
from edge.core.tensors import Signature
from edge.front.codec_threads import LARGE_BYTES, is_slow_to_encode
from edge.host.logs import log
from edge.wire.compression import inflate
from edge.wire.oip import decode_raw_request, decode_request, encode_response

_Result = TypeVar("_Result")
HEADER_LENGTH = b"inference-header-content-length"
_BINARY_TYPE = b"content-type: application/octet-stream\r\n" + HEADER_LENGTH + b": %d\r\n"
# Binary tensors are not copied, so up to this size only the JSON before them takes any time.
_QUICK_BINARY_BYTES = 4 << 20


def content_lines(json_bytes: int | None) -> bytes:
    return JSON_TYPE if json_bytes is None else _BINARY_TYPE % json_bytes


def _is_mostly_binary(body: bytes, header_length: bytes | None) -> bool:
    return header_length is not None and len(header_length) < 5 and len(body) <= _QUICK_BINARY_BYTES


class Exchange:
    """`respond` is called once, on the loop and perhaps before `start` returns, unless `cancel` comes first."""

    __slots__ = ("_context", "_headers", "_job", "_model", "_pending", "_respond", "_version")

    def __init__(self, context: Context, model: str, version: str, headers: Headers, respond: Respond) -> None:
        self._context = context
        self._model = model
        self._version = version
        self._headers = headers
        self._respond = respond
        self._job: Job | None = None
        self._pending: asyncio.Future[Any] | None = None

    def start(self, body: bytes) -> None:
        headers = self._headers
        header_length = headers.get(HEADER_LENGTH)
        if header_length == b"0":
            self._start_raw(body)
        elif b"content-encoding" in headers or (len(body) > LARGE_BYTES and not _is_mostly_binary(body, header_length)):
            self._decode_off_loop(body, None)
        else:
            try:
                request = decode_request(body, header_length, self._model, self._version)
            except EdgeError as error:
                self._fail(error)
            else:
                self._submit(request)

    def resume(self, job: Job) -> None:
        """In place of `start`, for a request that has been submitted already, and may have ended."""
        self._job = job
        if job.on_done is None:
            self._on_done(job)
        else:
            job.on_done = self._on_done

    def cancel(self) -> None:
        if pending := self._pending:
            self._pending = None
            pending.cancel()
            self._record(Cancelled("the caller left"))
        elif self._job is not None:
            self._context.engine.cancel(self._job)

    def _start_raw(self, body: bytes) -> None:
        # A body that is one bare tensor means nothing without the signature.
        describing = asyncio.ensure_future(self._context.engine.describe(self._model, self._version))
        self._after(describing, lambda found: self._decode_off_loop(body, found[1].signature))

    def _decode_off_loop(self, body: bytes, raw_signature: Signature | None) -> None:
        self._after(self._context.codec_threads.run(partial(self._decode, body, raw_signature)), self._submit)

    def _decode(self, body: bytes, raw_signature: Signature | None) -> InferRequest:
        if encoding := self._headers.get(b"content-encoding"):
            body = inflate(body, encoding, self._context.settings.http_max_input_size)
        if raw_signature:
            return decode_raw_request(body, raw_signature, self._model, self._version)
        return decode_request(body, self._headers.get(HEADER_LENGTH), self._model, self._version)

    def _submit(self, request: InferRequest) -> None:
        request.headers = self._headers
        self._job = self._context.engine.submit(request, self._on_done)

    def _on_done(self, job: Job) -> None:
        if job.error is not None:
            self._respond(*error_reply("", job.error))
            return
        try:
            if is_slow_to_encode(job):
                encoded = self._context.codec_threads.encode(job, partial(self._encode, job))
                self._context.engine.outcomes.hold(job)
                self._after(encoded, partial(self._send_held, job))
                return
            status, headers, chunks = self._encode(job)
        except Exception as error:
            self._context.engine.outcomes.hold(job)
            self._fail(error)
        else:
            self._respond(status, headers, chunks)

    def _send_held(self, job: Job, reply: Reply) -> None:
        try:
            self._respond(*reply)
        finally:
            self._context.engine.outcomes.release(job, None)

    def _encode(self, job: Job) -> Reply:
        assert job.facts is not None
        chunks, json_bytes = encode_response(job.request, job.version, job.outputs, job.facts.signature)
        return answer_reply(job, content_lines(json_bytes), chunks)

    def _after(self, pending: "asyncio.Future[_Result]", then: Callable[[_Result], None]) -> None:
        def resume(_: object) -> None:
            error = None if pending.cancelled() else pending.exception()
            if self._pending is pending:
                self._pending = None
                self._fail(error) if error else then(pending.result())

        self._pending = pending
        pending.add_done_callback(resume)

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, EdgeError):
            log.error("an infer call failed", exc_info=error)
            error = InternalError()
        self._record(error)
        self._respond(*error_reply("", error))

    def _record(self, error: EdgeError) -> None:
        if self._job is None:
            self._context.engine.refuse(InferRequest(self._model, self._version, [], headers=self._headers), error)
        else:
            self._context.engine.outcomes.release(self._job, error)
