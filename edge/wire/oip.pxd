cimport cython

from edge._native.batcher cimport Job
from edge.core.call cimport Call, Endpoint, Reply
from edge.core.slots cimport InferRequest, ModelFacts
from edge.wire.schema_slots cimport InferenceRequest

cdef object read_envelope, read_tensors, write_response, _REQUEST, _LENGTH_HEADER, _JSON_TYPE


cdef class InferEndpoint(Endpoint):
    cpdef decode(self, Call call, body, model)
    @cython.locals(job=Job, facts=ModelFacts)
    cpdef Reply encode(self, Call call, outcome)
    cpdef bint needs_model(self, Call call) except -1


@cython.locals(envelope=InferenceRequest, request=InferRequest)
cpdef decode_request(body, header_length, model, version)

@cython.locals(chunks=list, index=Py_ssize_t)
cpdef tuple encode_response(InferRequest request, version, list outputs, signature)
