cimport cython

cdef Py_ssize_t _BUFFER_BYTES, _MESSAGE_BYTES, _PART_BYTES


@cython.final
cdef class TraceBuffer:
    cdef readonly Py_ssize_t size_bytes
    cdef public Py_ssize_t dropped
    cdef object _wake, _traces

    @cython.locals(is_full=bint)
    cpdef bint admits(self) except -1
    @cython.locals(size_bytes=Py_ssize_t)
    cpdef add(self, trace, Py_ssize_t tensor_bytes)
    cpdef bint fills_a_message(self) except -1
