cimport cython

from edge._native.batcher cimport Job
from edge.serving.outcomes cimport Counters

ctypedef fused Timed:
    Job
    Counters


cpdef stages_of(Counters counters)
@cython.locals(rest_s=double)
cpdef stages_until(Job job, double now)
@cython.locals(before_s=double, after_s=double, copy_s=double)
cdef _measured(Timed times, double other_s)
