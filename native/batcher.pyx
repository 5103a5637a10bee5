"""The dynamic batcher: admission and ordering.

It is a synchronous state machine with no threads, no I/O and no clock: each call that needs the time is given it.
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


@cython.final
cdef class Budget:
    """Bounds on waiting requests: one for each model, and one that all models share."""

    def __init__(self, Py_ssize_t max_requests, Py_ssize_t max_bytes):
        self.max_requests = max_requests
        self.max_bytes = max_bytes

    cdef bint fits(self, Job job) noexcept:
        return self.requests < self.max_requests and self.size_bytes + job.size_bytes <= self.max_bytes

    cdef void count(self, Job job, int sign) noexcept:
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
        self.true_length = -1
        self.is_counted = True

    @property
    def wanted(self):
        return is_wanted(self)


@cython.final
cdef class Split:
    """How far a large request has got. Parts are cut only as they run, so a million rows cost no million jobs."""


@cython.final
@cython.freelist(8)
cdef class Lane:
    """The jobs that can share a batch, oldest first, as a list linked through the jobs."""

    cdef void append(self, Job job) noexcept:
        if self.last is None:
            self.first = job
        else:
            self.last.behind = job
        job.ahead, self.last = self.last, job
        self.rows += job.rows

    cdef void remove(self, Job job) noexcept:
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

    def __init__(self, Budget own not None, Budget shared not None, double delay_s=0, preferred=()):
        self.own = own
        self.shared = shared
        self.delay_s = delay_s
        self.preferred = frozenset(preferred)
        self.largest_preferred = max(self.preferred, default=0)
        self.lanes = {}
        self.retries = deque()
        self.next_deadline = self.next_due = INFINITY

    def configure(self, Py_ssize_t size, bint splits=False, Py_ssize_t max_elements=0):
        """Size 0 takes effect on waiting jobs too. Any other size is for an empty batcher."""
        self.size = size
        self.splits = splits
        self.max_elements = max_elements

    cpdef bint add(self, Job job, list tensors, bint alone=False) except -1:
        """Queues a job, or returns False if there is no room.

        An empty queue always has room, so no request is too large to be served and no model starves the others.
        """
        cdef tuple shape
        cdef Tensor tensor
        key = None  # the shape of one row of each tensor
        cdef Py_ssize_t size_bytes = 0, rows = -1
        alone = alone or not self.size
        for tensor in tensors:
            size_bytes += len(tensor.data)
            shape = tensor.shape
            if not shape or (rows >= 0 and shape[0] != rows):
                alone = True
            else:
                rows = shape[0]
                key = shape[1:] if key is None else (key, shape[1:])
        job.size_bytes = size_bytes
        if self.waiting and not (self.own.fits(job) and self.shared.fits(job)):
            return False
        job.tensors = tensors
        # Empty tensors can claim any count of rows at no cost to the caller.
        if not 0 <= rows <= size_bytes:
            rows = 0
        job.rows = rows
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
        elif self.splits:
            self.enter(job, (SPLIT, row_limit), row_limit)
        else:
            self.enter(job, ALONE, 0)
        return True

    cpdef list take(self, double now, bint only_if_full=False):
        """The next batch that is due, or None. Call `expire` first."""
        cdef Lane lane, oldest = None
        cdef Job job, head = None
        cdef list batch
        cdef Py_ssize_t rows = 0, due_rows, row_limit = 0
        self.next_due = INFINITY
        if only_if_full and self.retries:
            return None
        while self.retries:
            batch = self.retries.popleft()
            for job in batch:
                self.stop_waiting(job)
                job.queue_s = now - job.arrived
            batch = [job for job in batch if is_wanted(job)]
            if batch:
                return batch
        for lane in self.lanes.values():
            job = lane.first
            if head is None or job.turn < head.turn:
                due_rows = self.due_rows(lane, job, now)
                if due_rows >= 0:
                    oldest, head, row_limit = lane, job, due_rows
        if oldest is None or (only_if_full and self.size and oldest.rows < oldest.row_limit):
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
        """Puts jobs that were taken back at the head, to run in this order and in just these batches."""
        cdef Job job
        cdef list batch
        for jobs in reversed(batches):
            batch = [job for job in jobs if is_wanted(job)]
            for job in batch:
                self.start_waiting(job, batch)
            if batch:
                self.retries.appendleft(batch)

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
        """Removes and returns the waiting jobs whose deadline has come."""
        cdef Job job
        cdef list expired = []
        if now < self.next_deadline:
            return expired
        self.next_deadline = INFINITY
        for job in self.all_waiting():
            if job.deadline <= now:
                self.leave(job)
                expired.append(job)
            else:
                self.next_deadline = min(self.next_deadline, job.deadline)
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

    cdef Py_ssize_t due_rows(self, Lane lane, Job head, double now) except -2:
        """Most rows to take from this lane now: 0 for its first job alone, -1 while it may still wait."""
        cdef Job job = head
        cdef Py_ssize_t rows = 0, best = -1
        if not self.size:
            return 0
        if lane.rows >= lane.row_limit or now >= head.arrived + self.delay_s:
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
        self.next_due = min(self.next_due, head.arrived + self.delay_s)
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
        part.part_index = len(split.answers)
        part.rows = min(lane.row_limit, whole.rows - split.rows_cut)
        part.tensors = []
        cdef Buffer data
        for index, tensor in enumerate(whole.tensors):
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
            lane.append(whole)
        return part

    cdef int enter(self, Job job, key, Py_ssize_t row_limit) except -1:
        cdef Lane lane = self.lanes.get(key)
        if lane is None:
            lane = self.lanes[key] = Lane.__new__(Lane)
            lane.key, lane.row_limit = key, row_limit
        lane.append(job)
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

    cdef void start_waiting(self, Job job, place) noexcept:
        job.waiting_in = place
        self.waiting += 1
        self.own.count(job, 1)
        self.shared.count(job, 1)
        self.next_deadline = min(self.next_deadline, job.deadline)

    cdef void stop_waiting(self, Job job) noexcept:
        job.waiting_in = None
        self.waiting -= 1
        self.own.count(job, -1)
        self.shared.count(job, -1)
