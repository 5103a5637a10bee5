# As edge/core/slots.pxd, for what every exchange reads of its context.

cdef extern from *:
    """
    typedef struct { PyObject_HEAD PyObject *at[13]; } ContextSlots;
    """

    ctypedef class edge.front.context.Context [object ContextSlots, check_size error]:
        cdef object engine "at[9]", tracer "at[12]"
