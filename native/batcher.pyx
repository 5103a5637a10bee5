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

from collections import deque
from math import prod

import edge.core.tensors

cdef dict ITEM_BYTES = edge.core.tensors.ITEM_BYTES
cdef object Tensor = edge.core.tensors.Tensor
cdef object ALONE = "alone", SPLIT = "split"


@cython.final
cdef class Budget:
    """Bounds on waiting requests: one for each model, and one that all models share."""

    cdef readonly Py_ssize_t requests, size_bytes
    cdef Py_ssize_t max_requests, max_bytes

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

    def assign(self, owner, str version, facts, double timeout_s, /):
        """Sets in one call what routing has decided, and returns the request."""
        self.owner, self.version, self.facts = owner, version, facts
        self.deadline = self.arrived + timeout_s
        return self.request

    @property
    def wanted(self):
        return is_wanted(self)


@cython.final
cdef class Split:
    """How far a large request has got. Parts are cut only as they run, so a million rows cost no million jobs."""


@cython.final
@cython.internal
cdef class Lane:
    """The jobs that can share a batch, oldest first."""

    cdef object key, jobs
    cdef Py_ssize_t rows, row_limit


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
    cdef Budget own, shared
    cdef dict lanes
    cdef object retries
    cdef double delay_s
    cdef frozenset preferred
    cdef Py_ssize_t largest_preferred
    cdef readonly Py_ssize_t size
    cdef bint splits
    cdef Py_ssize_t max_elements
    #: No waiting job expires before this, though none need expire then.
    cdef readonly double next_deadline
    #: After `take` gives None: when a partial batch will have waited long enough.
    cdef readonly double next_due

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

    @property
    def waiting(self):
        return self.own.requests

    def add(self, Job job not None, list tensors not None, bint alone=False):
        """Queues a job, or returns False if there is no room.

        An empty queue always has room, so no request is too large to be served and no model starves the others.
        """
        cdef tuple shape
        cdef list key = []
        cdef Py_ssize_t size_bytes = 0, rows = -1
        alone = alone or not self.size
        for tensor in tensors:
            size_bytes += len(tensor.data)
            shape = tensor.shape
            if not shape or (rows >= 0 and shape[0] != rows):
                alone = True
            else:
                rows = shape[0]
                key.append(shape[1:])
        job.size_bytes = size_bytes
        if self.own.requests and not (self.own.fits(job) and self.shared.fits(job)):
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
            row_limit = max(1, min(row_limit, self.max_elements // max(1, *map(prod, key))))
        if alone or not rows:
            self.enter(job, ALONE, 0)
        elif rows <= row_limit:
            self.enter(job, tuple(key), row_limit)
        elif self.splits:
            self.enter(job, (SPLIT, row_limit), row_limit)
        else:
            self.enter(job, ALONE, 0)
        return True

    def take(self, double now, bint only_if_full=False):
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
            job = lane.jobs[0]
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
        while oldest.jobs:
            job = oldest.jobs[0]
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
        job.tensors = job.split = None
        return job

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
        cdef list jobs = [job for batch in self.retries for job in batch]
        for lane in self.lanes.values():
            jobs.extend(lane.jobs)
        return jobs

    cdef Py_ssize_t due_rows(self, Lane lane, Job head, double now) except -2:
        """Most rows to take from this lane now: 0 for its first job alone, -1 while it may still wait."""
        cdef Job job
        cdef Py_ssize_t rows = 0, best = -1
        if not self.size:
            return 0
        if lane.rows >= lane.row_limit or now >= head.arrived + self.delay_s:
            return lane.row_limit
        if self.preferred:
            for job in lane.jobs:
                rows += job.rows
                if rows in self.preferred:
                    best = rows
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
        split.answers.append(None)
        split.rows_cut += part.rows
        # Its wait is over, but each further part queues behind what has arrived meanwhile.
        whole.deadline = INFINITY
        whole.turn = now
        if split.rows_cut == whole.rows:
            self.leave(whole)
        else:
            lane.jobs.rotate(-1)
        return part

    cdef int enter(self, Job job, key, Py_ssize_t row_limit) except -1:
        cdef Lane lane = self.lanes.get(key)
        if lane is None:
            lane = self.lanes[key] = Lane.__new__(Lane)
            lane.key, lane.jobs, lane.row_limit = key, deque(), row_limit
        lane.jobs.append(job)
        lane.rows += job.rows
        self.start_waiting(job, lane)
        return 0

    cdef int leave(self, Job job) except -1:
        cdef Lane lane
        if job.waiting_in is None:
            return 0
        if type(job.waiting_in) is Lane:
            lane = job.waiting_in
            lane.jobs.remove(job)
            lane.rows -= job.rows
            if not lane.jobs:
                del self.lanes[lane.key]
        else:
            job.waiting_in.remove(job)
        self.stop_waiting(job)
        return 0

    cdef void start_waiting(self, Job job, place) noexcept:
        job.waiting_in = place
        self.own.count(job, 1)
        self.shared.count(job, 1)
        self.next_deadline = min(self.next_deadline, job.deadline)

    cdef void stop_waiting(self, Job job) noexcept:
        job.waiting_in = None
        self.own.count(job, -1)
        self.shared.count(job, -1)
