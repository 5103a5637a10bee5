"""TorchServe's management API."""

from litestar import Response
from litestar.params import FromPath, FromQuery

from edge.api.responses import HttpRequest, indented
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
from edge.core.errors import BadRequest, LoadError, MethodNotAllowed, ModelNotFound, quoted
from edge.front.context import Context

_PAGE_LIMIT = 100
_PROCESSING = "Processing worker updates..."


def _count(name: str, text: str) -> int:
    try:
        return max(0, int(text or 0))
    except ValueError:
        raise BadRequest(f"{name}: expected a whole number, got {quoted(text)}") from None


class ManagementRoutes:
    """Lists, describes, registers, scales and unregisters models."""

    def __init__(self, context: Context) -> None:
        self._settings = context.settings
        self._registry = context.catalog.management

    async def list_models(
        self, limit: FromQuery[str] = "", next_page_token: FromQuery[str] = ""
    ) -> Response[ModelList]:
        """Up to `limit` models, or 100. The first page has an empty token, or none."""
        size = min(_count("limit", limit) or _PAGE_LIMIT, _PAGE_LIMIT)
        first = _count("next_page_token", next_page_token)
        names = self._registry.names()[first : first + size]
        models = [ListedModel(name, self._registry.entry(name).origin) for name in names]
        return indented(ModelList(next_page_token=str(first + size) if len(models) == size else None, models=models))

    async def describe(self, model: FromPath[str], version: FromPath[str] = "") -> Response[list[ModelDescription]]:
        """Its default version, the one named, or with `all` each one."""
        entries = self._registry.entries(model) if version == "all" else [self._registry.entry(model, version)]
        return indented([describe(entry) for entry in entries])

    async def register(self, request: HttpRequest) -> Response[StatusReply]:
        """The parameters may be in the query instead. `url` is a name in the model store, or an allowed URL."""
        self._check_mode()
        asked = read_parameters(Registration, request.scope["query_string"], await request.body())
        changes = asked.changes()
        try:
            spec = await self._registry.register(asked.url or "", asked.model_name, changes, wait=asked.synchronous)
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

    async def scale(
        self, request: HttpRequest, model: FromPath[str], version: FromPath[str] = ""
    ) -> Response[StatusReply]:
        """The parameters may be in the query instead. With `synchronous`, it answers 200 once the workers are up."""
        self._check_mode()
        asked = read_parameters(Scaling, request.scope["query_string"], await request.body())
        deployment = await self._registry.adjust(model, version, asked.changes())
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

    async def set_default(self, model: FromPath[str], version: FromPath[str]) -> Response[StatusReply]:
        self._check_mode()
        await self._registry.set_default(model, version)
        return indented(StatusReply(f'Default version successfully updated for model "{model}" to "{version}"'))

    async def unregister(self, model: FromPath[str], version: FromPath[str] = "") -> Response[StatusReply]:
        """The default version goes last. Requests that were accepted are answered first."""
        self._check_mode()
        await self._registry.unregister(model, version)
        return indented(StatusReply(f'Model "{model}" unregistered'))

    def _check_mode(self) -> None:
        if self._settings.model_control_mode != "explicit":
            raise MethodNotAllowed("Requested method is not allowed: start Edge with --enable-model-api")
