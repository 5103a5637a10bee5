"""Triton's model repository routes."""

from typing import Any, TypeVar

import msgspec
from litestar import Response, post
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath
from msgspec import Struct

from edge.api.context import Context
from edge.api.responses import HttpRequest, headers_of
from edge.catalog.index import IndexEntry
from edge.core.errors import BadRequest, TooLarge, Unsupported, quoted
from edge.wire.compression import inflate
from edge.wire.framing import read_envelope

_T = TypeVar("_T")
#: These bodies are decoded on the event loop.
MAX_BODY_BYTES = 1 << 20


class IndexRequest(Struct, frozen=True):
    ready: bool = False


class ControlRequest(Struct, frozen=True):
    parameters: dict[str, Any] = {}


def _body(schema: type) -> dict[str, Any]:
    return {"body_schema": schema, "body_optional": True}


async def _decode(request: HttpRequest, kind: type[_T]) -> _T:
    try:
        body = inflate(await request.body(), headers_of(request).get(b"content-encoding", b""), MAX_BODY_BYTES)
        return read_envelope(body if body.strip() else b"{}", msgspec.json.Decoder(kind))
    except TooLarge:
        raise TooLarge(f"the body of a repository call is over {MAX_BODY_BYTES} bytes; files cannot be sent") from None
    except BadRequest as error:
        raise BadRequest(f"the body is not a valid repository request: {error}") from None


def _config_override(parameters: dict[str, Any]) -> str | None:
    for key in parameters:
        if key.startswith("file:"):
            raise Unsupported("sending model files with a load call is not supported; copy them to the repository")
        if key != "config":
            raise BadRequest(f"unknown load parameter {quoted(key)}; the only one is config")
    config = parameters.get("config")
    if config is not None and not isinstance(config, str):
        raise BadRequest("parameters.config: expected the model's config as a string of JSON")
    return config or None


def routes(context: Context) -> list[HTTPRouteHandler]:
    catalog, tags = context.catalog, ["Repository"]

    @post(
        "/v2/repository/index",
        status_code=200,
        tags=tags,
        summary="List the models and their states",
        opt=_body(IndexRequest),
    )
    async def index(request: HttpRequest) -> list[IndexEntry]:
        """The body is empty, or `{"ready": true}` for only those that can infer."""
        return await catalog.index((await _decode(request, IndexRequest)).ready)

    @post(
        "/v2/repository/models/{model:str}/load",
        status_code=200,
        tags=tags,
        summary="Load or reload a model",
        opt=_body(ControlRequest),
    )
    async def load(request: HttpRequest, model: FromPath[str]) -> Response[bytes]:
        """The body is empty, or `{"parameters": {"config": "<JSON>"}}`. If the load fails, nothing has changed."""
        context.access.check_change(headers_of(request))
        await catalog.load(model, _config_override((await _decode(request, ControlRequest)).parameters))
        return Response(b"")

    @post("/v2/repository/models/{model:str}/unload", status_code=200, tags=tags, summary="Unload a model")
    async def unload(request: HttpRequest, model: FromPath[str]) -> Response[bytes]:
        """Returns once its workers have answered what they hold and exited."""
        context.access.check_change(headers_of(request))
        await _decode(request, ControlRequest)
        await catalog.unload(model)
        return Response(b"")

    return [index, load, unload]
