"""The metrics of one model version: Triton's, and those that Triton lacks."""

from collections import Counter
from typing import get_args

from edge._native.counters import LATENCY_BOUNDS_S
from edge.processes.policy import Cause
from edge.processes.states import BUSY, NAMES, READY
from edge.serving.deployment import Deployment
from edge.serving.health import why_version_not_ready
from edge.telemetry.exposition import Family, Page, labels
from edge.telemetry.statistics import memory_bytes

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
_LOAD_SECS = Family("nv_model_load_duration_secs", "gauge", "Time that the latest worker took to load")

_LATENCY = Family("edge_request_duration_seconds", "histogram", "Time from arrival to answer")
_BATCH_ROWS = Family("edge_batch_rows", "histogram", "Rows in a run")
_BATCH_LIMIT = Family("edge_batch_limit_rows", "gauge", "Most rows in a run; 0 when batching is off")
_READY = Family("edge_model_ready", "gauge", "1 if the version is ready")
_MEMORY = Family("edge_model_memory_bytes", "gauge", "Resident memory of the workers")
_WORKERS = Family("edge_workers", "gauge", "Workers in each state")
_DEVICES = Family("edge_device_workers", "gauge", "Loaded workers, by the device really in use")
_FALLBACKS = Family("edge_cpu_fallback_workers", "gauge", "Loaded workers that fell back to the CPU")
_RESTARTS = Family("edge_worker_restarts_total", "counter", "Workers that ended unasked")

_ROW_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


def add_model(page: Page, deployment: Deployment) -> None:
    model = labels(model=deployment.spec.name, version=deployment.spec.version)
    _add_requests(page, model, deployment)
    _add_workers(page, model, deployment)


def add_unreadable(page: Page, name: str) -> None:
    page.add(_READY, labels(model=name, version=""), 0)


def _add_requests(page: Page, model: str, deployment: Deployment) -> None:
    counters = deployment.counters
    page.add(_SUCCESS, model, counters.successes)
    for reason, count in counters.failures_by_reason.items():
        # In Triton's order, for scripts that match whole lines.
        page.add(_FAILURE, labels(model=deployment.spec.name, reason=reason, version=deployment.spec.version), count)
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
    page.add(_PENDING, model, deployment.batcher.waiting)
    page.add_histogram(_LATENCY, model, LATENCY_BOUNDS_S, counters.latency_counts, counters.request_s)
    run_counts = [0] * (len(_ROW_BOUNDS) + 1)
    for rows, runs in counters.runs_by_rows.items():
        run_counts[sum(rows > bound for bound in _ROW_BOUNDS)] += runs.count
    page.add_histogram(_BATCH_ROWS, model, _ROW_BOUNDS, run_counts, counters.rows)
    page.add(_BATCH_LIMIT, model, deployment.batcher.size)


def _add_workers(page: Page, model: str, deployment: Deployment) -> None:
    pool = deployment.pool
    page.add(_LOAD_SECS, model, pool.load_s)
    page.add(_READY, model, int(not why_version_not_ready(deployment)))
    page.add(_MEMORY, model, memory_bytes(deployment))
    states = Counter(worker.row.state for worker in (*pool.workers, *pool.leaving))
    for state, name in enumerate(NAMES):
        page.add(_WORKERS, f'{model},state="{name}"', states[state])
    loaded = [worker.report for worker in pool.workers if worker.report and worker.row.state in (READY, BUSY)]
    for device, count in Counter(report.device for report in loaded).items():
        page.add(_DEVICES, f"{model},{labels(device=device)}", count)
    page.add(_FALLBACKS, model, sum(bool(report.fallback_reason) for report in loaded))
    # Every cause starts at 0, or `increase()` would miss its first restart.
    for cause in get_args(Cause):
        page.add(_RESTARTS, f'{model},cause="{cause}"', deployment.counters.restarts_by_cause.get(cause, 0))
