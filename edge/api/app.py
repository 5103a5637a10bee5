"""The Litestar app, which serves every row of the route table."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any

from litestar import Litestar, Response, route
from litestar.exceptions import HTTPException

from edge.api.responses import HttpRequest, headers_of, response_from
from edge.core.call import Call, Endpoint, Reply
from edge.core.errors import BadRequest, EdgeError, InternalError, MethodNotAllowed, NotFound, quoted
from edge.front.context import Context
from edge.front.exchange import Exchange
from edge.front.routing import Route
from edge.host.logs import log
from edge.wire.predictions import check_get

_REFUSALS = {404: NotFound, 405: MethodNotAllowed}


class _App(Litestar):
    """Without the plug-ins for pydantic and attrs, which Litestar imports if they are installed. No route uses them."""

    @staticmethod
    def _get_default_plugins(plugins: list[Any]) -> list[Any]:
        return plugins


def create_app(context: Context, routes: Sequence[Route]) -> Litestar:
    """Its requests come from `run_app`, which has applied the limits and the API key, and gives it the call."""

    async def check_change(connection: Any, _: object) -> None:
        context.access.check_change(headers_of(connection))

    handlers = [
        route(
            [re.sub(r"{(\w+)}", r"{\1:str}", path) for path in row.paths],
            http_method=[method.decode() for method in row.methods],  # type: ignore[misc]
            status_code=200,
            guards=[check_change] if row.key == "change" else [],
        )(_exchange_handler(context, row.action) if isinstance(row.action, Endpoint) else row.action)
        for row in routes
        if row.action
    ]
    return _App(
        route_handlers=handlers,
        exception_handlers={Exception: _error_response},
        openapi_config=None,
        logging_config=None,
        request_max_body_size=None,
    )


def _exchange_handler(context: Context, endpoint: Endpoint) -> Any:
    async def handle(request: HttpRequest) -> Response[Any]:
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        call = request.scope["state"]["call"]
        if call.method == b"GET":
            # Before the exchange, so that a stray GET loads no model and counts as no model's failure.
            try:
                _check_get(context, call)
            except MethodNotAllowed as error:
                return response_from(endpoint.encode_error(call, error))
        exchange = Exchange(context, endpoint, call, lambda _, made: None if reply.done() else reply.set_result(made))
        exchange.start()
        try:
            made = await reply
        except asyncio.CancelledError:
            exchange.cancel()
            raise
        request.scope["state"]["made"].append(made)
        return response_from(made, has_body=False)

    return handle


def _check_get(context: Context, call: Call) -> None:
    try:
        servable = context.engine.find(call.model, call.version)
    except EdgeError:
        check_get(None, None)
    else:
        check_get(servable.spec, servable.facts)


def _error_response(request: HttpRequest, error: Exception) -> Response[Any]:
    path, headers = quoted(request.scope["path"]), None
    if isinstance(error, HTTPException) and error.status_code < 500:
        headers = error.headers
        error = _REFUSALS.get(error.status_code, BadRequest)(f"{error.detail}: {request.method} {path}")
    elif not isinstance(error, EdgeError):
        log.error("%s %s failed", request.method, path, exc_info=error)
        error = InternalError()
    response = response_from(request.scope["state"]["call"].target.route.encode_error(error))
    response.headers.update(headers or {})
    return response
