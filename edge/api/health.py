"""The routes that a balancer and a monitor call: health and metrics."""

from litestar import Response
from litestar.params import FromPath
from msgspec import Struct

from edge.api.responses import HttpRequest, headers_of, indented
from edge.front.context import Context
from edge.serving.health import why_model_not_ready, why_not_ready, why_unhealthy
from edge.telemetry.exposition import CONTENT_TYPE


class Liveness(Struct):
    live: bool


class Readiness(Struct, omit_defaults=True):
    ready: bool
    name: str = ""
    error: str = ""


class Ping(Struct):
    status: str
    message: str


class Health:
    """On a server with an API key, a caller without it gets the state and no reason."""

    def __init__(self, context: Context) -> None:
        self._context = context

    async def live(self) -> Liveness:
        return Liveness(True)

    async def ready(self, request: HttpRequest) -> Response[Readiness]:
        """200, or 503 with the reason. Route traffic by this."""
        return self._readiness(request, why_not_ready(self._context.engine, self._context.settings.strict_readiness))

    async def model_ready(
        self, request: HttpRequest, model: FromPath[str], version: FromPath[str] = ""
    ) -> Response[Readiness]:
        """200, or 503 with the reason."""
        return self._readiness(request, why_model_not_ready(self._context.engine, model, version), model)

    async def ping(self, request: HttpRequest) -> Response[Ping]:
        """200, or 500 with the models that are short of workers. Replace a box by this."""
        body, status = Ping("Healthy", "healthy"), 200
        if reason := why_unhealthy(self._context.engine):
            body, status = Ping("Unhealthy", f"unhealthy: {reason}" if self._may_see_why(request) else "unhealthy"), 500
        return indented(body, status) if self._context.settings.torchserve else Response(body, status_code=status)

    async def metrics(self, request: HttpRequest) -> Response[bytes]:
        """`?name[]=NAME`, which may be repeated, gives only those metrics."""
        page = await self._context.metrics.scrape(request.query_params.getall("name[]", []))
        return Response(page, media_type=CONTENT_TYPE)

    def _may_see_why(self, request: HttpRequest) -> bool:
        """These routes are open, and a reason can quote a model's files or its handler's error."""
        return self._context.access.may_use(headers_of(request))

    def _readiness(self, request: HttpRequest, reason: str, name: str = "") -> Response[Readiness]:
        if reason:
            body = Readiness(False, name, reason if self._may_see_why(request) else "")
            return Response(body, status_code=503, headers={"retry-after": "1"})
        return Response(Readiness(True, name))
