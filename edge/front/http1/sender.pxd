cimport cython

from edge._native.sockets cimport send_now
from edge.core.call cimport Reply


@cython.final
cdef class Sender:
    cdef object _server, _context, _transport, _is_closing, _unsent, _writer
    cdef int _plain_fd
    cdef bint _may_have_queued
    cdef Py_ssize_t _large_bytes
    cdef readonly bint is_paused
    cdef readonly Py_ssize_t unsent_bytes, buffered_bytes
    cdef readonly double send_by

    @cython.locals(sent_bytes=Py_ssize_t)
    cpdef write(self, bytes text)
    cpdef begin_large(self, bytes head, Reply reply)
