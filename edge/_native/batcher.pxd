# What the other compiled modules use of native/batcher.pyx. Cython looks for it by the module's name, so it is here.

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
    cdef public Py_ssize_t crashes, hangs, shortages, true_length
    cdef public bint done
    cdef public Py_ssize_t group  # jobs of different groups do not share a batch
    cdef public Job parent  # the job that it works for; None for a caller's own, the only kind that observers see
    cdef public bint is_counted  # false if it works for a job of the same model, which is counted in its place
    cdef public object on_partial  # takes each answer before the last, if its caller can have several
    cdef public Py_ssize_t level  # in the queue, once it has been admitted; 0 on a model with no levels
    cdef public bint delays  # at its deadline it goes behind the rest of its level, and does not expire
    cdef readonly Py_ssize_t rows, size_bytes
    cdef readonly list tensors
    cdef readonly Job whole
    cdef public bint is_held  # its reply is made after `on_done` returns, and it is recorded then
    cdef public object charge  # for the outputs of its parts, while it is being split
    cdef public object counters  # of the version that ran it, once one has
    cdef public double input_s, output_s, answered  # of that run
    cdef public double preprocess_s, postprocess_s  # a handler's parts of `input_s` and `output_s`
    cdef public double decode_s, encode_s  # of a caller's own job
    cdef public Py_ssize_t batch_rows, worker  # of that run; 0 and -1 before there has been one
    cdef public object trace  # a CallRecorder, if its request is traced

    cdef Py_ssize_t rank  # 0 is served first. Each level has two: the odd one is for its delayed jobs
    cdef double turn  # when it came to wait, for ordering within a rank
    cdef object waiting_in  # a Lane, a list of jobs to retry together, or None
    cdef Job ahead, behind  # in its Lane
    cdef Split split
    cdef Py_ssize_t part_index


@cython.final
cdef class Budget:
    cdef readonly Py_ssize_t requests, size_bytes, background_requests, background_bytes
    cdef Py_ssize_t max_requests, max_bytes

    cdef bint fits(self, Job job) noexcept
    cdef bint fits_background(self, Job job) noexcept
    cdef void count(self, Job job, int sign) noexcept


@cython.final
cdef class Lane:
    cdef object key
    cdef Job first, last
    cdef Py_ssize_t rows, row_limit
    cdef dict last_by_rank  # None where all of its jobs have one rank

    cdef int insert(self, Job job) except -1
    cdef int remove(self, Job job) except -1
    cdef double earliest_arrival(self) noexcept
    cdef bint starts_with_first_rank(self, Py_ssize_t row_limit) noexcept


@cython.final
cdef class Batcher:
    cdef readonly Py_ssize_t size, waiting
    cdef readonly double next_deadline  # no waiting job expires before this, though none need expire then
    cdef readonly double next_due  # after `take` gives None: when a partial batch will have waited long enough
    cdef readonly Budget own
    cdef Budget shared
    cdef dict lanes
    cdef dict waiting_by_level  # None on a model with no levels
    cdef object retries
    cdef double delay_s
    cdef frozenset preferred
    cdef Py_ssize_t largest_preferred, max_elements
    cdef bint splits

    cpdef bint add(self, Job job, list tensors, bint alone=*, Py_ssize_t level_size=*) except -1
    cpdef list take(self, double now, bint only_if_full=*, bint is_early=*)
    cpdef list all_waiting(self)
    cdef bint has_room(self, Job job, Py_ssize_t level_size) except -1
    cdef list next_retry(self)
    cdef Py_ssize_t due_rows(self, Lane lane, Job head, double now) except -2
    cdef Job cut_part(self, Lane lane, Job whole, double now)
    cdef int enter(self, Job job, key, Py_ssize_t row_limit) except -1
    cdef int leave(self, Job job) except -1
    cdef int start_waiting(self, Job job, place) except -1
    cdef int stop_waiting(self, Job job) except -1
    cdef int count_level(self, Job job, int sign) except -1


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
