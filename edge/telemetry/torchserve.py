"""TorchServe's counters, which tell calls that named a version from those that did not."""

import socket
from collections import defaultdict
from collections.abc import Sequence
from time import monotonic

from msgspec import Struct

from edge.core.errors import Cancelled
from edge.core.inference import Outcome
from edge.serving.engine import Engine
from edge.telemetry.exposition import Family, Page, labels

_REQUESTS = Family("ts_inference_requests_total", "counter", "Inference requests")
_LATENCY = Family("ts_inference_latency_microseconds", "counter", "Time from arrival to answer")
_QUEUE = Family("ts_queue_latency_microseconds", "counter", "Time in the queue")
_BY_STATUS = {
    status: Family(f"Requests{status}XX", "counter", f"Inference requests with a {status}xx status")
    for status in (2, 4, 5)
}


class _Totals(Struct):
    requests: int = 0
    latency_s: float = 0.0
    queue_s: float = 0.0


class TorchServeCounters:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._hostname = socket.gethostname()
        self._totals: defaultdict[tuple[str, str], _Totals] = defaultdict(_Totals)
        self._by_status = dict.fromkeys(_BY_STATUS, 0)
        engine.outcomes.observers.append(self._observe)

    def add_to(self, page: Page) -> None:
        for (name, version), totals in list(self._totals.items()):
            served = self._engine.versions(name)
            if not served or (version and version not in served):
                del self._totals[name, version]
                continue
            model = labels(model_name=name, model_version=version or "default", hostname=self._hostname)
            page.add(_REQUESTS, model, totals.requests)
            page.add(_LATENCY, model, round(totals.latency_s * 1e6))
            page.add(_QUEUE, model, round(totals.queue_s * 1e6))
        for status, count in self._by_status.items():
            page.add(_BY_STATUS[status], labels(Level="Host", Hostname=self._hostname), count)

    def _observe(self, outcomes: Sequence[Outcome]) -> None:
        now = monotonic()
        for outcome in outcomes:
            error = outcome.error
            if not isinstance(error, Cancelled):
                self._by_status[error.status // 100 if error else 2] += 1
            # Only a request that was routed has a version, so a name that a caller made up never gets here.
            if outcome.version:
                totals = self._totals[outcome.request.model, outcome.request.version]
                totals.requests += 1
                if error is None:
                    totals.latency_s += now - outcome.arrived
                    totals.queue_s += outcome.queue_s
