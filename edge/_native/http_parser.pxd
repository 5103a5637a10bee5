# What compiled modules use of native/http_parser.pyx. Cython looks for it by the module's name, so it is here.

cimport cython
from libc.stdint cimport int64_t, uint64_t


@cython.final
cdef class HeaderLines:
    cdef bytes text
    cdef uint64_t name_lengths  # a bit for each, modulo 64
    cdef public bytes made_up_id

    cpdef get(self, bytes name, default=*)
    cdef search(self, bytes name, default)


@cython.final
cdef class Parser:
    cdef readonly bytes method, url
    cdef readonly bint is_http_10, is_idle
    cdef public int64_t remaining_bytes
    cdef int state
    cdef bint has_length, is_chunked
    cdef uint64_t name_lengths
    cdef bytearray data
    cdef Py_ssize_t at, end, line_start, headers_start, text_size, text_room
    cdef char *text

    cpdef feed(self, bytearray data, Py_ssize_t size_bytes)
    cpdef next(self)
    cdef bint take_line(self) except -1
    cdef int read_request_line(self, const char *line, Py_ssize_t size) except -1
    cdef int read_header(self, const char *line, Py_ssize_t size) except -1
