cimport cython

from edge._native.batcher cimport Batcher

cdef double _SHORT_RUN_S, _RECALL_AFTER_S, _GPU_PATIENCE, _NEVER
cdef Py_ssize_t _LONG_COPY_BYTES


@cython.final
cdef class Dispatcher:
    cdef readonly Batcher batcher
    cdef readonly list free
    cdef public double last_used
    cdef list _can_prefetch
    cdef double _last_run_s

    cpdef release(self, worker)
    cpdef bint has_taker(self) except -1
    cpdef double answered(self, worker, double run_s, double now) except? -1
    cpdef double dispatch(self, double now) except? -1
    cdef bint _takes_partial_batch(self, worker) except -1
    cdef bint _is_long_to_copy(self) except -1
    cdef double _patience_s(self, worker) except -1
