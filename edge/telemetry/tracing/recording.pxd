cimport cython

from edge._native.batcher cimport Job
from edge.core.slots cimport InferRequest
from edge.telemetry.stages cimport stages_until

cdef Py_ssize_t MAX_CALLS, _MAX_TEXT_CHARS, _MAX_ID_CHARS
cdef object ModelCall, Trace


@cython.final
cdef class Recording:
    cdef readonly str trace_id
    cdef Py_ssize_t tensor_bytes, begun_calls
    cdef dict calls
    cdef object _parent_id, _trace_state, _sampling, _is_last
    cdef tuple _levels

    cpdef first_call(self)
    @cython.locals(request=InferRequest)
    cpdef finish(self, Job job, error, double began, double ended)
    cpdef list tensors_of(self, Job job)


@cython.final
cdef class CallRecorder:
    cdef Recording _recording
    cdef Py_ssize_t _number, _caller

    @cython.locals(recording=Recording)
    cpdef callee(self)
    @cython.locals(ended=double, request=InferRequest)
    cpdef end(self, Job job)


cdef _text(error)
@cython.locals(request=InferRequest, given=str)
cpdef str request_id(Job job)
cdef str _shown(str text, Py_ssize_t most_chars)
