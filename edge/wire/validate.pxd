cimport cython

from edge.core.slots cimport InferRequest, Signature, Tensor


@cython.locals(inputs=list, tensor=Tensor)
cpdef list check_request(InferRequest request, Signature signature)
cdef _check_rows(list inputs, model, signature)
