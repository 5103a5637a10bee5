"""Where every request ends: its caller is told, then the log, the counters and the observers. Compiled."""

import logging
from time import monotonic

from edge._native.batcher import Job
from edge.core.errors import AccessDenied, Cancelled, EdgeError, ModelCrashed, Rejected, RunTimeout, Unavailable, quoted
from edge.core.inference import Observer
from edge.core.tensors import Tensor
from edge.host.logs import FloodGuard, log

#: Upper bounds of the latency histogram. One more bucket holds the rest.
LATENCY_BOUNDS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_BOUNDS_S, _LAST_BUCKET = LATENCY_BOUNDS_S, len(LATENCY_BOUNDS_S)
# Callers choose how many rows an unsplit request has, so larger runs share the entry of the next power of two.
_EXACT_ROWS = 256
_REASONS: dict[type[EdgeError], str] = {
    Unavailable: "REJECTED",
    Cancelled: "CANCELED",
    Rejected: "BACKEND",
    ModelCrashed: "BACKEND",
    RunTimeout: "BACKEND",
}


class Runs:
    """The totals of the runs that had one count of rows."""

    def __init__(self) -> None:
        self.count = 0
        self.input_s = self.run_s = self.output_s = 0.0


class Counters:
    """The running totals of one version, which outlive its reloads."""

    def __init__(self) -> None:
        self.successes = self.rows = self.runs = 0
        #: Sums over the requests answered, each of which counts the whole of its batch's times.
        self.request_s = self.queue_s = self.input_s = self.run_s = self.output_s = 0.0
        #: A handler's parts of `input_s` and `output_s`, and the front's time before and after `request_s`.
        self.preprocess_s = self.postprocess_s = self.decode_s = self.encode_s = 0.0
        #: What the queue, the inputs, the run and the outputs leave of `request_s`.
        self.other_s = 0.0
        self.failure_s = 0.0
        #: Of the successes: those that needed no run of their own and the rest, with their time in the cache.
        self.cache_hits = self.cache_misses = 0
        self.cache_hit_s = self.cache_miss_s = 0.0
        #: On `time.monotonic`; 0 before the first answer.
        self.last_answer = 0.0
        #: Requests in each bucket of LATENCY_BOUNDS_S, not cumulative.
        self.latency_counts = [0 for _ in range(_LAST_BUCKET + 1)]
        self.failures_by_reason = dict.fromkeys(("REJECTED", "CANCELED", "BACKEND", "OTHER"), 0)
        self.runs_by_rows: dict[int, Runs] = {}
        self.restarts_by_cause: dict[str, int] = {}

    def add_run(self, rows: int, input_s: float, run_s: float, output_s: float) -> None:
        """Its requests count later, once their replies have been made, which can still fail."""
        self.runs += 1
        self.rows += rows
        key = rows if rows <= _EXACT_ROWS else 1 << int.bit_length(rows - 1)
        runs = self.runs_by_rows.get(key)
        if runs is None:
            runs = self.runs_by_rows[key] = Runs()
        runs.count += 1
        runs.input_s += input_s
        runs.run_s += run_s
        runs.output_s += output_s

    def add_success(self, job: Job) -> None:
        latency_s, bucket = job.answered - job.arrived, 0
        while bucket < _LAST_BUCKET and latency_s > _BOUNDS_S[bucket]:
            bucket += 1
        self.latency_counts[bucket] += 1
        self.successes += 1
        self.request_s += latency_s
        self.queue_s += job.queue_s
        self.run_s += job.run_s
        self.input_s += job.input_s
        self.output_s += job.output_s
        self.preprocess_s += job.preprocess_s
        self.postprocess_s += job.postprocess_s
        self.decode_s += job.decode_s
        self.encode_s += job.encode_s
        self.other_s += max(0.0, latency_s - job.queue_s - job.input_s - job.run_s - job.output_s)
        self.last_answer = max(self.last_answer, job.answered)


class Outcomes:
    """Tells callers how their jobs ended, and records each job exactly once."""

    def __init__(self) -> None:
        self.observers: list[Observer] = []
        #: Jobs between `hold` and `release`.
        self.held = 0
        #: Inference calls that were denied access, by HTTP status. Many name no model, or none that is served.
        self.denied = {401: 0, 403: 0}
        # Apart, so that a flood of bad requests cannot hide the server's own faults.
        self._guards = {4: FloodGuard(), 5: FloodGuard()}

    def deliver(self, jobs: list[Job]) -> None:
        """For jobs that ended together: calls each one's `on_done`, then records those that it did not hold."""
        for job in jobs:
            on_done, job.on_done = job.on_done, None
            if job.trace is not None:
                _end_trace(job)
            if on_done is not None:
                try:
                    on_done(job)
                except Exception:
                    log.exception("a reply could not be delivered")
            counters = job.counters
            if counters is not None and job.is_counted and not job.is_held:
                counters.add_success(job)
        if self.observers:
            self._show([job for job in jobs if job.parent is None and not job.is_held])

    def succeed(self, job: Job, outputs: list[Tensor], counters: Counters) -> None:
        """Ends a job that is in no batcher, unless it has ended already."""
        if not job.done:
            job.done, job.outputs, job.counters, job.answered = True, outputs, counters, monotonic()
            self.deliver([job])

    def fail(self, job: Job, error: EdgeError, counters: Counters) -> None:
        """As `succeed`."""
        if not job.done:
            job.done, job.error = True, error
            self.deliver_failure(job, counters)

    def deliver_failure(self, job: Job, counters: Counters | None) -> None:
        self._record_failure(job, counters)
        self.deliver([job])

    def hold(self, job: Job) -> None:
        """For `on_done`, unless it has written the model's answer as a reply: nothing is recorded until `release`."""
        job.is_held = True
        self.held += 1

    def release(self, job: Job, error: EdgeError | None) -> None:
        """Records a held job, once. `error` is what its caller got in place of the model's answer."""
        self.held -= 1
        counters = job.counters
        assert counters is not None
        if error is None:
            counters.add_success(job)
        else:
            job.error, job.outputs = error, []
            self._record_failure(job, counters)
            # A sequence must know that its step's answer was lost.
            if job.request.sequence is not None:
                job.owner.cancel(job, error)
        if self.observers:
            self._show([job])

    def _record_failure(self, job: Job, counters: Counters | None) -> None:
        error, request = job.error, job.request
        assert error is not None
        # A traceback would keep the request's body alive in a cycle.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        if counters is not None and job.is_counted:
            counters.failures_by_reason[_REASONS.get(type(error), "OTHER")] += 1
            counters.failure_s += monotonic() - job.arrived
        if isinstance(error, AccessDenied):
            self.denied[error.status] += 1
        if job.parent is None and not isinstance(error, Cancelled):
            request_id = request.headers.get(b"x-request-id", b"")[:128].decode(errors="replace") or request.id[:128]
            self._guards[error.status // 100].log(
                logging.WARNING, "%d for %s: %.500s", error.status, quoted(request.model), error, request_id=request_id
            )

    def _show(self, jobs: list[Job]) -> None:
        for observer in self.observers:
            try:
                observer(jobs)
            except Exception:
                log.exception("an observer of requests failed")


def _end_trace(job: Job) -> None:
    try:
        job.trace.end(job)
    except Exception:
        log.exception("a request could not be traced")
