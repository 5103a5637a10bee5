"""The Litestar app: every HTTP route, and the shape of their errors."""

from typing import Any

from litestar import Litestar, Response
from litestar.exceptions import HTTPException

from edge.api import health, metrics, pages
from edge.api.context import Context
from edge.api.oip import extensions, inference, metadata, repository
from edge.api.replies import error_reply, status_reply
from edge.api.responses import HttpRequest, response_from
from edge.api.torchserve import management, predictions
from edge.core.errors import EdgeError, InternalError, quoted
from edge.host.logs import log

_TORCHSERVE_TYPES = {400: "BadRequestException", 404: "ResourceNotFoundException", 405: "MethodNotAllowedException"}


def create_app(context: Context) -> Litestar:
    modules = (health, metadata, inference, extensions, repository, predictions, management, metrics, pages)
    return Litestar(
        route_handlers=[handler for module in modules for handler in module.routes(context)],
        exception_handlers={Exception: _error_response},
        openapi_config=pages.openapi_config(),
        logging_config=None,
        # Connections have applied the limit already.
        request_max_body_size=None,
    )


def _error_response(request: HttpRequest, error: Exception) -> Response[Any]:
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code < 500:
        kind = _TORCHSERVE_TYPES.get(error.status_code, "BadRequestException")
        message = f"{error.detail}: {request.method} {quoted(path)}"
        response = response_from(status_reply(path, error.status_code, kind, message))
        response.headers.update(error.headers or {})
        return response
    if not isinstance(error, EdgeError):
        log.error("%s %s failed", request.method, quoted(path), exc_info=error)
        error = InternalError()
    return response_from(error_reply(path, error))
