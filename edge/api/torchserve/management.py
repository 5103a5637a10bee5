"""TorchServe's management API."""

from litestar.handlers import HTTPRouteHandler

from edge.api.context import Context


def routes(context: Context) -> list[HTTPRouteHandler]:
    return []
