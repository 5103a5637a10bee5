"""The routes that show and change how a model's requests are shared among its versions."""

from typing import Annotated

import msgspec
from litestar.params import FromPath
from msgspec import Meta, structs

from edge.api.responses import HttpRequest
from edge.core.errors import BadRequest, Conflict, MethodNotAllowed
from edge.core.traffic import Traffic
from edge.front.context import Context

_LONGEST_BODY_BYTES = 64 * 1024


class TrafficForm(Traffic, frozen=True, kw_only=True):
    """What is read can be sent back."""

    default_version: Annotated[
        str | None, Meta(description="Gets the requests while there are no weights. Null leaves it as it is.")
    ] = None
    lease_secs: Annotated[
        Annotated[float, Meta(ge=0, le=86400)] | None,
        Meta(description="The change is not saved, and is undone after this long unless it is sent again."),
    ] = None
    if_leased: Annotated[bool, Meta(description="The call gets 409 unless a lease is still in force.")] = False


class TrafficRoutes:
    def __init__(self, context: Context) -> None:
        self._settings, self._engine, self._changes = context.settings, context.engine, context.catalog.traffic

    async def show(self, model: FromPath[str]) -> TrafficForm:
        """`/status` has the shares as they stand, and how the shadow compares."""
        default, control = self._engine.find(model).spec.version, self._engine.traffic
        fields = structs.asdict(control.in_force(model))
        return TrafficForm(**fields, default_version=default, lease_secs=control.lease_s(model))

    async def change(self, request: HttpRequest, model: FromPath[str]) -> TrafficForm:
        """Replaces the weights and the shadow in one step, and fails no request."""
        self._check_mode()
        form = _read(await request.body())
        traffic = Traffic(**{name: getattr(form, name) for name in Traffic.__struct_fields__})
        if form.if_leased and self._engine.traffic.lease_s(model) is None:
            raise Conflict("the lease has ended: it ran out, the traffic was changed, or the server has restarted")
        if form.lease_secs is None:
            await self._changes.save(model, traffic, form.default_version or "")
        elif form.default_version not in (None, self._engine.find(model).spec.version):
            raise BadRequest("defaultVersion cannot be changed under a lease; leave out leaseSecs")
        else:
            self._changes.lease(model, traffic, form.lease_secs)
        return await self.show(model)

    async def forget(self, model: FromPath[str]) -> TrafficForm:
        """The model's files decide its weights and its shadow again."""
        self._check_mode()
        await self._changes.save(model, None)
        return await self.show(model)

    def _check_mode(self) -> None:
        if self._settings.model_control_mode != "explicit":
            raise MethodNotAllowed(
                "Requested method is not allowed: start Edge with --enable-model-api, "
                "or set traffic and shadow in model-config.yaml"
            )


def _read(body: bytes) -> TrafficForm:
    if len(body) > _LONGEST_BODY_BYTES:
        raise BadRequest(f"expected at most {_LONGEST_BODY_BYTES} bytes of JSON, got {len(body)}")
    try:
        fields = msgspec.json.decode(body)
        for key in ("shadow", "defaultVersion") if isinstance(fields, dict) else ():
            if type(fields.get(key)) is int:
                fields[key] = str(fields[key])
        return msgspec.convert(fields, TrafficForm)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        example = '{"weights": {"1": 90, "2": 10}, "shadow": null}'
        raise BadRequest(f"expected JSON such as {example}: {ascii(str(error)[:200])[1:-1]}") from None
