cimport cython

from edge._native.batcher cimport Job
from edge._native.clock cimport monotonic
from edge.core.slots cimport InferRequest
from edge.serving.outcomes cimport Outcomes


cdef class Router:
    cdef readonly Outcomes outcomes
    cdef readonly dict unreadable, unreadable_versions
    cdef public dict splits
    cdef public bint accepting
    cdef public long long generation
    cdef dict _routes

    cpdef Job submit(self, InferRequest request, on_done, trace=*, str chosen=*)
    @cython.locals(job=Job)
    cpdef Job submit_for(self, Job parent, InferRequest request, on_done)
    cdef _admit(self, Job job, servable)
    cdef _route(self, Job job, InferRequest request, str chosen)
    @cython.locals(versions=dict)
    cdef _lookup(self, name, version)
