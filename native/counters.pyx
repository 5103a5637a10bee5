"""The running totals of one model version. The request path adds to them, and a scrape formats them."""

cimport cython
from libc.stdint cimport int64_t

from edge._native.batcher cimport Job

cdef enum:
    BOUNDS = 16

#: Upper bounds of the latency histogram. One more bucket holds the rest.
LATENCY_BOUNDS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
cdef double bounds_s[BOUNDS]
bounds_s[:] = LATENCY_BOUNDS_S
# Callers choose how many rows an unsplit request has, so larger runs share the entry of the next power of two.
cdef Py_ssize_t EXACT_ROWS = 256


@cython.final
cdef class Runs:
    """The runs that had one count of rows."""

    cdef readonly int64_t count
    cdef readonly double input_s, run_s, output_s


@cython.final
cdef class Counters:
    #: Requests answered, rows run, and runs.
    cdef readonly int64_t successes, rows, runs
    #: Sums over the requests answered, each of which counts the whole of its batch's times.
    cdef readonly double request_s, queue_s, input_s, run_s, output_s
    cdef readonly double failure_s
    #: On `time.monotonic`; 0 before the first answer.
    cdef readonly double last_answer
    cdef readonly dict failures_by_reason, runs_by_rows, restarts_by_cause
    cdef int64_t latencies[BOUNDS + 1]

    def __cinit__(self):
        self.failures_by_reason = dict.fromkeys(("REJECTED", "CANCELED", "BACKEND", "OTHER"), 0)
        self.runs_by_rows = {}
        self.restarts_by_cause = {}

    @property
    def latency_counts(self):
        """Requests in each bucket of LATENCY_BOUNDS_S, not cumulative."""
        return list(self.latencies)

    def add_run(self, list answered, Py_ssize_t rows, double input_s, double run_s, double output_s, double now):
        """Counts the run. Its requests count once their replies have been made, which can still fail."""
        cdef Job job
        self.runs += 1
        self.rows += rows
        key = rows if rows <= EXACT_ROWS else 1 << (<object>(rows - 1)).bit_length()
        cdef Runs runs = self.runs_by_rows.get(key)
        if runs is None:
            runs = self.runs_by_rows[key] = Runs()
        runs.count += 1
        runs.input_s += input_s
        runs.run_s += run_s
        runs.output_s += output_s
        for job in answered:
            job.counters, job.input_s, job.output_s, job.answered = self, input_s, output_s, now

    cpdef add_success(self, Job job):
        if job is None:
            raise TypeError("expected a Job")
        cdef double latency_s = job.answered - job.arrived
        cdef Py_ssize_t bucket = 0
        while bucket < BOUNDS and latency_s > bounds_s[bucket]:
            bucket += 1
        self.latencies[bucket] += 1
        self.successes += 1
        self.request_s += latency_s
        self.queue_s += job.queue_s
        self.run_s += job.run_s
        self.input_s += job.input_s
        self.output_s += job.output_s
        self.last_answer = max(self.last_answer, job.answered)

    def add_failure(self, str reason, double latency_s):
        self.failures_by_reason[reason] += 1
        self.failure_s += latency_s


def count_successes(jobs, /):
    """Of jobs whose callers have been called back: counts those that were answered, and returns all but the held."""
    cdef Job job
    cdef list ended = []
    for each in jobs:
        job = <Job?>each
        if not job.is_held:
            if job.counters is not None:
                (<Counters?>job.counters).add_success(job)
            ended.append(job)
    return ended
