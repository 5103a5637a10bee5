cimport cython


@cython.no_gc
cdef class Call:
    cdef public str model, version, id
    cdef public list chunks
    cdef public Py_ssize_t size_bytes
    cdef public bytes content_encoding, accept_encoding
    cdef public object headers, error, memo, charge
    cdef public double started

    cpdef header(self, bytes name)
    @cython.locals(chunks=list)
    cpdef take_body(self)


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Reply:
    cdef public int status
    cdef public bytes header_lines
    cdef public str version
    cdef public object chunks, error, pieces, charge
    cdef public double queue_s, run_s

    @cython.locals(total=Py_ssize_t)
    cpdef Py_ssize_t size_bytes(self) except -1


cdef class Endpoint:
    cdef readonly str method

    cpdef decode(self, Call call, body, model)
    cpdef Reply encode(self, Call call, outcome)
    cpdef bint needs_model(self, Call call) except -1
