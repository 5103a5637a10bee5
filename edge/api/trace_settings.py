"""Triton's routes for trace settings. gRPC's `TraceSetting` uses them too."""

from collections.abc import Mapping, Sequence

from litestar.params import FromPath

from edge.api.oip import decode_body
from edge.api.responses import HttpRequest
from edge.core.errors import Forbidden
from edge.front.access import is_loopback
from edge.front.context import Context

#: As Triton has them: a list for `trace_level`, and strings for the rest.
TraceSettings = dict[str, str | list[str]]
TraceChanges = dict[str, str | int | list[str] | None]


class TraceRoutes:
    """With no model in the path, the settings are the server's."""

    def __init__(self, context: Context) -> None:
        self._context = context

    async def read(self, model: FromPath[str] = "") -> TraceSettings:
        return self.apply(model, {})

    async def change(self, request: HttpRequest, model: FromPath[str] = "") -> TraceSettings:
        """Takes `trace_level`, `trace_rate`, `trace_count` and `log_frequency`. Null clears a model's own setting."""
        given = await decode_body(request, TraceChanges, "trace setting")
        lists = {name: it if isinstance(it, list) else [] if it is None else [str(it)] for name, it in given.items()}
        return self.apply(model, lists)

    def apply(self, model: str, changes: Mapping[str, Sequence[str]]) -> TraceSettings:
        settings, tracer = self._context.settings, self._context.tracer
        if model:
            self._context.engine.find(model)
        if changes:
            addresses = [settings.http_address] + [settings.grpc_address] * settings.allow_grpc
            if not settings.admin_key and not all(map(is_loopback, addresses)):
                raise Forbidden("on a server that listens beyond loopback, changing trace settings needs --admin-key")
            tracer.change(model, changes)
        return tracer.rules.show(model)
