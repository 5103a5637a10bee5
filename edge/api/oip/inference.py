"""The infer routes of the Litestar app."""

import asyncio

from litestar import Response, post
from litestar.handlers import HTTPRouteHandler
from litestar.openapi.datastructures import ResponseSpec
from litestar.params import FromPath

from edge.api.context import Context
from edge.api.oip.exchange import Exchange
from edge.api.replies import Reply
from edge.api.responses import HttpRequest, headers_of, response_from
from edge.wire.schemas import ErrorResponse, InferenceRequest, InferenceResponse

MODEL_PATHS = ("/v2/models/{model:str}", "/v2/models/{model:str}/versions/{version:str}")
_ERRORS = {
    400: "The request is malformed, does not match the model, or has values that the model rejects.",
    404: "No such model or version.",
    413: "The body is over `--http-max-input-size`.",
    500: "This request crashes the model.",
    503: "The queue is full, the wait was too long, or the model is down. Try again.",
    504: "This request outruns `responseTimeout`.",
}


def routes(context: Context) -> list[HTTPRouteHandler]:
    @post(
        [f"{path}/infer" for path in MODEL_PATHS],
        status_code=200,
        tags=["Inference"],
        summary="Infer",
        # The body may carry binary tensors and bare NaN, so the wire decoder applies this schema, not Litestar.
        opt={"body_schema": InferenceRequest},
        responses={
            status: ResponseSpec(ErrorResponse, description=text, generate_examples=False)
            for status, text in _ERRORS.items()
        },
    )
    async def infer(
        request: HttpRequest, model: FromPath[str], version: FromPath[str] = ""
    ) -> Response[InferenceResponse]:
        """With `Inference-Header-Content-Length`, that many bytes of JSON are followed by binary tensors."""
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        exchange = Exchange(
            context,
            model,
            version,
            headers_of(request),
            lambda *parts: None if reply.done() else reply.set_result(parts),
        )
        exchange.start(await request.body())
        try:
            return response_from(await reply)
        except asyncio.CancelledError:
            exchange.cancel()
            raise

    return [infer]
