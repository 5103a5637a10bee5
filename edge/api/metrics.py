"""The Prometheus route."""

from litestar import Response, get
from litestar.handlers import HTTPRouteHandler

from edge.api.context import Context
from edge.api.responses import HttpRequest
from edge.telemetry.exposition import CONTENT_TYPE


def routes(context: Context) -> list[HTTPRouteHandler]:
    @get("/metrics", media_type="text/plain", tags=["Health"], summary="Prometheus metrics")
    async def metrics(request: HttpRequest) -> Response[bytes]:
        """`?name[]=NAME`, which may be repeated, gives only those metrics."""
        return Response(
            await context.metrics.scrape(request.query_params.getall("name[]", [])), media_type=CONTENT_TYPE
        )

    return [metrics]
