cimport cython

from edge._native.batcher cimport Job
from edge.core.call cimport Call, Reply

cdef Py_ssize_t LARGE_BYTES, _COMPRESS_FROM_BYTES


@cython.final
cdef class Exchange:
    cdef object _context, _engine, _endpoint, _respond, _on_answer, _pending
    cdef bint _is_parked
    cdef Call _call
    cdef Job _job

    cpdef start(self, on_answer=*)
    cdef _decode(self, body, model)
    cpdef _submit(self, request)
    @cython.locals(reply=Reply)
    cpdef _on_done(self, Job job)
    cdef _answer(self, Job job)
    @cython.locals(reply=Reply)
    cpdef Reply _encode(self, Job job)
    cpdef _send(self, Reply reply)


@cython.locals(size_bytes=Py_ssize_t)
cdef Py_ssize_t _output_bytes(Job job) except -1
cdef bint _classifies(Job job) except -1
