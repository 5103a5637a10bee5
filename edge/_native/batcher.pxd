# What the other native modules use of native/batcher.pyx. Cython looks for it by the module's name, so it is here.

cimport cython


@cython.final
cdef class Split:
    cdef Py_ssize_t rows_cut, rows_answered
    cdef list offsets  # where the next part begins in each tensor
    cdef list answers  # the outputs of each part
    cdef list row_shapes  # of each output, without the first axis


@cython.final
cdef class Job:
    cdef readonly object request
    cdef readonly double arrived
    cdef public object on_done, owner, error, facts
    cdef public str version
    cdef public list outputs
    cdef public double deadline, queue_s, run_s
    cdef public Py_ssize_t crashes, hangs, true_length
    cdef readonly bint done
    cdef readonly Py_ssize_t rows
    cdef readonly list tensors
    cdef readonly Job whole
    cdef public bint is_held  # its reply is made after `on_done` returns, and it is recorded then
    cdef readonly object counters  # of the version that ran it, once one has

    cdef double input_s, output_s, answered  # of that run
    cdef Py_ssize_t size_bytes
    cdef double turn  # when it came to wait, for ordering
    cdef object waiting_in  # a Lane, a list of jobs to retry together, or None
    cdef Split split
    cdef Py_ssize_t part_index


@cython.final
cdef class Buffer:
    cdef Py_buffer view
    cdef char *start
    cdef Py_ssize_t size


cdef Buffer borrow(data, int flags=*)

cdef Py_ssize_t end_of(const char *data, Py_ssize_t at, Py_ssize_t limit, Py_ssize_t elements,
                       Py_ssize_t item_bytes) except -1


cdef inline bint is_wanted(Job job) noexcept:
    if job.whole is None:
        return not job.done
    return not job.whole.done and job.split is job.whole.split
