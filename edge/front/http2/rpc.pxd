cimport cython

from edge._native.account cimport Charge
from edge.core.call cimport Call, Reply
from edge.front.exchange cimport Exchange

cdef Py_ssize_t LARGE_BYTES, MAX_HEADER_BYTES, _TINY_BYTES, _MANY_BYTES


@cython.final
cdef class Method:
    cdef readonly str name, key
    cdef readonly object kind, action
    cdef readonly bint is_streamed


@cython.final
cdef class OpenRpcs:
    cdef readonly object context, loop, start_task, least_rate
    cdef readonly Charge unread
    cdef public dict methods
    cdef public bint is_closing
    cdef public Py_ssize_t streamed_count
    cdef readonly bint needs_key, logs_access
    cdef readonly Py_ssize_t open_count, unsent_bytes, max_calls, max_input_bytes

    @cython.locals(headers=dict, method=Method, rpc=Rpc, is_grpc=bint)
    cpdef open(self, str client, bint is_surplus, stream)


cdef class Rpc:
    cdef readonly OpenRpcs open_rpcs
    cdef readonly object stream
    cdef readonly Method method
    cdef readonly Call call
    cdef public Py_ssize_t taken_bytes, partial_bytes, parked_bytes, max_message_bytes
    cdef public bint awaits_message
    cdef object _client, _deadline
    cdef Py_ssize_t _reserved_bytes, _counted_bytes, _unread_bytes, _moved_bytes, _waited_bytes
    cdef double _moved_at

    cpdef take(self, bytes message, bytes encoding)
    @cython.locals(open_rpcs=OpenRpcs, key=str)
    cpdef start(self, bint is_surplus)
    cpdef on_prefix(self, Py_ssize_t size_bytes)
    cpdef on_partial(self, Py_ssize_t size_bytes)
    cpdef on_message(self, bytes message, int flags)
    cpdef finish(self, error)
    cpdef hold(self, Py_ssize_t partial_bytes)
    cpdef hold_taken(self, Py_ssize_t size_bytes)
    @cython.locals(size_bytes=Py_ssize_t, unread=Charge)
    cpdef count_unsent(self)
    cpdef log(self, Call call, error)
    cdef _unreserve(self)
    cdef _release(self)


cdef class UnaryInfer(Rpc):
    cdef Exchange _exchange
    cdef bint _has_begun

    cpdef take(self, bytes message, bytes encoding)
    @cython.locals(exchange=Exchange)
    cdef _begin(self)
    cpdef _respond(self, Call call, Reply reply)
