"""Triton's extensions that only read: model configuration and statistics."""

from litestar.handlers import HTTPRouteHandler

from edge.api.context import Context


def routes(context: Context) -> list[HTTPRouteHandler]:
    return []
