cimport cython

from edge.core.call cimport Call, Reply


cpdef decode_request(body, header_length, model, version)

@cython.locals(are_binary=list, chunks=list, index=Py_ssize_t)
cpdef tuple encode_response(request, version, outputs, signature)
