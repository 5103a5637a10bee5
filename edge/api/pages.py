"""The status route, the status page and the OpenAPI reference."""

from pathlib import Path
from time import monotonic

from litestar import HttpMethod, Response, get, route
from litestar.exceptions import NotFoundException
from litestar.handlers import HTTPRouteHandler
from litestar.openapi import OpenAPIConfig
from litestar.params import FromPath

from edge import __version__
from edge.api.context import Context
from edge.api.openapi import Document
from edge.telemetry.status import ServerStatus, read_status

_READ = [HttpMethod.GET, HttpMethod.HEAD]
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# With no Trusted Types policy allowed, the browser itself refuses to turn any string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def routes(context: Context) -> list[HTTPRouteHandler]:
    started = monotonic()
    # Read now, so that an upgrade on disk cannot give a running server a page that is newer than its routes.
    folder = Path(__file__).with_name("static")
    files = {path.name: path.read_bytes() for path in folder.glob("*") if path.suffix in _MEDIA_TYPES}

    def send(name: str) -> Response[bytes]:
        if name not in files:
            raise NotFoundException
        return Response(files[name], media_type=_MEDIA_TYPES[Path(name).suffix], headers=_HEADERS)

    @get("/status", tags=["Status"], summary="Models, workers and running totals")
    async def status() -> Response[ServerStatus]:
        """200 whether or not the server is ready. It loads no model. Later releases may add fields."""
        return Response(read_status(context.settings, context.engine, started), headers={"cache-control": "no-store"})

    @route("/", http_method=_READ, include_in_schema=False)
    async def status_page() -> Response[bytes]:
        return send("status.html")

    @route("/docs", http_method=_READ, include_in_schema=False)
    async def reference_page() -> Response[bytes]:
        return send("reference.html")

    @route("/static/{name:str}", http_method=_READ, include_in_schema=False)
    async def static_file(name: FromPath[str]) -> Response[bytes]:
        return send(name)

    return [status, status_page, reference_page, static_file]


def openapi_config() -> OpenAPIConfig:
    return OpenAPIConfig(
        title="Edge",
        version=__version__,
        description="An inference server for ONNX models: the Open Inference Protocol, and TorchServe's APIs.",
        use_handler_docstrings=True,
        path="/openapi.json",
        render_plugins=[Document()],
    )
