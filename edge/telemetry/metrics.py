"""A Prometheus scrape. Nothing is formatted, and no device is read, until one comes."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, get_args

from edge import __version__
from edge.catalog.catalog import Catalog
from edge.core.settings import Settings
from edge.host import proc
from edge.host.credentials import Credentials
from edge.host.nvml import Gpus
from edge.processes.policy import Cause
from edge.processes.states import NAMES
from edge.serving.engine import Engine
from edge.serving.health import why_not_ready
from edge.serving.outcomes import LATENCY_BOUNDS_S
from edge.serving.servable import ModelSnapshot
from edge.telemetry.exposition import Family, Page, labels
from edge.telemetry.stages import stages_of
from edge.telemetry.torchserve import TorchServeCounters
from edge.telemetry.tracing.tracer import Tracer
from edge.telemetry.traffic import add_traffic

if TYPE_CHECKING:
    from edge.payloads.capture import Capture

_SUCCESS = Family("nv_inference_request_success", "counter", "Requests answered")
_FAILURE = Family("nv_inference_request_failure", "counter", "Requests that failed")
_ROWS = Family("nv_inference_count", "counter", "Rows run")
_RUNS = Family("nv_inference_exec_count", "counter", "Runs of the model")
_REQUEST_US = Family("nv_inference_request_duration_us", "counter", "Time from arrival to answer")
_QUEUE_US = Family("nv_inference_queue_duration_us", "counter", "Time in the queue")
_INPUT_US = Family("nv_inference_compute_input_duration_us", "counter", "Time gathering inputs")
_INFER_US = Family("nv_inference_compute_infer_duration_us", "counter", "Time running the model")
_OUTPUT_US = Family("nv_inference_compute_output_duration_us", "counter", "Time sharing out outputs")
_PENDING = Family("nv_inference_pending_request_count", "gauge", "Requests in the queue")
_HITS = Family("nv_cache_num_hits_per_model", "counter", "Requests answered without a run of their own")
_MISSES = Family("nv_cache_num_misses_per_model", "counter", "Requests of a cached model that were run")
_HIT_US = Family("nv_cache_hit_duration_per_model", "counter", "Time looking up hits, in microseconds")
_MISS_US = Family("nv_cache_miss_duration_per_model", "counter", "Time looking up and storing misses, in microseconds")
_LOAD_SECS = Family("nv_model_load_duration_secs", "gauge", "Time that the latest worker took to load")

_LATENCY = Family("edge_request_duration_seconds", "histogram", "Time from arrival to answer")
_STAGES = Family("edge_stage_seconds_total", "counter", "Time of answered requests, by stage")
_THREADS = Family("edge_model_threads", "gauge", "Threads that a worker has for one run")
_BATCH_ROWS = Family("edge_batch_rows", "histogram", "Rows in a run")
_BATCH_LIMIT = Family("edge_batch_limit_rows", "gauge", "Most rows in a run; 0 when batching is off")
_SEQUENCES = Family("edge_open_sequences", "gauge", "Sequences that have started and not ended")
_RETIRED_SEQUENCES = Family("edge_retired_sequences", "gauge", "Open sequences that keep a replaced version loaded")
_MODEL_READY = Family("edge_model_ready", "gauge", "1 if the version is ready")
_MODEL_INFO = Family("edge_model_info", "gauge", "Always 1; the label is the hash of the graph and its weights")
_UPDATE_FAILED = Family("edge_model_update_failed", "gauge", "1 if the model's latest update failed")
_MEMORY = Family("edge_model_memory_bytes", "gauge", "Resident memory of the workers")
_MODEL_BUDGET = Family("edge_model_budget_bytes", "gauge", "Its part of the memory budget, by use")
_WORKERS = Family("edge_workers", "gauge", "Workers in each state")
_DEVICES = Family("edge_device_workers", "gauge", "Loaded workers, by the device really in use")
_FALLBACKS = Family("edge_cpu_fallback_workers", "gauge", "Loaded workers that fell back to the CPU")
_RESTARTS = Family("edge_worker_restarts_total", "counter", "Workers that ended unasked")

_ROW_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)

_BUILD = Family("edge_build_info", "gauge", "Always 1; the label is Edge's version")
_READY = Family("edge_ready", "gauge", "1 if the server is ready")
_MEMORY_LIMIT = Family("edge_memory_limit_bytes", "gauge", "What the whole server may use")
_BUDGET = Family("edge_memory_budget_bytes", "gauge", "What is in use or promised, by use")
_CACHE = Family("edge_cache_bytes", "gauge", "What the response cache holds")
_SHORTAGES = Family("edge_memory_refusals_total", "counter", "Calls refused because other work held the memory")
_DENIED = Family("edge_denied_requests_total", "counter", "Inference calls refused for their key or their Host")
_EXPIRY = Family("edge_certificate_expiry_timestamp_seconds", "gauge", "When the certificate in use expires")
_RENEWAL_FAILED = Family("edge_credential_reload_failed", "gauge", "1 while its files cannot be used")
_SLOW = Family("edge_slow_requests_total", "counter", "Requests that took over --slow-request-ms")
_TRACES = Family("edge_traces_total", "counter", "Sampled requests, by what became of their traces")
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

_CPU = Family("nv_cpu_utilization", "gauge", "Use of the machine's cores since the last scrape, from 0 to 1")
_MEMORY_TOTAL = Family("nv_cpu_memory_total_bytes", "gauge", "The machine's memory")
_MEMORY_USED = Family("nv_cpu_memory_used_bytes", "gauge", "The machine's memory in use")
_FRONT_CPU = Family("process_cpu_seconds_total", "counter", "CPU time of the front process")
_FRONT_MEMORY = Family("process_resident_memory_bytes", "gauge", "Resident memory of the front process")
_BY_SENSOR = {
    "utilization": Family("nv_gpu_utilization", "gauge", "GPU use, from 0 to 1"),
    "total_bytes": Family("nv_gpu_memory_total_bytes", "gauge", "GPU memory"),
    "used_bytes": Family("nv_gpu_memory_used_bytes", "gauge", "GPU memory in use"),
    "power_watts": Family("nv_gpu_power_usage", "gauge", "GPU power draw in watts"),
    "power_limit_watts": Family("nv_gpu_power_limit", "gauge", "GPU power limit in watts"),
    "energy_joules": Family("nv_energy_consumption", "counter", "GPU energy in joules since the driver loaded"),
}
# Over fewer clock ticks, as between two scrapers that arrive together, the share would be noise.
_FEWEST_TICKS = 50
# Requests get a turn on the loop after this many versions.
_VERSIONS_AT_ONCE = 8


class Metrics:
    """Writes the metrics page: Triton's metrics, those that Triton lacks, and TorchServe's if asked for."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        catalog: Catalog,
        credentials: Credentials,
        capture: "Capture | None",
        tracer: Tracer,
    ) -> None:
        self._settings = settings
        self._engine = engine
        self._catalog = catalog
        self._credentials = credentials
        self._capture = capture
        self._tracer = tracer
        self._gpus = Gpus()
        self._ticks, self._utilization = (0, 0), 0.0
        self._torchserve = TorchServeCounters(engine) if settings.torchserve else None

    async def scrape(self, names: Collection[str] = ()) -> bytes:
        """All metrics, or those with these names."""
        engine, page = self._engine, Page(names)
        for count, servable in enumerate(engine.servables(), 1):
            snapshot = servable.status()
            model = labels(model=snapshot.spec.name, version=snapshot.spec.version)
            _add_requests(page, model, snapshot)
            _add_workers(page, model, snapshot)
            if count % _VERSIONS_AT_ONCE == 0:
                await asyncio.sleep(0)
        for name, count in engine.sequences.count_retired().items() if engine.sequences else ():
            page.add(_RETIRED_SEQUENCES, labels(model=name), count)
        add_traffic(page, engine)
        for name, version, _ in engine.unread():
            page.add(_MODEL_READY, labels(model=name, version=version), 0)
        failed = {update.name for update in self._catalog.updates() if update.state == "failed"}
        for name in sorted({*engine.names(), *failed}):
            page.add(_UPDATE_FAILED, labels(model=name), int(name in failed))
        page.add(_READY, "", int(not why_not_ready(engine, self._settings.strict_readiness)))
        for status, count in engine.outcomes.denied.items():
            page.add(_DENIED, labels(reason=_DENIAL_REASONS[status]), count)
        memory = engine.machine.memory.ledger.snapshot()
        page.add(_MEMORY_LIMIT, "", memory.limit_bytes)
        for use in ("margin", "server", "model", "run", "request"):
            page.add(_BUDGET, labels(use=use), getattr(memory, f"{use}_bytes"))
        page.add(_SHORTAGES, "", engine.machine.memory.account.refusals)
        if expiry := self._credentials.certificate_expiry:
            page.add(_EXPIRY, "", expiry)
        for name, problem in self._credentials.problems.items():
            page.add(_RENEWAL_FAILED, labels(credential=name), int(bool(problem)))
        if engine.cache:
            page.add(_CACHE, "", engine.cache.store.size_bytes)
        page.add(_SLOW, "", self._tracer.slow.count)
        for outcome in ("exported", "dropped"):
            page.add(_TRACES, labels(outcome=outcome), getattr(self._tracer.feed, outcome, 0))
        page.add(_BUILD, labels(version=__version__), 1)
        for processor in self._capture.statistics() if self._capture else ():
            for field, family in _PAYLOADS.items():
                page.add(family, labels(processor=processor.label), getattr(processor, field))
        if self._torchserve:
            self._torchserve.add_to(page)
        await self._add_machine(page)
        return page.text()

    async def _add_machine(self, page: Page) -> None:
        """The machine, its GPUs and the front process. What cannot be read is left out."""
        page.add(_FRONT_CPU, "", time.process_time())
        page.add(_FRONT_MEMORY, "", proc.resident_bytes())
        if ticks := proc.cpu_ticks():
            idle, total = ticks[0] - self._ticks[0], ticks[1] - self._ticks[1]
            if total >= _FEWEST_TICKS:
                self._ticks, self._utilization = ticks, min(1.0, max(0.0, 1 - idle / total))
            page.add(_CPU, "", self._utilization)
        if memory := proc.machine_memory():
            available_bytes, total_bytes = memory
            page.add(_MEMORY_TOTAL, "", total_bytes)
            page.add(_MEMORY_USED, "", total_bytes - available_bytes)
        for uuid, sensor, value in await self._gpus.read():
            page.add(_BY_SENSOR[sensor], labels(gpu_uuid=uuid), value)


