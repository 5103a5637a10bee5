cimport cython

from edge._native.http_parser cimport HeaderLines
from edge.front.http1.reader cimport HttpCall


@cython.final
cdef class HeadCheck:
    cdef object _access, _areas, _keys, _known_generation, _known_host, _known_key
    cdef bint _checks_host, _needs_key
    cdef public bint is_surplus

    @cython.locals(headers=HeaderLines)
    cpdef check(self, HttpCall call)
