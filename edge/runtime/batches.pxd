cimport cython


@cython.final
cdef class _Front:
    cdef object _parent, _channel, _cores
    cdef double _last_gap_s, _rests_until

    @cython.locals(began=double, has_come=bint)
    cdef receive(self, is_lone)

    cdef bint overtakes(self, pending) except -1

    cdef bint answer(self, report) except -1


@cython.locals(front=_Front)
cpdef serve(parent, ready, list lanes)

cdef _start(ready, lane, batch)
