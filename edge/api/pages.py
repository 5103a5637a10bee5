"""The status route, the status page and the OpenAPI reference."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from time import monotonic

from litestar import Response
from litestar.exceptions import NotFoundException
from litestar.params import FromPath

from edge.api.openapi import write_document
from edge.api.responses import HttpRequest
from edge.front.context import Context
from edge.front.routing import Route
from edge.telemetry.status import ServerStatus, read_status

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# With no Trusted Types policy allowed, the browser itself refuses to turn any string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; media-src blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


class Pages:
    """`routes` is the route table, which need not be complete until the first request."""

    def __init__(self, context: Context, routes: Sequence[Route]) -> None:
        self._context = context
        self._started = monotonic()
        self._document = cache(lambda: write_document(routes))
        # Read now, so that an upgrade on disk cannot give a running server a page that is newer than its routes.
        folder = Path(__file__).with_name("static")
        self._files = {path.name: path.read_bytes() for path in folder.glob("*") if path.suffix in _MEDIA_TYPES}

    async def status(self) -> Response[ServerStatus]:
        """200 whether or not the server is ready. It loads no model. Later releases may add fields."""
        context = self._context
        status = read_status(
            context.settings, context.engine, context.catalog, context.credentials, context.tracer.slow, self._started
        )
        return Response(status, headers={"cache-control": "no-store"})

    async def openapi(self) -> Response[bytes]:
        return Response(self._document(), media_type="application/json")

    async def status_page(self) -> Response[bytes]:
        return await self.static_file("status.html")

    async def reference_page(self, request: HttpRequest) -> Response[bytes]:
        # The page's links are relative, so that it works under a proxy's prefix.
        if depth := request.scope["state"]["call"].target.trailing_slashes:
            return Response(b"", status_code=308, headers={"location": "../" * depth + "docs"})
        return await self.static_file("reference.html")

    async def static_file(self, name: FromPath[str]) -> Response[bytes]:
        if name not in self._files:
            raise NotFoundException
        return Response(self._files[name], media_type=_MEDIA_TYPES[Path(name).suffix], headers=_HEADERS)
