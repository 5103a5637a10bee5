"""`grpc.health.v1`, which mirrors the server's readiness."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from edge.api.grpc.control import SERVICE
from edge.core.errors import NotFound, Unavailable, quoted
from edge.front.http2.rpc import SHUTTING_DOWN, OpenRpcs
from edge.serving.health import why_not_ready
from edge.wire.protobuf import parse_message

HEALTH_SERVICE = "grpc.health.v1.Health"
_WATCH_EVERY_S = 0.2


class Health:
    """The service's two methods."""

    def __init__(self, rpcs: OpenRpcs) -> None:
        self._rpcs = rpcs

    async def check(self, request: Any) -> Any:
        status = self._status(request.service)
        if status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise NotFound(f"unknown service {quoted(request.service)}; expected '' or '{SERVICE}'")
        return HealthCheckResponse(status=status)

    async def watch(self, message: bytes) -> AsyncIterator[bytes]:
        service, told = parse_message(HealthCheckRequest, message).service, None
        while True:
            if (status := self._status(service)) != told:
                told = status
                yield HealthCheckResponse(status=status).SerializeToString()
            if self._rpcs.is_closing:
                raise Unavailable(SHUTTING_DOWN)
            await asyncio.sleep(_WATCH_EVERY_S)

    def _status(self, service: str) -> Any:
        context = self._rpcs.context
        if service not in ("", SERVICE):
            return HealthCheckResponse.SERVICE_UNKNOWN
        if why_not_ready(context.engine, context.settings.strict_readiness):
            return HealthCheckResponse.NOT_SERVING
        return HealthCheckResponse.SERVING
