"""TorchServe's inference API: a file or plain JSON in, the model's answer out."""

import asyncio
from functools import partial
from typing import Any

from litestar import Response, route
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath

from edge._native.batcher import Job
from edge.api.context import Context
from edge.api.replies import Reply, answer_reply
from edge.api.responses import HttpRequest, headers_of, response_from
from edge.core.errors import Cancelled, EdgeError, InternalError, ModelNotFound, VersionNotFound, quoted
from edge.core.inference import HTTP_PREDICTIONS, Headers, InferRequest
from edge.core.tensors import Signature, Tensor
from edge.front.codec_threads import LARGE_BYTES, is_slow_to_encode
from edge.wire.compression import inflate
from edge.wire.torchserve import JSON, Form, encode_json, encode_results
from edge.wire.torchserve_body import decode_body


def routes(context: Context) -> list[HTTPRouteHandler]:
    @route(
        ["/predictions/{model:str}", "/predictions/{model:str}/{version:str}"],
        http_method=["POST", "PUT"],
        status_code=200,
        tags=["Inference"],
        summary="Predict",
    )
    async def predict(request: HttpRequest, model: FromPath[str], version: FromPath[str] = "") -> Response[Any]:
        """Takes a file for a model with a handler, and plain JSON for any other: raw, or in the form field `data`."""
        call = InferRequest(model, version, [], method=HTTP_PREDICTIONS, headers=headers_of(request))
        try:
            call.inputs, form = await _read(context, call, request)
        except asyncio.CancelledError:
            context.engine.refuse(call, Cancelled("the caller left"))
            raise
        except Exception as error:
            context.engine.refuse(call, error if isinstance(error, EdgeError) else InternalError())
            raise
        return await context.engine.infer(call, partial(_respond, context, form))

    return [predict]


async def _respond(context: Context, form: Form, job: Job) -> Response[Any]:
    encode = partial(_encode, job, form)
    return response_from(await context.codec_threads.encode(job, encode) if is_slow_to_encode(job) else encode())


async def _read(context: Context, call: InferRequest, request: HttpRequest) -> tuple[list[Tensor], Form]:
    # TorchServe's scripts match on these two texts.
    try:
        deployment, facts = await context.engine.describe(call.model, call.version)
    except ModelNotFound:
        raise ModelNotFound(f"Model not found: {_shown(call.model)}") from None
    except VersionNotFound:
        raise VersionNotFound(f"Model version: {_shown(call.version)} does not exist for model: {call.model}") from None
    body = await request.body()
    limit_bytes = context.settings.http_max_input_size
    decode = partial(_decode, body, call.headers, limit_bytes, facts.signature, deployment.spec.settings.handler)
    is_slow = len(body) > LARGE_BYTES or b"content-encoding" in call.headers
    return await context.codec_threads.run(decode) if is_slow else decode()


def _shown(name: str) -> str:
    return quoted(name).replace("'", "")


def _decode(
    body: bytes, headers: Headers, limit_bytes: int, signature: Signature, handler: str | None
) -> tuple[list[Tensor], Form]:
    body = inflate(body, headers.get(b"content-encoding", b""), limit_bytes)
    return decode_body(body, headers.get(b"content-type", b"").decode("latin-1"), signature, handler)


def _encode(job: Job, form: Form) -> Reply:
    assert job.facts is not None
    signature = job.facts.signature
    if signature.text_only:
        body, content_type = encode_json(job.outputs, signature, form, is_batched=job.facts.batching.size > 0), JSON
    else:
        body, content_type = encode_results(job.outputs, form)
        # Litestar adds this to every text type.
        content_type = content_type.removesuffix(b"; charset=utf-8")
    return answer_reply(job, b"content-type: %b\r\n" % content_type, [body])
