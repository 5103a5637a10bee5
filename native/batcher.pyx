"""The dynamic batcher: admission and ordering.

It is a synchronous state machine with no threads, no I/O and no clock: each call that needs the time is given it.

Jobs are served by level, 1 first, and then by arrival. Lower levels fill up a higher one's batch. Background jobs come
last of all, have room of their own, and share a batch only with each other.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport INFINITY
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

# Without this, the build would not see that a change to batcher.pxd outdates this module.
cimport edge._native.batcher
from edge.core.slots cimport Tensor

from collections import deque
from math import prod

import edge.core.tensors

cdef dict ITEM_BYTES = edge.core.tensors.ITEM_BYTES
cdef object ALONE = "alone", SPLIT = "split"
cdef Py_ssize_t BACKGROUND = <Py_ssize_t>1 << 61
#: The `Job.level` of background work. Every other level is a smaller number.
BACKGROUND_LEVEL = BACKGROUND


cdef inline Py_ssize_t share_of(Py_ssize_t limit, Py_ssize_t level) noexcept:
    """How far a level may fill a bound: 1, 3/4, 2/3 and so on. So each leaves room for those above it."""
    return limit if level <= 1 else limit - limit // 2 + limit // 2 // level


@cython.final
cdef class Budget:
    """Bounds on waiting requests: one for each model, and one that all models share."""

    def __init__(self, Py_ssize_t max_requests, Py_ssize_t max_bytes):
        self.max_requests = max_requests
        self.max_bytes = max_bytes

    cdef bint fits(self, Job job) noexcept:
        return (self.requests < share_of(self.max_requests, job.level)
                and self.size_bytes + job.size_bytes <= share_of(self.max_bytes, job.level))

    cdef bint fits_background(self, Job job) noexcept:
        return (self.background_requests < self.max_requests
                and self.background_bytes + job.size_bytes <= self.max_bytes // 4)

    cdef void count(self, Job job, int sign) noexcept:
        if job.level == BACKGROUND:
            self.background_requests += sign
            self.background_bytes += sign * job.size_bytes
        else:
            self.requests += sign
            self.size_bytes += sign * job.size_bytes


@cython.final
@cython.freelist(128)
cdef class Job:
    """One request on its way through a model, and then its outcome; or some rows of a request that is being split."""

    def __init__(self, request, on_done, double arrived):
        self.request = request
        self.on_done = on_done
        self.arrived = arrived
        self.deadline = INFINITY
        self.version = ""
        self.outputs = []
        self.true_length = self.worker = -1
        self.is_counted = True

    @property
    def wanted(self):
        return is_wanted(self)

    def take_times(self, Job part not None):
        """Takes the times and the batch of the job that did its work."""
        self.queue_s, self.input_s, self.run_s, self.output_s = part.queue_s, part.input_s, part.run_s, part.output_s
        self.preprocess_s, self.postprocess_s = part.preprocess_s, part.postprocess_s
        self.batch_rows, self.worker = part.batch_rows, part.worker


@cython.final
cdef class Split:
    """How far a large request has got. Parts are cut only as they run, so a million rows cost no million jobs."""


@cython.final
@cython.freelist(8)
cdef class Lane:
    """The jobs that can share a batch, by rank and then oldest first, as a list linked through the jobs."""

    cdef int insert(self, Job job) except -1:
        cdef Job ahead = self.last
        cdef Py_ssize_t rank, nearest = -1
        if self.last_by_rank is not None:
            if ahead is not None and ahead.rank > job.rank:
                for rank in self.last_by_rank:
                    if nearest < rank <= job.rank:
                        nearest = rank
                ahead = self.last_by_rank.get(nearest)
            self.last_by_rank[job.rank] = job
        job.ahead = ahead
        if ahead is None:
            job.behind, self.first = self.first, job
        else:
            job.behind, ahead.behind = ahead.behind, job
        if job.behind is None:
            self.last = job
        else:
            job.behind.ahead = job
        self.rows += job.rows
        return 0

    cdef int remove(self, Job job) except -1:
        if self.last_by_rank is not None and (job.behind is None or job.behind.rank != job.rank):
            if job.ahead is not None and job.ahead.rank == job.rank:
                self.last_by_rank[job.rank] = job.ahead
            else:
                del self.last_by_rank[job.rank]
        if job.ahead is None:
            self.first = job.behind
        else:
            job.ahead.behind = job.behind
        if job.behind is None:
            self.last = job.ahead
        else:
            job.behind.ahead = job.ahead
        job.ahead = job.behind = None
        self.rows -= job.rows
        return 0

    cdef double earliest_arrival(self) noexcept:
        """For a lane that holds less than a batch, because it may look at every job."""
        cdef Job job = self.first
        cdef double earliest = job.arrived
        while self.last_by_rank is not None and job is not None:
            earliest = min(earliest, job.arrived)
            job = job.behind
        return earliest

    cdef bint starts_with_first_rank(self, Py_ssize_t row_limit) noexcept:
        """Whether no later arrival could overtake any job of its next batch."""
        cdef Job job = self.first
        cdef Py_ssize_t rows = 0
        while self.last.rank and job is not None:
            rows += job.rows
            if job is not self.first and (rows > row_limit or not row_limit):
                break
            if job.rank:
                return False
            job = job.behind
        return True


@cython.final
cdef class Buffer:
    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef Buffer borrow(data, int flags=PyBUF_SIMPLE):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    PyObject_GetBuffer(data, &buffer.view, flags)
    buffer.start = <char *>buffer.view.buf
    buffer.size = buffer.view.len
    return buffer


cdef Py_ssize_t end_of(const char *data, Py_ssize_t at, Py_ssize_t limit, Py_ssize_t elements,
                       Py_ssize_t item_bytes) except -1:
    """Where this many elements end, if they begin at `at`. They must end by `limit`."""
    cdef uint32_t length
    if item_bytes:
        if elements > (limit - at) // item_bytes:
            raise ValueError("a tensor is shorter than its shape")
        return at + elements * item_bytes
    for _ in range(elements):
        if limit - at < 4:
            raise ValueError("a tensor is shorter than its shape")
        memcpy(&length, data + at, 4)
        at += 4 + <Py_ssize_t>length
    if at > limit:
        raise ValueError("a string runs past its tensor")
    return at


@cython.final
cdef class Batcher:
    """The queue of one model, which it gives out in batches."""

    def __init__(self, Budget own not None, Budget shared not None, double delay_s=0, preferred=(),
                 bint has_levels=False):
        self.own = own
        self.shared = shared
        self.delay_s = delay_s
        self.preferred = frozenset(preferred)
        self.largest_preferred = max(self.preferred, default=0)
        self.lanes = {}
        self.waiting_by_level = {} if has_levels else None
        self.retries = deque()
        self.next_deadline = self.next_due = INFINITY

    def configure(self, Py_ssize_t size, bint splits=False, Py_ssize_t max_elements=0):
        """Size 0 takes effect on waiting jobs too. Any other size is for an empty batcher."""
        self.size = size
        self.splits = splits
        self.max_elements = max_elements

    cpdef bint add(self, Job job, list tensors, bint alone=False, Py_ssize_t level_size=0) except -1:
        """Queues a job at its `level`, or returns False if there is no room.

        With levels, each has a count of its own in place of the model's: at most `level_size`.
        """
        cdef tuple shape
        cdef Tensor tensor
        key = None  # the shape of one row of each tensor
        cdef Py_ssize_t size_bytes = 0, rows = -1
        alone = alone or not self.size
        for tensor in tensors:
            size_bytes += len(tensor.data)
            shape = tensor.shape
            if not shape:
                # All rows of a batch share a scalar, so only jobs that agree on it can be batched.
                key = (key, bytes(tensor.data))
            elif rows >= 0 and shape[0] != rows:
                alone = True
            else:
                rows = shape[0]
                key = shape[1:] if key is None else (key, shape[1:])
        if job.group:
            key = (key, job.group)
        job.size_bytes = size_bytes
        if self.waiting and not self.has_room(job, level_size):
            return False
        job.tensors = tensors
        # Empty tensors can claim any count of rows at no cost to the caller.
        if not 0 <= rows <= size_bytes:
            rows = 0
        job.rows = rows
        job.rank = 2 * (job.level - 1) if job.level else 0
        job.turn = job.arrived
        job.split = None

        cdef Py_ssize_t row_limit = self.size
        if self.max_elements and rows and not alone:
            for tensor in tensors:
                row_limit = max(1, min(row_limit, self.max_elements // max(1, prod(tensor.shape[1:]))))
        if alone or not rows:
            self.enter(job, ALONE, 0)
        elif rows <= row_limit:
            self.enter(job, key, row_limit)
        elif self.splits or job.rank:
            self.enter(job, (SPLIT, row_limit), row_limit)
        else:
            self.enter(job, ALONE, 0)
        return True

    cpdef list take(self, double now, bint only_if_full=False, bint is_early=False):
        """The next batch that is due, or None. Call `expire` first.

        One that `is_early` will wait behind another, where nothing can overtake it. So it is only of the first level.
        """
        cdef Lane lane, oldest = None
        cdef Job job, head = None
        cdef list batch = self.next_retry() if self.retries else None
        cdef Py_ssize_t rows = 0, due_rows, row_limit = 0
        self.next_due = INFINITY
        for lane in self.lanes.values():
            job = lane.first
            if head is None or job.rank < head.rank or (job.rank == head.rank and job.turn < head.turn):
                due_rows = self.due_rows(lane, job, now)
                if due_rows >= 0:
                    oldest, head, row_limit = lane, job, due_rows
        if batch is not None and (head is None or (<Job>batch[0]).rank <= head.rank):
            if only_if_full or (is_early and (<Job>batch[-1]).rank):
                return None
            for job in self.retries.popleft():
                self.stop_waiting(job)
                job.queue_s = now - job.arrived
            return batch
        if oldest is None or (only_if_full and self.size and oldest.rows < oldest.row_limit):
            return None
        if is_early and not oldest.starts_with_first_rank(row_limit):
            return None
        if not self.size:
            head.split = None
        elif head.rows > row_limit > 0:
            return [self.cut_part(oldest, head, now)]
        batch = []
        while oldest.first is not None:
            job = oldest.first
            rows += job.rows
            if batch and (rows > row_limit or not row_limit):
                break
            self.leave(job)
            job.queue_s = now - job.arrived
            batch.append(job)
        return batch

    def retry(self, list batches not None):
        """Puts jobs that were taken back at their level's head, to run in this order and in just these batches."""
        cdef Job job
        cdef list batch, other
        cdef Py_ssize_t index
        for jobs in reversed(batches):
            batch = [job for job in jobs if is_wanted(job)]
            for job in batch:
                self.start_waiting(job, batch)
            if batch:
                index = 0
                for other in self.retries:
                    if other and (<Job>other[0]).rank >= (<Job>batch[0]).rank:
                        break
                    index += 1
                self.retries.insert(index, batch)

    def unsplit(self, Job job not None):
        """After `configure(0)`: has the request that this job is, or is part of, run whole and alone."""
        if not is_wanted(job):
            return
        if job.whole is not None:
            job = job.whole
            job.split = None
        if job.waiting_in is None:
            self.retry([[job]])

    def fail(self, Job job not None, error):
        """Ends a job wherever it is. Returns the request's own job, or None if that had already ended."""
        if not is_wanted(job):
            return None
        if job.whole is not None:
            job = job.whole
        self.leave(job)
        job.done = True
        job.error = error
        job.outputs = []
        job.tensors = job.split = job.charge = None
        return job

    def withdraw(self, Job job not None):
        """Ends a job with no outcome, if nothing of it has run. Returns whether it did."""
        if type(job.waiting_in) is not Lane or job.split is not None:
            return False
        self.leave(job)
        job.done = True
        job.tensors = job.on_done = None
        return True

    def expire(self, double now):
        """Removes and returns the waiting jobs whose deadline has come. One that `delays` is moved instead."""
        cdef Job job
        cdef Lane lane
        cdef list expired = []
        if now < self.next_deadline:
            return expired
        self.next_deadline = INFINITY
        for job in self.all_waiting():
            if job.deadline > now:
                self.next_deadline = min(self.next_deadline, job.deadline)
            elif not job.delays:
                self.leave(job)
                expired.append(job)
            else:
                job.deadline = INFINITY
                if type(job.waiting_in) is Lane:
                    lane = job.waiting_in
                    lane.remove(job)
                    job.rank |= 1
                    lane.insert(job)
        return expired

    def drain(self):
        """Removes and returns every waiting request, oldest first, to be failed or added again."""
        cdef Job job
        cdef dict requests = {}
        for job in self.all_waiting():
            self.leave(job)
            if is_wanted(job):
                job = job.whole or job
                job.split = None
                requests[job] = job.arrived
        return sorted(requests, key=requests.get)

    cpdef list all_waiting(self):
        cdef Lane lane
        cdef Job job
        cdef list jobs = [job for batch in self.retries for job in batch]
        for lane in self.lanes.values():
            job = lane.first
            while job is not None:
                jobs.append(job)
                job = job.behind
        return jobs

    cdef bint has_room(self, Job job, Py_ssize_t level_size) except -1:
        """An empty queue always has, so no request is too large to be served and no model starves the others.

        Background work is a queue of its own for this, and so is the first level.
        """
        cdef Budget own = self.own
        if job.level == BACKGROUND:
            return not own.background_requests or (own.fits_background(job) and self.shared.fits_background(job))
        if not own.requests:
            return True
        if self.waiting_by_level is None:
            return own.fits(job) and self.shared.fits(job)
        cdef Py_ssize_t waiting = self.waiting_by_level.get(job.level, 0)
        if not waiting and job.level <= 1:
            return True
        return (waiting < level_size and self.shared.fits(job)
                and own.size_bytes + job.size_bytes <= share_of(own.max_bytes, job.level))

    cdef list next_retry(self):
        """The first batch to retry that is still wanted, which stays where it is; or None."""
        cdef Job job
        cdef list batch
        while self.retries:
            batch = self.retries[0]
            for job in batch[:]:
                if not is_wanted(job):
                    self.leave(job)
            if batch:
                return batch
            self.retries.popleft()
        return None

    cdef Py_ssize_t due_rows(self, Lane lane, Job head, double now) except -2:
        """Most rows to take from this lane now: 0 for its first job alone, -1 while it may still wait."""
        cdef Job job = head
        cdef Py_ssize_t rows = 0, best = -1
        if not self.size:
            return 0
        if lane.rows >= lane.row_limit or now >= head.arrived + self.delay_s:
            return lane.row_limit
        cdef double due = lane.earliest_arrival() + self.delay_s
        if now >= due:
            return lane.row_limit
        if self.preferred:
            while job is not None:
                rows += job.rows
                if rows in self.preferred:
                    best = rows
                job = job.behind
            # The largest size has been passed over, so no later arrival could complete it.
            if best < self.largest_preferred < rows:
                return lane.row_limit
        self.next_due = min(self.next_due, due)
        return best

    cdef Job cut_part(self, Lane lane, Job whole, double now):
        cdef Split split = whole.split
        if split is None:
            split = whole.split = Split()
            split.offsets = [0] * len(whole.tensors)
            split.answers = []
            whole.queue_s = now - whole.arrived
        cdef Job part = Job(whole.request, None, whole.arrived)
        part.whole, part.split, part.facts = whole, split, whole.facts
        part.level, part.rank = whole.level, whole.rank
        part.part_index = len(split.answers)
        part.rows = min(lane.row_limit, whole.rows - split.rows_cut)
        part.tensors = []
        cdef Buffer data
        for index, tensor in enumerate(whole.tensors):
            if not tensor.shape:
                part.tensors.append(tensor)
                continue
            data = borrow(tensor.data)
            shape = (part.rows, *tensor.shape[1:])
            start = split.offsets[index]
            end = split.offsets[index] = end_of(data.start, start, data.size, prod(shape), ITEM_BYTES[tensor.datatype])
            part.tensors.append(Tensor(tensor.name, tensor.datatype, shape, memoryview(tensor.data)[start:end]))
            part.size_bytes += end - start
        split.answers.append(None)
        split.rows_cut += part.rows
        # Its wait is over, but each further part queues behind what has arrived meanwhile.
        whole.deadline = INFINITY
        whole.turn = now
        if split.rows_cut == whole.rows:
            self.leave(whole)
        else:
            lane.remove(whole)
            lane.insert(whole)
        return part

    cdef int enter(self, Job job, key, Py_ssize_t row_limit) except -1:
        if job.level == BACKGROUND:
            key = (None, key, None)
        cdef Lane lane = self.lanes.get(key)
        if lane is None:
            lane = self.lanes[key] = Lane.__new__(Lane)
            lane.key, lane.row_limit = key, row_limit
            if self.waiting_by_level is not None:
                lane.last_by_rank = {}
        lane.insert(job)
        self.start_waiting(job, lane)
        return 0

    cdef int leave(self, Job job) except -1:
        cdef Lane lane
        if job.waiting_in is None:
            return 0
        if type(job.waiting_in) is Lane:
            lane = job.waiting_in
            lane.remove(job)
            if lane.first is None:
                del self.lanes[lane.key]
        else:
            job.waiting_in.remove(job)
        self.stop_waiting(job)
        return 0

    cdef int start_waiting(self, Job job, place) except -1:
        job.waiting_in = place
        self.waiting += 1
        self.own.count(job, 1)
        self.shared.count(job, 1)
        self.next_deadline = min(self.next_deadline, job.deadline)
        return 0 if self.waiting_by_level is None else self.count_level(job, 1)

    cdef int stop_waiting(self, Job job) except -1:
        job.waiting_in = None
        self.waiting -= 1
        self.own.count(job, -1)
        self.shared.count(job, -1)
        return 0 if self.waiting_by_level is None else self.count_level(job, -1)

    cdef int count_level(self, Job job, int sign) except -1:
        cdef Py_ssize_t count = self.waiting_by_level.pop(job.level, 0) + sign
        if count:
            self.waiting_by_level[job.level] = count
        return 0
