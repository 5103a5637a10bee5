cimport cython

from edge._native.batcher cimport Job
from edge._native.clock cimport monotonic
from edge.core.call cimport Call, Endpoint, Reply
from edge.core.slots cimport InferRequest
from edge.front.context_slots cimport Context
from edge.front.encoding cimport classifies, encode, output_bytes
from edge.serving.router cimport Router
from edge.telemetry.tracing.recording cimport Recording
from edge.telemetry.tracing.tracer cimport Tracer

cdef object SharedInput, SharedOutput
cdef Py_ssize_t LARGE_BYTES


@cython.final
@cython.freelist(128)
cdef class Exchange:
    cdef Context _context
    cdef object _respond, _on_answer, _pending, _postponed, _large_body, _outputs, _transfer
    cdef public object on_partial
    cdef bint _is_parked
    cdef double _began, _decoded, _encoding_since
    cdef Recording _recording
    cdef Tracer _tracer
    cdef str _chosen
    cdef Router _engine
    cdef Endpoint _endpoint
    cdef Call _call
    cdef Job _job

    cpdef start(self, on_answer=*)
    cpdef Py_ssize_t shared_bytes(self) except -1
    cdef _decode(self, body, model)
    @cython.locals(job=Job)
    cpdef _submit(self, InferRequest request)
    @cython.locals(reply=Reply)
    cpdef _on_done(self, Job job)
    @cython.locals(size_bytes=Py_ssize_t)
    cdef _answer(self, Job job)
    @cython.locals(job=Job, now=double)
    cpdef _send(self, Reply reply)
    @cython.locals(began=double)
    cdef _report(self, Job job, error, double now)


cdef bint _names_regions(InferRequest request) except -1
