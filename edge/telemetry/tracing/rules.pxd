cimport cython


@cython.final
cdef class Allowance:
    cdef public long long left


@cython.final
cdef class Rule:
    cdef readonly object sampling
    cdef readonly Allowance allowance
    cdef readonly bint is_on
    cdef double _rate, _until_next

    cpdef bint is_due(self) noexcept


@cython.final
cdef class Rules:
    cdef readonly bint is_on
    cdef object _config
    cdef Rule _default
    cdef dict _by_model, _own

    cpdef Rule of(self, model)
