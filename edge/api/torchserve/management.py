"""TorchServe's management API."""

from typing import Any

from litestar import Response, delete, get, post, put
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath, FromQuery

from edge.api.context import Context
from edge.api.responses import HttpRequest, headers_of, indented
from edge.api.torchserve.management_forms import (
    ListedModel,
    ModelDescription,
    ModelList,
    Registration,
    Scaling,
    StatusReply,
    describe,
    read_parameters,
)
from edge.catalog.catalog import ChangesOff
from edge.core.errors import BadRequest, EdgeError, LoadError, ModelNotFound, quoted

_MODEL_PATHS = ["/models/{model:str}", "/models/{model:str}/{version:str}"]
_PAGE_LIMIT = 100
_PROCESSING = "Processing worker updates..."


class MethodNotAllowed(EdgeError):
    status = 405
    torchserve_type = "MethodNotAllowedException"


def _parameters(schema: type) -> dict[str, Any]:
    return {"body_schema": schema, "body_optional": True}


def _count(name: str, text: str) -> int:
    try:
        return max(0, int(text or 0))
    except ValueError:
        raise BadRequest(f"{name}: expected a whole number, got {quoted(text)}") from None


def routes(context: Context) -> list[HTTPRouteHandler]:
    registry, tags = context.catalog.registry, ["Management"]

    def check_change(request: HttpRequest) -> None:
        context.access.check_change(headers_of(request))
        try:
            context.catalog.check_mode()
        except ChangesOff:
            raise MethodNotAllowed("Requested method is not allowed: start Edge with --enable-model-api") from None

    @get("/models", tags=tags, summary="List the models")
    async def list_models(limit: FromQuery[str] = "", next_page_token: FromQuery[str] = "") -> Response[ModelList]:
        """Up to `limit` models, or 100. The first page has an empty token, or none."""
        size, first = (
            min(_count("limit", limit) or _PAGE_LIMIT, _PAGE_LIMIT),
            _count("next_page_token", next_page_token),
        )
        models = [ListedModel(name, registry.entry(name).origin) for name in registry.names()[first : first + size]]
        return indented(ModelList(next_page_token=str(first + size) if len(models) == size else None, models=models))

    @get(_MODEL_PATHS, tags=tags, summary="Describe a model")
    async def describe_model(model: FromPath[str], version: FromPath[str] = "") -> Response[list[ModelDescription]]:
        """Its default version, the one named, or with `all` each one."""
        entries = registry.entries(model) if version == "all" else [registry.entry(model, version)]
        return indented([describe(entry) for entry in entries])

    @post("/models", status_code=200, tags=tags, summary="Register a model", opt=_parameters(Registration))
    async def register(request: HttpRequest) -> Response[StatusReply]:
        """The parameters may be in the query instead. `url` is a name in the model store, or an allowed URL."""
        check_change(request)
        asked = read_parameters(Registration, request.scope["query_string"], await request.body())
        changes = asked.changes()
        try:
            spec = await registry.register(asked.url or "", asked.model_name, changes, wait=asked.synchronous)
        except ModelNotFound as error:
            # TorchServe's scripts match on how this starts.
            url = quoted(asked.url).replace("'", "")
            raise ModelNotFound(f"Model not found at: {url}; {error}") from None
        workers = spec.settings.min_workers
        # TorchServe answers 202 only where workers were asked for, which the one that Edge starts by default was not.
        if not asked.synchronous and workers and (asked.initial_workers or workers > 1 or spec.settings.max_workers):
            return indented(StatusReply(_PROCESSING), 202)
        status = f'Model "{spec.name}" Version: {spec.version} registered with {workers} initial workers'
        return indented(StatusReply(status if workers else f"{status}. It loads on its first request."))

    @put(_MODEL_PATHS, status_code=202, tags=tags, summary="Scale or tune a model", opt=_parameters(Scaling))
    async def scale(request: HttpRequest, model: FromPath[str], version: FromPath[str] = "") -> Response[StatusReply]:
        """The parameters may be in the query instead. With `synchronous`, it answers 200 once the workers are up."""
        check_change(request)
        asked = read_parameters(Scaling, request.scope["query_string"], await request.body())
        deployment = await registry.adjust(model, version, asked.changes())
        if not asked.synchronous:
            return indented(StatusReply(_PROCESSING), 202)
        workers = deployment.spec.settings.min_workers if deployment else 0
        try:
            if deployment is None:
                raise LoadError("its default version cannot load")
            if workers:
                await deployment.loaded(workers)
        except LoadError as error:
            return indented(StatusReply(f"Workers scaling in progress... ({error})"), 206)
        status = f"Workers scaled to {workers} for model: {model}"
        return indented(StatusReply(f"{status}, version: {version}" if version else status))

    @put("/models/{model:str}/{version:str}/set-default", tags=tags, summary="Choose a model's default version")
    async def set_default(request: HttpRequest, model: FromPath[str], version: FromPath[str]) -> Response[StatusReply]:
        check_change(request)
        await registry.set_default(model, version)
        return indented(StatusReply(f'Default version successfully updated for model "{model}" to "{version}"'))

    @delete(_MODEL_PATHS, status_code=200, tags=tags, summary="Unregister a version")
    async def unregister(
        request: HttpRequest, model: FromPath[str], version: FromPath[str] = ""
    ) -> Response[StatusReply]:
        """The default version goes last. Requests that were accepted are answered first."""
        check_change(request)
        await registry.unregister(model, version)
        return indented(StatusReply(f'Model "{model}" unregistered'))

    return [list_models, describe_model, register, scale, set_default, unregister]
