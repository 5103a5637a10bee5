"""A Prometheus scrape. Nothing is formatted, and no device is read, until one comes."""

import asyncio
from collections.abc import Collection
from typing import TYPE_CHECKING

from edge import __version__
from edge.core.settings import Settings
from edge.serving.engine import Engine
from edge.serving.health import why_not_ready
from edge.telemetry.exposition import Family, Page, labels
from edge.telemetry.gpus import Gpus
from edge.telemetry.host import Host
from edge.telemetry.models import add_model, add_unreadable
from edge.telemetry.torchserve import TorchServeCounters

if TYPE_CHECKING:
    from edge.payloads.capture import Capture

_BUILD = Family("edge_build_info", "gauge", "Always 1; the label is Edge's version")
_READY = Family("edge_ready", "gauge", "1 if the server is ready")
_DENIED = Family("edge_denied_requests_total", "counter", "Inference calls refused for their key or their Host")
_DENIAL_REASONS = {401: "key", 403: "host"}
#: By the field of `ProcessorStatistics` that each shows.
_PAYLOADS = {
    "delivered_calls": Family("edge_payload_delivered_calls_total", "counter", "Calls that a processor took"),
    "dropped_calls": Family("edge_payload_dropped_calls_total", "counter", "Calls dropped before a processor saw them"),
    "failed_calls": Family("edge_payload_failed_calls_total", "counter", "Calls that a processor failed on"),
    "restarts": Family("edge_payload_restarts_total", "counter", "Restarts of a processor"),
    "buffered_calls": Family("edge_payload_buffered_calls", "gauge", "Calls that wait for a processor"),
    "buffered_bytes": Family("edge_payload_buffered_bytes", "gauge", "Bytes that wait for a processor"),
    "spooled_bytes": Family("edge_payload_spooled_bytes", "gauge", "Bytes that a processor holds on disk"),
}
# Requests get a turn on the loop after this many versions.
_VERSIONS_AT_ONCE = 8


class Metrics:
    def __init__(self, settings: Settings, engine: Engine, capture: "Capture | None") -> None:
        self._settings = settings
        self._engine = engine
        self._capture = capture
        self._host = Host()
        self._gpus = Gpus()
        self._torchserve = TorchServeCounters(engine) if settings.torchserve else None

    async def scrape(self, names: Collection[str] = ()) -> bytes:
        """All metrics, or those with these names."""
        engine, page = self._engine, Page(names)
        for count, deployment in enumerate(list(engine.deployments()), 1):
            add_model(page, deployment)
            if count % _VERSIONS_AT_ONCE == 0:
                await asyncio.sleep(0)
        for name in engine.unreadable:
            if not engine.versions(name):
                add_unreadable(page, name)
        page.add(_READY, "", int(not why_not_ready(engine, self._settings.strict_readiness)))
        for status, count in engine.outcomes.denied.items():
            page.add(_DENIED, labels(reason=_DENIAL_REASONS[status]), count)
        page.add(_BUILD, labels(version=__version__), 1)
        for processor in self._capture.statistics() if self._capture else ():
            for field, family in _PAYLOADS.items():
                page.add(family, labels(processor=processor.label), getattr(processor, field))
        if self._torchserve:
            self._torchserve.add_to(page)
        self._host.add_to(page)
        await self._gpus.add_to(page)
        return page.text()
