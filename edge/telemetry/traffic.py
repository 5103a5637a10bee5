"""Splits and shadows, as the status route and the metrics show them."""

import sys
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from edge.serving.engine import Engine
from edge.serving.outcomes import LATENCY_BOUNDS_S
from edge.telemetry.exposition import Family, Page, labels

if TYPE_CHECKING:
    from edge.serving.traffic.shadow import Shadow

_SHARE = Family("edge_traffic_share", "gauge", "Its part of the requests that name no version, from 0 to 1")
_COPIES = Family("edge_shadow_requests_total", "counter", "Live requests since it became the shadow, by outcome")
_LATENCY = Family("edge_shadow_duration_seconds", "histogram", "Of the requests that both sides answered, by side")
_ERROR = Family("edge_shadow_largest_error", "gauge", "The largest difference in any float")


class SideStatus(Struct, frozen=True):
    failures: Annotated[int, Meta(description="A request that fails live is not copied.")]
    latency_s: Annotated[float, Meta(description="Summed over the compared requests.")]
    latency_counts: Annotated[tuple[int, ...], Meta(description="Of those, by `latency_bounds_s`.")]


class ShadowStatus(Struct, frozen=True):
    """Counts since the version became the shadow, or was reloaded."""

    version: str
    compared: int
    differing: Annotated[int, Meta(description="Of those compared: outside the tolerance, or with another top class.")]
    changed_top_class: int
    not_finite: Annotated[int, Meta(description="Of those that differ: with NaN or infinity in place of a number.")]
    largest_error: float
    dropped: Annotated[int, Meta(description="Requests that were not copied.")]
    open: Annotated[int, Meta(description="Copies that have yet to be answered or compared.")]
    last_problem: str
    live: SideStatus
    copies: SideStatus


class TrafficStatus(Struct, frozen=True):
    """A model that has weights or a shadow."""

    name: str
    weights: dict[str, float]
    shares: Annotated[dict[str, float], Meta(description="What each version gets now, going by which are ready.")]
    lease_s: Annotated[float | None, Meta(description="Until this is undone; null if it lasts.")] = None
    shadow: ShadowStatus | None = None


def read_traffic(engine: Engine) -> tuple[TrafficStatus, ...]:
    control, found = engine.traffic, []
    for name, split in sorted(control.splits.items()):
        if (weights := control.in_force(name).weights) or split.shadow:
            shadow = _shadow(split.shadow) if split.shadow else None
            found.append(TrafficStatus(name, weights, control.shares(name), control.lease_s(name), shadow))
    return tuple(found)


def add_traffic(page: Page, engine: Engine) -> None:
    for traffic in read_traffic(engine):
        for version in engine.versions(traffic.name):
            page.add(_SHARE, labels(model=traffic.name, version=version), traffic.shares.get(version, 0))
        if (shadow := traffic.shadow) is None:
            continue
        model = labels(model=traffic.name, version=shadow.version)
        for outcome, count in {
            "agreed": shadow.compared - shadow.differing,
            "differed": shadow.differing,
            "failed": shadow.copies.failures,
            "failed_live": shadow.live.failures,
            "dropped": shadow.dropped,
        }.items():
            page.add(_COPIES, f'{model},outcome="{outcome}"', count)
        page.add(_ERROR, model, shadow.largest_error)
        for name, side in (("live", shadow.live), ("shadow", shadow.copies)):
            page.add_histogram(
                _LATENCY, f'{model},side="{name}"', LATENCY_BOUNDS_S, side.latency_counts, side.latency_s
            )


def _shadow(shadow: "Shadow") -> ShadowStatus:
    return ShadowStatus(
        version=shadow.servable.spec.version,
        compared=shadow.compared,
        differing=shadow.differing,
        changed_top_class=shadow.changed_top_class,
        not_finite=shadow.not_finite,
        # JSON has no infinity.
        largest_error=min(shadow.largest_error, sys.float_info.max),
        dropped=shadow.dropped,
        open=len(shadow.open),
        last_problem=shadow.last_problem,
        live=SideStatus(shadow.live_failed, shadow.live_latency.total_s, tuple(shadow.live_latency.counts)),
        copies=SideStatus(shadow.failed, shadow.latency.total_s, tuple(shadow.latency.counts)),
    )
