cimport cython

cdef long long _NOT_SENT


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
    cdef list _slots
    cdef double _last_run_s

    @cython.locals(held=InFlightBatch)
    cpdef send(self, list batch, double now, bint is_lone)

    cpdef collect(self)

    @cython.locals(held=InFlightBatch)
    cdef _settle(self, bytes message)
