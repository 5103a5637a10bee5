cimport cython

from edge._native.sockets cimport receive_now
from edge.core.call cimport Call, Reply
from edge.front.exchange cimport Exchange
from edge.front.http1.reader cimport HttpCall, Reader
from edge.front.http1.sender cimport Sender

cdef Py_ssize_t LARGE_BYTES, FIRST_READ_BYTES, _CALLS_PER_TURN
cdef object write_reply


@cython.final
cdef class Connection:
    cdef object _context, _server, _app, _head_check, _work, _pipeline
    cdef object _transport, _is_closing, _on_reply, _waiting, _cors
    cdef int _plain_fd
    cdef bytes _date_line
    cdef Py_ssize_t _calls_left_in_turn
    cdef bint _is_express, _logs_access, _advancing, _has_replied
    cdef dict _status_lines
    cdef Reader _reader
    cdef Sender _sender
    cdef HttpCall _call
    cdef double _now, _last_reply, _lingering_since
    cdef readonly Py_ssize_t unsent_bytes

    @cython.locals(size_bytes=Py_ssize_t)
    cpdef _read_directly(self)
    cpdef _accept(self, HttpCall call)
    @cython.locals(exchange=Exchange)
    cdef _begin(self, HttpCall call)
    @cython.locals(keep_alive=bint, is_head=bint, is_whole=bint, lines=bytes, size_bytes=Py_ssize_t)
    cpdef _respond(self, Call answered, Reply reply)
    cpdef _finish(self, HttpCall call, int status, Py_ssize_t size_bytes, bint keep_alive)
    cdef _log(self, HttpCall call, int status, Py_ssize_t size_bytes)
