cimport cython

from edge._native.batcher cimport Job
from edge.core.call cimport Call, Endpoint, Reply
from edge.core.slots cimport InferRequest, ModelFacts, Tensor
from edge.wire.schema_slots cimport InferenceRequest

cdef object read_envelope, read_tensors, write_response, _USUAL_REQUEST, _LENGTH_HEADER, _JSON_TYPE
cdef Py_ssize_t WHOLE_BYTES


cdef class InferEndpoint(Endpoint):
    cpdef decode(self, Call call, body, model)
    @cython.locals(job=Job, facts=ModelFacts)
    cpdef Reply encode(self, Call call, outcome)
    cpdef bint needs_model(self, Call call) except -1


@cython.locals(envelope=InferenceRequest, request=InferRequest)
cpdef decode_request(body, header_length, model, version)

cdef tuple _chosen_outputs(InferRequest request, list outputs, signature)

@cython.locals(size_bytes=Py_ssize_t, index=Py_ssize_t, tensor=Tensor)
cdef Py_ssize_t _text_bytes(list outputs, are_binary) except -1

@cython.locals(chunks=list, index=Py_ssize_t)
cdef tuple _write_whole(InferRequest request, version, list outputs, are_binary)