def _add_requests(page: Page, model: str, snapshot: ModelSnapshot) -> None:
    counters = snapshot.counters
    page.add(_SUCCESS, model, counters.successes)
    for reason, count in counters.failures_by_reason.items():
        # In Triton's order, for scripts that match whole lines.
        page.add(_FAILURE, labels(model=snapshot.spec.name, reason=reason, version=snapshot.spec.version), count)
    page.add(_ROWS, model, counters.rows)
    page.add(_RUNS, model, counters.runs)
    for family, seconds in (
        (_REQUEST_US, counters.request_s),
        (_QUEUE_US, counters.queue_s),
        (_INPUT_US, counters.input_s),
        (_INFER_US, counters.run_s),
        (_OUTPUT_US, counters.output_s),
    ):
        page.add(family, model, round(seconds * 1e6))
    for stage, seconds in stages_of(counters).by_name().items():
        page.add(_STAGES, f'{model},stage="{stage}"', seconds)
    page.add(_PENDING, model, snapshot.queued_requests)
    if snapshot.open_sequences is not None:
        page.add(_SEQUENCES, model, snapshot.open_sequences)
    if snapshot.spec.settings.response_cache:
        page.add(_HITS, model, counters.cache_hits)
        page.add(_MISSES, model, counters.cache_misses)
        page.add(_HIT_US, model, round(counters.cache_hit_s * 1e6))
        page.add(_MISS_US, model, round(counters.cache_miss_s * 1e6))
    page.add_histogram(_LATENCY, model, LATENCY_BOUNDS_S, counters.latency_counts, counters.request_s)
    run_counts = [0] * (len(_ROW_BOUNDS) + 1)
    for rows, runs in counters.runs_by_rows.items():
        run_counts[sum(rows > bound for bound in _ROW_BOUNDS)] += runs.count
    page.add_histogram(_BATCH_ROWS, model, _ROW_BOUNDS, run_counts, counters.rows)
    page.add(_BATCH_LIMIT, model, snapshot.facts.batching.size if snapshot.facts else 0)


