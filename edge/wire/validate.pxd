cimport cython


@cython.locals(inputs=list)
cpdef list check_request(request, signature)
cdef _check_rows(list inputs, model, signature)
