cimport cython


@cython.final
cdef class TensorRunner:
    cdef object _session, _model, _binder, _layout, _check_values, _plans
    cdef double _last_finished
