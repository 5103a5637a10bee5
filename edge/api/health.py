"""The health routes. On a server with an API key, a caller without it gets the state and no reason."""

from litestar import HttpMethod, Response, route
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath
from msgspec import Struct

from edge.api.context import Context
from edge.api.oip.inference import MODEL_PATHS
from edge.api.responses import HttpRequest, headers_of, indented
from edge.serving.health import why_model_not_ready, why_not_ready, why_unhealthy

_READ = [HttpMethod.GET, HttpMethod.HEAD]


class Liveness(Struct):
    live: bool


class Readiness(Struct, omit_defaults=True):
    ready: bool
    name: str = ""
    error: str = ""


class Ping(Struct):
    status: str
    message: str


def routes(context: Context) -> list[HTTPRouteHandler]:
    engine = context.engine

    def may_see_why(request: HttpRequest) -> bool:
        """These routes are open, and a reason can quote a model's files or its handler's error."""
        return context.access.may_use(headers_of(request))

    def readiness(request: HttpRequest, reason: str, name: str = "") -> Response[Readiness]:
        if reason:
            body = Readiness(False, name, reason if may_see_why(request) else "")
            return Response(body, status_code=503, headers={"retry-after": "1"})
        return Response(Readiness(True, name))

    @route("/v2/health/live", http_method=_READ, tags=["Health"], summary="The front is running")
    async def live() -> Liveness:
        return Liveness(True)

    @route("/v2/health/ready", http_method=_READ, tags=["Health"], summary="The server can infer now")
    async def ready(request: HttpRequest) -> Response[Readiness]:
        """200, or 503 with the reason. Route traffic by this."""
        return readiness(request, why_not_ready(engine, context.settings.strict_readiness))

    @route(
        [f"{path}/ready" for path in MODEL_PATHS], http_method=_READ, tags=["Health"], summary="A model can infer now"
    )
    async def model_ready(
        request: HttpRequest, model: FromPath[str], version: FromPath[str] = ""
    ) -> Response[Readiness]:
        """200, or 503 with the reason."""
        return readiness(request, why_model_not_ready(engine, model, version), model)

    @route("/ping", http_method=_READ, tags=["Health"], summary="Every model has its workers, or is recovering")
    async def ping(request: HttpRequest) -> Response[Ping]:
        """200, or 500 with the models that are short of workers. Replace a box by this."""
        body, status = Ping("Healthy", "healthy"), 200
        if reason := why_unhealthy(engine):
            body, status = Ping("Unhealthy", f"unhealthy: {reason}" if may_see_why(request) else "unhealthy"), 500
        return indented(body, status) if context.settings.torchserve else Response(body, status_code=status)

    return [live, ready, model_ready, ping]
