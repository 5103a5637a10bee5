cimport cython

from edge._native.batcher cimport Job

cdef double _BOUNDS_S[16]
cdef Py_ssize_t _LAST_BUCKET, _EXACT_ROWS


@cython.final
cdef class Runs:
    cdef readonly long long count
    cdef readonly double input_s, run_s, output_s


@cython.final
cdef class Counters:
    cdef readonly long long successes, rows, runs
    cdef readonly long long latency_counts[17]
    cdef readonly double request_s, queue_s, input_s, run_s, output_s, failure_s, last_answer
    cdef readonly double preprocess_s, postprocess_s, decode_s, encode_s, other_s
    cdef public long long cache_hits, cache_misses
    cdef public double cache_hit_s, cache_miss_s
    cdef readonly dict failures_by_reason, runs_by_rows, restarts_by_cause

    @cython.locals(runs=Runs)
    cpdef add_run(self, Py_ssize_t rows, double input_s, double run_s, double output_s)
    @cython.locals(bucket=Py_ssize_t)
    cdef add_success(self, Job job)


@cython.final
cdef class Outcomes:
    cdef readonly list observers
    cdef readonly Py_ssize_t held
    cdef readonly dict denied
    cdef dict _guards

    @cython.locals(job=Job, counters=Counters)
    cpdef deliver(self, list jobs)
    cpdef succeed(self, Job job, list outputs, Counters counters)
    cpdef hold(self, Job job)
    @cython.locals(counters=Counters)
    cpdef release(self, Job job, error)
    cdef _record_failure(self, Job job, Counters counters)
    cdef _show(self, list jobs)
