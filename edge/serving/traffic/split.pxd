cimport cython

from edge._native.batcher cimport Job
from edge.core.slots cimport InferRequest

cdef double _STEP, _REVIEW_EVERY_S, _COPIES_PER_S


@cython.final
cdef class Split:
    cdef readonly object shadow
    cdef readonly dict shares
    cdef object _default
    cdef dict _versions, _weights
    cdef list _ready, _bounds
    cdef double _phase, _review_at, _copies, _copies_at
    cdef bint _takes_sequences

    @cython.locals(index=Py_ssize_t)
    cpdef pick(self, double now)
    @cython.locals(request=InferRequest)
    cpdef route(self, Job job, chosen)
    cdef bint _may_copy(self, double now) except -1
