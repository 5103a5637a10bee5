cimport cython

cdef object getrandbits


@cython.locals(spans=list, call_ids=dict, facts=dict)
cpdef list spans_of(trace, epoch_ns)
cdef _new_id()
