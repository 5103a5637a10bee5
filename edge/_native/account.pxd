# What the other compiled modules use of native/account.pyx.

cimport cython

cdef enum:
    LARGE_BYTES = 64 * 1024


@cython.final
cdef class Account:
    cdef readonly Py_ssize_t limit_bytes, held_bytes, body_bytes
    cdef public Py_ssize_t process_bytes, kept_bytes, spare_bytes, refusals

    cpdef Py_ssize_t free_bytes(self, bint is_large=*) noexcept
    cpdef bint has_room(self, Py_ssize_t size_bytes) noexcept


@cython.final
cdef class Charge:
    cdef Account account
    cdef readonly Py_ssize_t size_bytes
    cdef bint is_body

    cpdef void set(self, Py_ssize_t size_bytes) noexcept
    cpdef take(self, Py_ssize_t size_bytes, str what)
