"""The health routes."""

from litestar import HttpMethod, Response, route
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath
from msgspec import Struct

from edge.api.context import Context
from edge.api.oip.inference import MODEL_PATHS
from edge.api.responses import indented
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


def _readiness(reason: str, name: str = "") -> Response[Readiness]:
    if reason:
        return Response(Readiness(False, name, reason), status_code=503, headers={"retry-after": "1"})
    return Response(Readiness(True, name))


def routes(context: Context) -> list[HTTPRouteHandler]:
    engine = context.engine

    @route("/v2/health/live", http_method=_READ, tags=["Health"], summary="The front is running")
    async def live() -> Liveness:
        return Liveness(True)

    @route("/v2/health/ready", http_method=_READ, tags=["Health"], summary="The server can infer now")
    async def ready() -> Response[Readiness]:
        """200, or 503 with the reason. Route traffic by this."""
        return _readiness(why_not_ready(engine, context.settings.strict_readiness))

    @route(
        [f"{path}/ready" for path in MODEL_PATHS], http_method=_READ, tags=["Health"], summary="A model can infer now"
    )
    async def model_ready(model: FromPath[str], version: FromPath[str] = "") -> Response[Readiness]:
        """200, or 503 with the reason."""
        return _readiness(why_model_not_ready(engine, model, version), model)

    @route("/ping", http_method=_READ, tags=["Health"], summary="Every model has its workers, or is recovering")
    async def ping() -> Response[Ping]:
        """200, or 500 with the models that are short of workers. Replace a box by this."""
        reason = why_unhealthy(engine)
        body, status = (Ping("Unhealthy", f"unhealthy: {reason}"), 500) if reason else (Ping("Healthy", "healthy"), 200)
        return indented(body, status) if context.settings.torchserve else Response(body, status_code=status)

    return [live, ready, model_ready, ping]
