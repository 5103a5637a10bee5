cimport cython

from edge._native.batcher cimport Job
from edge.telemetry.tracing.buffer cimport TraceBuffer
from edge.telemetry.tracing.recording cimport Recording
from edge.telemetry.tracing.rules cimport Allowance, Rule, Rules

cdef Py_ssize_t _USUAL_BYTES
cdef object getrandbits


@cython.final
cdef class Tracer:
    cdef readonly Rules rules
    cdef readonly double slow_s
    cdef readonly object slow, feed
    cdef object _config, _supervisor
    cdef TraceBuffer _buffer
    cdef bint _has_contexts, _follows_parent

    @cython.locals(rule=Rule, header=bytes)
    cpdef begin(self, model, headers)
    cpdef end(self, Recording recording, Job job, error, double began, double ended)
    @cython.locals(allowance=Allowance)
    cdef _take(self, Rule rule)
