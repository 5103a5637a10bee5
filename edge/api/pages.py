"""The status page and the OpenAPI reference."""

from litestar.handlers import HTTPRouteHandler
from litestar.openapi import OpenAPIConfig

from edge import __version__
from edge.api.context import Context


def routes(context: Context) -> list[HTTPRouteHandler]:
    return []


def openapi_config() -> OpenAPIConfig:
    return OpenAPIConfig(title="Edge", version=__version__, use_handler_docstrings=True)