def _add_workers(page: Page, model: str, snapshot: ModelSnapshot) -> None:
    page.add(_LOAD_SECS, model, snapshot.load_s)
    page.add(_MODEL_READY, model, int(not snapshot.reason))
    if snapshot.facts:
        page.add(_MODEL_INFO, f"{model},{labels(content_hash=snapshot.facts.content_hash)}", 1)
    page.add(_THREADS, model, snapshot.threads)
    page.add(_MEMORY, model, snapshot.memory_bytes)
    page.add(_MODEL_BUDGET, f'{model},use="model"', snapshot.model_bytes)
    page.add(_MODEL_BUDGET, f'{model},use="run"', snapshot.run_bytes)
    states = Counter(worker.state for worker in snapshot.workers + snapshot.leaving)
    for state in NAMES:
        page.add(_WORKERS, f'{model},state="{state}"', states[state])
    loaded = [worker.report for worker in snapshot.workers if worker.report and worker.is_loaded]
    for device, count in Counter(report.device for report in loaded).items():
        page.add(_DEVICES, f"{model},{labels(device=device)}", count)
    page.add(_FALLBACKS, model, sum(bool(report.fallback_reason) for report in loaded))
    # Every cause starts at 0, or `increase()` would miss its first restart.
    for cause in get_args(Cause):
        page.add(_RESTARTS, f'{model},cause="{cause}"', snapshot.counters.restarts_by_cause.get(cause, 0))
