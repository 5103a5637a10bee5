"""Keeps the router's splits in step with each model's versions, its lasting traffic and any lease on another."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from edge._native.account import Account
from edge.core.traffic import Traffic
from edge.host.logs import log
from edge.serving.router import Router
from edge.serving.servable import Servable

if TYPE_CHECKING:
    from edge.serving.traffic.split import Split

_PLAIN = Traffic()


class TrafficControl:
    """Each change takes effect between two requests."""

    def __init__(self, router: Router, account: Account, displaces_none: Callable[[Servable], bool]) -> None:
        self._router, self._account, self._displaces_none = router, account, displaces_none
        self.splits: dict[str, Split] = {}
        router.splits = self.splits
        self._lasting: dict[str, Traffic] = {}
        self._leases: dict[str, tuple[Traffic, float, asyncio.TimerHandle]] = {}

    def in_force(self, name: str) -> Traffic:
        return self._leases[name][0] if name in self._leases else self._lasting.get(name, _PLAIN)

    def lease_s(self, name: str) -> float | None:
        """How long its lease has left, if it has one."""
        return max(0.0, self._leases[name][1] - monotonic()) if name in self._leases else None

    def shares(self, name: str) -> dict[str, float]:
        """The part of the model's requests that each version gets now. Raises EdgeError."""
        if (split := self.splits.get(name)) is None:
            return {self._router.find(name).spec.version: 1.0}
        split.review(monotonic())
        return split.shares

    def is_covered(self, name: str, version: str) -> bool:
        """Whether this version is weighted or the shadow, and others answer for it now."""
        traffic = self.in_force(name)
        if not (traffic.weights.get(version) or traffic.shadow == version):
            return False
        shares, versions = self.shares(name), self._router.versions(name)
        return version not in shares and not any(versions[other].status().reason for other in shares)

    def follow_routes(self, name: str, traffic: Traffic | None) -> None:
        """For each change of a model's versions. A lease outlasts it, unless the model has gone."""
        self._lasting.pop(name, None)
        if not (versions := self._router.versions(name)):
            self._drop_lease(name)
        elif traffic and traffic != _PLAIN:
            self._lasting[name] = traffic
            for version in sorted({*traffic.weights, traffic.shadow or ""} - {"", *versions}):
                log.warning("%s: its traffic names version %s, which is not served and so gets none", name, version)
        self._route(name)

    def lease(self, name: str, traffic: Traffic, seconds: float) -> None:
        """Puts this in force until the time is up, unless it is renewed. A new lease's shadow starts from nothing."""
        before, is_new = self.in_force(name), not self._drop_lease(name)
        timer = asyncio.get_running_loop().call_later(seconds, self._expire, name)
        self._leases[name] = (traffic, monotonic() + seconds, timer)
        if is_new or traffic != before:
            self._route(name, keeps_score=not is_new)

    def end_lease(self, name: str) -> None:
        if self._drop_lease(name):
            self._route(name)

    def stop_shadows(self) -> None:
        for split in self.splits.values():
            if split.shadow:
                split.shadow.stop()

    def _drop_lease(self, name: str) -> bool:
        if lease := self._leases.pop(name, None):
            lease[2].cancel()
        return lease is not None

    def _expire(self, name: str) -> None:
        log.warning("%s: the lease on its traffic was not renewed, so that is as it was before", name)
        self.end_lease(name)

    def _route(self, name: str, *, keeps_score: bool = True) -> None:
        router, traffic = self._router, self.in_force(name)
        versions, old = router.versions(name), self.splits.pop(name, None)
        shadow, tried = old.shadow if old else None, versions.get(traffic.shadow or "")
        rules = (traffic.tolerance, traffic.ignore_top_class)
        if shadow and not (keeps_score and shadow.servable is tried and shadow.rules == rules):
            shadow.stop()
            shadow = None
        if versions and (traffic.weights or tried):
            from edge.serving.traffic.shadow import Shadow
            from edge.serving.traffic.split import Split

            if tried and shadow is None:
                shadow = Shadow(tried, traffic, router, self._account, self._displaces_none)
            self.splits[name] = Split(versions, router.find(name), traffic.weights, shadow)
        router.generation += 1
