cimport cython

from edge._native.batcher cimport Job
from edge.core.slots cimport InferRequest, Tensor
from edge.serving.outcomes cimport Counters
from edge.serving.router cimport Router

cdef Py_ssize_t _CHARGED_FROM_BYTES


@cython.final
cdef class Flows:
    cdef readonly dict open
    cdef public object on_step_of_sequence
    cdef str name
    cdef Router router
    cdef Counters counters
    cdef object account
    cdef list gates
    cdef bint has_rows

    @cython.locals(flow=Flow)
    cpdef start(self, Job job, list inputs, plan)


@cython.final
cdef class Flow:
    cdef Flows _flows
    cdef Job _job
    cdef object _plan, _charge
    cdef dict _tensors, _parts
    cdef list _waits
    cdef Py_ssize_t _rows, _calls_left, _size_bytes
    cdef bint _is_over

    cdef start(self)
    @cython.locals(flows=Flows, parts=dict)
    cpdef stop(self)
    cdef _offer(self, place)
    @cython.locals(own=InferRequest, part=Job)
    cpdef _call(self, place)
    @cython.locals(flows=Flows, job=Job)
    cpdef _on_done(self, place, Job part)
    @cython.locals(tensor=Tensor)
    cdef _keep(self, list outputs, dict names)
    @cython.locals(tensor=Tensor, tensors=list)
    cdef list _read(self, list edges)
    @cython.locals(flows=Flows, job=Job)
    cdef _finish(self)
