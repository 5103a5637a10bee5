cimport cython

from edge.core.call cimport Call

cdef Py_ssize_t LARGE_BYTES, _MAX_HEAD_BYTES
cdef object add_header


@cython.final
cdef class HttpCall(Call):
    cdef readonly bytes method, request_id
    cdef readonly object target
    cdef bint keep_alive


@cython.final
cdef class Reader:
    cdef object _server, _find_target, _judge, _invite, _accept, _next_request_id, _bodies, _parser, _direct
    cdef Py_ssize_t _max_input_bytes, _harmless_length_digits, _head_bytes, _swallowed_bytes
    cdef bytes _url
    cdef dict _headers
    cdef HttpCall _call
    cdef double began, last_heard
    cdef bint gave_up

    cdef feed(self, data)
    cpdef on_url(self, bytes url)
    cpdef on_header(self, bytes name, bytes value)
    cdef HttpCall _new_call(self, bytes method, target, dict headers)
    @cython.locals(call=HttpCall)
    cdef _give_up(self, error)
