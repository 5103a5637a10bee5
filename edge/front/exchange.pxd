cimport cython

from edge._native.batcher cimport Job
from edge.core.call cimport Call, Reply

cdef Py_ssize_t LARGE_BYTES, _COMPRESS_FROM_BYTES


@cython.final
cdef class Exchange:
    cdef object _context, _engine, _endpoint, _respond, _pending
    cdef Call _call
    cdef Job _job

    cpdef start(self)
    cdef _decode(self, body, model)
    cpdef _submit(self, request)
    @cython.locals(reply=Reply)
    cpdef _on_done(self, Job job)
    @cython.locals(reply=Reply)
    cpdef Reply _encode(self, Job job)


@cython.locals(size_bytes=Py_ssize_t)
cdef bint _is_slow_to_encode(Job job) except -1
