"""The calls that change where a model's requests go. Whoever asks has checked that the control mode allows one."""

from msgspec import structs

from edge.catalog.reconciler import Reconciler
from edge.catalog.records import default_to_save, plan, traffic_of
from edge.core.errors import BadRequest, Conflict, ModelNotFound, VersionNotFound, quoted
from edge.core.traffic import Traffic
from edge.host.logs import log


class TrafficChanges:
    """Calls raise EdgeError, and have then changed nothing."""

    def __init__(self, reconciler: Reconciler) -> None:
        self._reconciler = reconciler
        self._engine = reconciler.engine

    async def save(self, name: str, traffic: Traffic | None, default: str = "") -> None:
        """Ends any lease. With None, the model's files decide again. A `default` changes in the same step."""

        async def work() -> None:
            reconciler = self._reconciler
            self._check(name, traffic or Traffic(), default)
            record, choices = reconciler.records[name], reconciler.state.choices(name)
            # Where the saved default has gone, new weights must not change which version stands for it.
            saved = choices.default_version and default_to_save(record, choices)
            choices = structs.replace(choices, traffic=None)
            # What only repeats the files is not kept, so that it does not hide a later change to them.
            kept = None if traffic == traffic_of(record, choices) else traffic
            choices = structs.replace(choices, traffic=kept, default_version=default or saved)
            if not plan(record, choices)[0]:
                raise Conflict(f"the default version of '{name}' cannot be read; give another as defaultVersion")
            await reconciler.apply(record, choices, ends_lease=True)
            self._log(name)

        await self._reconciler.edit(name, work)

    def lease(self, name: str, traffic: Traffic, seconds: float) -> None:
        """For that long, and not saved; 0 ends a lease. It waits for no load, so going back is never held up."""
        self._check(name, traffic, "")
        control = self._engine.traffic
        before = control.in_force(name)
        if seconds:
            control.lease(name, traffic, seconds)
        else:
            control.end_lease(name)
        if control.in_force(name) != before:
            self._log(name)

    def _check(self, name: str, traffic: Traffic, default: str) -> None:
        if not (served := self._engine.versions(name)):
            raise ModelNotFound(f"Model not found: {quoted(name)}")
        for version in (*traffic.weights, traffic.shadow, default or None):
            if version is not None and version not in served:
                listed = ", ".join(served)
                raise VersionNotFound(f"model '{name}' has no version {quoted(version)} (served: {listed})")
        if traffic.weights and not any(traffic.weights.values()):
            raise BadRequest("weights: all are 0; give one a share, or send {} for the default version alone")

    def _log(self, name: str) -> None:
        traffic, default = self._engine.traffic.in_force(name), self._engine.find(name).spec.version
        weights = ", ".join(f"{weight:g} to version {version}" for version, weight in traffic.weights.items())
        shadow = f"; version {traffic.shadow} is the shadow" if traffic.shadow else ""
        log.info("%s: its traffic now goes %s%s", name, weights or f"to version {default}", shadow)
