cimport cython

from edge._native.batcher cimport Batcher, Job
from edge._native.clock cimport monotonic
from edge.core.slots cimport InferRequest, ModelFacts
from edge.serving.dispatch cimport Dispatcher
from edge.serving.outcomes cimport Counters, Outcomes

cdef object check_request


@cython.final
cdef class Deployment:
    cdef public object spec
    cdef readonly ModelFacts facts
    cdef readonly object max_output_bytes, quarantine, pool
    cdef readonly Counters counters
    cdef readonly bint has_answered
    cdef public bint has_loaded_worker
    cdef bint _has_quarantined
    cdef str _version
    cdef Batcher _batcher
    cdef Dispatcher _dispatcher
    cdef Outcomes _outcomes
    cdef object _padding, _timer, _memory, _levels, _default_policy, _prepare
    cdef double _timeout_s, _timer_at
    cdef Py_ssize_t _required_inputs

    @cython.locals(request=InferRequest, facts=ModelFacts, tensors=list, alone=cython.bint)
    @cython.locals(timeout_s=double, level_size=Py_ssize_t)
    cpdef admit(self, Job job)
    @cython.locals(timeout_s=double, limit_s=double)
    cdef Py_ssize_t _give_level(self, Job job, InferRequest request) except -1
    @cython.locals(job=Job, jobs=list, now=double, run_s=double, input_s=double, output_s=double)
    @cython.locals(before_s=double, after_s=double, rows=Py_ssize_t, number=Py_ssize_t)
    cpdef answered(self, worker, list batch, report, double received)
    @cython.locals(now=double)
    cpdef advance(self)
    cdef _expire(self, double now)
    cdef _wake_by(self, double when)
