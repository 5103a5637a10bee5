cimport cython

from edge._native.batcher cimport Job
from edge.core.call cimport Call, Endpoint, Reply
from edge.core.slots cimport InferRequest, Tensor

cdef Py_ssize_t _COMPRESS_FROM_BYTES

@cython.locals(reply=Reply)
cpdef Reply encode(Endpoint endpoint, Call call, Job job)
@cython.locals(size_bytes=Py_ssize_t, tensor=Tensor)
cpdef Py_ssize_t output_bytes(Job job) except -1
cpdef bint classifies(InferRequest request) except -1
