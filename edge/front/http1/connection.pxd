cimport cython

from edge._native.http_parser cimport HeaderLines
from edge.core.call cimport Call, Reply
from edge.front.exchange cimport Exchange
from edge.front.http1.reader cimport HttpCall, Reader

cdef Py_ssize_t LARGE_BYTES, FIRST_READ_BYTES, _CALLS_PER_TURN
cdef object receive_now, send_now, write_reply


@cython.final
cdef class Connection:
    cdef object _keys, _known_generation
    cdef object _context, _server, _app, _areas, _known_host, _known_key, _work, _pipeline
    cdef object _transport, _is_closing, _on_reply, _unsent, _waiting, _writer, _cors
    cdef int _plain_fd
    cdef bytes _date_line
    cdef Py_ssize_t _calls_left_in_turn, _buffered_bytes, _large_bytes
    cdef bint _checks_host, _needs_key, _is_express, _logs_access, _is_surplus, _write_paused, _advancing
    cdef bint _may_have_queued, _has_replied
    cdef dict _status_lines
    cdef Reader _reader
    cdef HttpCall _call
    cdef double _now, _last_reply, _lingering_since, _send_by
    cdef readonly Py_ssize_t unsent_bytes

    @cython.locals(size_bytes=Py_ssize_t)
    cpdef _read_directly(self)
    @cython.locals(headers=HeaderLines)
    cpdef _check_head(self, HttpCall call)
    cpdef _accept(self, HttpCall call)
    @cython.locals(exchange=Exchange)
    cdef _begin(self, HttpCall call)
    @cython.locals(keep_alive=bint, is_head=bint, is_whole=bint, lines=bytes, size_bytes=Py_ssize_t)
    cpdef _respond(self, Call answered, Reply reply)
    cdef bint _send_large(self, HttpCall call, bytes head, Reply reply, bint keep_alive) except -1
    cpdef _finish(self, HttpCall call, int status, Py_ssize_t size_bytes, bint keep_alive)
    @cython.locals(sent_bytes=Py_ssize_t)
    cdef _write(self, bytes text)
    cdef _log(self, HttpCall call, int status, Py_ssize_t size_bytes)
