cimport cython

from edge._native.http_parser cimport HeaderLines, Parser
from edge.core.call cimport Call

cdef Py_ssize_t LARGE_BYTES


@cython.no_gc
cdef class HttpCall(Call):
    cdef readonly bytes method, request_id
    cdef readonly object target, endpoint
    cdef readonly bint keep_alive, has_connection_header, is_http_10

    @cython.locals(lines=HeaderLines)
    cpdef header(self, bytes name)


@cython.final
cdef class Reader:
    cdef object _server, _routes, _check_head, _invite, _accept, _next_request_id, _bodies, _target, _endpoint
    cdef bytearray _buffer
    cdef object _first_buffer, _unfilled, _charge
    cdef Py_ssize_t _max_input_bytes, _counted_bytes
    cdef bytes _method, _url
    cdef str _model, _version
    cdef Parser _parser
    cdef HttpCall _call
    cdef double began
    cdef bint gave_up

    cdef next_buffer(self)
    cdef take(self, Py_ssize_t size_bytes)
    cdef _await_more(self, Parser parser, Py_ssize_t size_bytes)
    cdef _receive_directly(self, Parser parser)
    cdef _fill(self, Parser parser, Py_ssize_t size_bytes)
    cdef HttpCall _new_call(self, HeaderLines headers)
    cdef _begin_call(self, Parser parser, HeaderLines headers)
    cdef _add_to_body(self, chunk, Py_ssize_t size_bytes)
    cdef _end_call(self)
    @cython.locals(call=HttpCall)
    cdef _give_up(self, error)
