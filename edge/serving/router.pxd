cimport cython

from edge._native.batcher cimport Job
from edge.serving.outcomes cimport Outcomes


cdef class Router:
    cdef readonly Outcomes outcomes
    cdef readonly dict unreadable
    cdef public bint accepting
    cdef dict _routes

    @cython.locals(versions=dict)
    cdef _lookup(self, name, version)
