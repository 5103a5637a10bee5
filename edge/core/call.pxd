cimport cython


cdef class Call:
    cdef public dict headers
    cdef public str model, version, id
    cdef public list chunks
    cdef public Py_ssize_t size_bytes, held_bytes
    cdef public bytes content_encoding, accept_encoding
    cdef public object error, memo
    cdef public double started

    cpdef take_body(self)


@cython.final
cdef class Reply:
    cdef public int status
    cdef public bytes header_lines
    cdef public object chunks, error
    cdef public double queue_s, run_s

    @cython.locals(total=Py_ssize_t)
    cpdef Py_ssize_t size_bytes(self) except -1
