cimport cython

from edge.core.call cimport Call, Reply


cpdef decode_request(body, header_length, model, version)

@cython.locals(entries=list, binary=list)
cpdef tuple encode_response(request, version, outputs, signature)
