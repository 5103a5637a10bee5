cimport cython

from edge._native.account cimport Account
from edge._native.batcher cimport Job
from edge._native.clock cimport monotonic

cdef long long _NOT_SENT, _SLOT_STEP_BYTES, _STEPPED_BYTES


@cython.final
cdef class InFlightBatch:
    cdef public list batch
    cdef readonly list wanted
    cdef readonly long long lane, number, rows
    cdef readonly double since, gather_s


@cython.final
cdef class Link:
    cdef readonly list held, fds
    cdef readonly long long sent_count
    cdef public tuple outputs
    cdef object _on_answer, _on_error, _loop, _channel, _opened
    cdef public Py_ssize_t input_bytes, locked_bytes
    cdef Account _account
    cdef object _make_room, _copying
    cdef readonly object filling
    cdef public object send_long
    cdef list _slots, _filled_bytes, _should_trim
    cdef double _last_run_s

    @cython.locals(held=InFlightBatch, job=Job, size_bytes=Py_ssize_t)
    cpdef send(self, list batch, double now, bint is_lone)

    @cython.locals(batch=list, now=double)
    cpdef _post(self, InFlightBatch held, placements, bint is_lone)

    cpdef collect(self)

    @cython.locals(held=InFlightBatch, size_bytes=Py_ssize_t)
    cdef _settle(self, bytes message)
