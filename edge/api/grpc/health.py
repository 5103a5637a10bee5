"""`grpc.health.v1`, which mirrors the server's readiness."""

import asyncio
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from edge.api.grpc.control import SERVICE
from edge.api.grpc.limits import Limits
from edge.api.grpc.rpc import Rpc, abort
from edge.api.grpc.unary import read_message, unary_handler
from edge.core.errors import EdgeError, NotFound, Unavailable, quoted
from edge.front.context import Context
from edge.serving.health import why_not_ready

HEALTH_SERVICE = "grpc.health.v1.Health"
_WATCH_EVERY_S = 0.2


class Health:
    def __init__(self, context: Context, limits: Limits) -> None:
        self._context = context
        self._limits = limits
        self.check = unary_handler(context, limits, f"{HEALTH_SERVICE}/Check", HealthCheckRequest, self._check, None)

    async def watch(self, _: object, rpc: Rpc) -> None:
        limits, told = self._limits, None
        limits.open_calls += 1
        try:
            limits.check_calls()
            request = await read_message(limits, rpc, HealthCheckRequest)
            while True:
                if (status := self._status(request.service)) != told:
                    told = status
                    await rpc.write(HealthCheckResponse(status=status).SerializeToString())
                if limits.closed:
                    raise Unavailable(limits.closed)
                await asyncio.sleep(_WATCH_EVERY_S)
        except EdgeError as error:
            await abort(rpc, error)
        finally:
            limits.open_calls -= 1

    async def _check(self, request: Any) -> Any:
        status = self._status(request.service)
        if status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise NotFound(f"unknown service {quoted(request.service)}; expected '' or '{SERVICE}'")
        return HealthCheckResponse(status=status)

    def _status(self, service: str) -> Any:
        if service not in ("", SERVICE):
            return HealthCheckResponse.SERVICE_UNKNOWN
        if why_not_ready(self._context.engine, self._context.settings.strict_readiness):
            return HealthCheckResponse.NOT_SERVING
        return HealthCheckResponse.SERVING
