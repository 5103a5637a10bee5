cimport cython

from edge.telemetry.tracing.rules cimport Rule, Rules

cdef Py_ssize_t _USUAL_BYTES


@cython.final
cdef class Tracer:
    cdef readonly Rules rules
    cdef readonly double slow_s
    cdef readonly object slow, feed
    cdef object _config, _supervisor
    cdef bint _has_contexts, _follows_parent

    @cython.locals(rule=Rule, header=bytes)
    cpdef begin(self, model, headers)
