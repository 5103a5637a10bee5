"""Picks the finished calls that a payload processor wants, and keeps them, within bounds, until it has taken them.

This runs on the event loop after every batch, and at a low sample rate always with cold caches, where the
interpreter is several times slower than usual.
"""

cimport cython
from libc.math cimport floor, log, log1p
from libcpp.deque cimport deque
from posix.time cimport CLOCK_MONOTONIC, CLOCK_REALTIME, clock_gettime, timespec
from posix.types cimport clockid_t

from edge._native.batcher cimport Job

from random import Random

import edge.core.errors
import edge.core.inference

cdef object AccessDenied = edge.core.errors.AccessDenied
cdef bytes REPLAY_HEADER = edge.core.inference.REPLAY_HEADER, MADE_UP_ID = edge.core.inference.MADE_UP_ID
# About what the objects around the data weigh.
cdef Py_ssize_t CALL_BYTES = 1024
cdef Py_ssize_t PART_BYTES = 200
cdef Py_ssize_t MAX_NAME_CHARS = 256
cdef Py_ssize_t MAX_ERROR_CHARS = 4096
cdef dict NO_PARAMETERS = {}


@cython.final
cdef class CallBuffer:
    """Tensors are shared with the request and the reply, not copied.

    A call's id is its place among all the outcomes observed, so buffers that are shown the same outcomes, and have
    the same prefix, agree on it.
    """

    cdef readonly Py_ssize_t size_bytes, dropped
    cdef list calls
    cdef deque[Py_ssize_t] sizes
    cdef Py_ssize_t most_calls, most_bytes
    cdef bint is_full, errors_only, keeps_tensors
    cdef str model, method, id_prefix
    cdef object call_type, allowed_headers, is_replay, on_half_full, random
    cdef long long observed
    # A double, because at a rate of 0 the gap is longer than any integer. The log is 0 when every call is kept.
    cdef double to_skip, log_of_miss

    def __init__(self, call_type, spec, Py_ssize_t most_calls, Py_ssize_t most_bytes, str id_prefix not None,
                 allowed_headers, is_replay, on_half_full):
        self.calls = []
        self.most_calls, self.most_bytes = most_calls, most_bytes
        self.model, self.method, self.errors_only = spec.model, spec.method, spec.errors_only
        self.keeps_tensors = spec.kind != "logger"
        self.id_prefix, self.allowed_headers, self.on_half_full = id_prefix, allowed_headers, on_half_full
        self.call_type, self.is_replay = call_type, is_replay
        self.random = Random().random
        self.log_of_miss = log1p(-max(spec.sample, 1e-100)) if spec.sample < 1 else 0
        self.to_skip = self.gap()

    def __len__(self):
        return len(self.calls)

    def observe(self, outcomes, /):
        cdef Py_ssize_t count = len(outcomes)
        cdef long long first = self.observed + 1
        cdef double position = self.to_skip
        cdef bint was_offered_room = False
        cdef Job job
        self.observed += count
        while position < count:
            job = <Job?>outcomes[<Py_ssize_t>position]
            if self.wants(job):
                was_offered_room |= not self.is_full
                self.keep(job, first + <long long>position)
            position += 1 + self.gap()
        self.to_skip = position - count
        if was_offered_room and (2 * len(self.calls) >= self.most_calls or 2 * self.size_bytes >= self.most_bytes):
            self.on_half_full()

    def oldest(self, Py_ssize_t most_calls, Py_ssize_t most_bytes, /):
        """The oldest calls, which stay in the buffer, and their size. The first may be over `most_bytes` by itself."""
        cdef Py_ssize_t count = 0, total = 0
        while count < min(most_calls, len(self.calls)) and (not count or total + self.sizes[count] <= most_bytes):
            total += self.sizes[count]
            count += 1
        return self.calls[:count], total

    def release(self, Py_ssize_t count, /):
        """Forgets the oldest calls."""
        if not 0 <= count <= len(self.calls):
            raise ValueError(f"cannot release {count} of {len(self.calls)} calls")
        for _ in range(count):
            self.size_bytes -= self.sizes.front()
            self.sizes.pop_front()
        self.is_full = self.is_full and not count
        del self.calls[:count]

    cdef double gap(self) except -1:
        """Geometric sampling: the number of calls to skip before the next one is kept."""
        return floor(log(1 - <double>self.random()) / self.log_of_miss) if self.log_of_miss else 0

    cdef bint wants(self, Job job) except -1:
        if self.errors_only and job.error is None:
            return False
        if self.model and job.request.model != self.model:
            return False
        if self.method and job.request.method != self.method:
            return False
        # Strangers and replays would push real calls out.
        if job.error is not None and isinstance(job.error, AccessDenied):
            return False
        return REPLAY_HEADER not in job.request.headers or not self.is_replay(job.request.headers)

    cdef int keep(self, Job job, long long number) except -1:
        if self.is_full:
            self.dropped += 1
            return 0
        call = self.record(job, number)
        cdef Py_ssize_t size = held_bytes(call)
        if self.size_bytes + size <= self.most_bytes:
            self.sizes.push_back(size)
            self.calls.append(call)
            self.size_bytes += size
            self.is_full = len(self.calls) >= self.most_calls
        else:
            self.dropped += 1
            # A large call that does not fit says nothing about the small ones after it.
            self.is_full = size <= self.most_bytes // 16
        return 0

    cdef object record(self, Job job, long long number):
        cdef double now = seconds(CLOCK_REALTIME)
        request, facts, signature = job.request, job.facts, None
        model, version, wanted, status, message = request.model, request.version, request.outputs, "OK", ""
        if job.error is not None:
            model, version = clean(model, MAX_NAME_CHARS), clean(version, MAX_NAME_CHARS)
            status, message = job.error.grpc_code, clean(str(job.error), MAX_ERROR_CHARS)
        elif wanted and self.keeps_tensors and facts is not None and classifies(wanted):
            signature = facts.signature
        return self.call_type(
            f"{self.id_prefix}-{number}",
            model,
            job.version,
            "" if facts is None else facts.content_hash,
            request.method,
            status,
            message,
            now - (seconds(CLOCK_MONOTONIC) - job.arrived),
            now,
            {} if self.allowed_headers is None else self.allowed_headers(request.headers),
            request.id or callers_id(request.headers),
            version,
            wanted,
            request.inputs if self.keeps_tensors else [],
            job.outputs if self.keeps_tensors else [],
            signature,
            dict(request.parameters) if self.keeps_tensors and request.parameters else NO_PARAMETERS,
            None if request.sequence is None else request.sequence.packable(),
        )


cdef inline double seconds(clockid_t clock) noexcept:
    cdef timespec now
    clock_gettime(clock, &now)
    return now.tv_sec + now.tv_nsec * 1e-9


cdef str clean(str text, Py_ssize_t limit):
    return text[:limit].encode("utf-8", "replace").decode()


cdef str callers_id(headers):
    return "" if MADE_UP_ID in headers else (<bytes?>headers.get(b"x-request-id", b"")).decode("utf-8", "replace")


cdef bint classifies(requested_outputs) except -1:
    for wanted in requested_outputs:
        if wanted.classification:
            return True
    return False


cdef Py_ssize_t held_bytes(call) except -1:
    """The memory that keeping a call keeps alive."""
    cdef Py_ssize_t size = CALL_BYTES + len(call.request_id) + len(call.error)
    size += tensor_bytes(call.inputs) + tensor_bytes(call.outputs)
    for value in (<dict?>call.headers).values():
        size += PART_BYTES + len(value)
    for wanted in call.requested_outputs:
        size += PART_BYTES + len(wanted.name)
    for name, value in (<dict?>call.parameters).items():
        size += PART_BYTES + len(name) + len(str(value))
    if call.sequence is not None:
        size += len(str(call.sequence.id))
    if call.signature is not None:
        # Shared in the front, but written out with each call, so it must count towards the size of a delivery.
        for spec in call.signature.outputs:
            size += 16 * len(spec.classes or ())
    return size


cdef Py_ssize_t tensor_bytes(tensors) except -1:
    """A tensor that is a view holds the whole body that it came in."""
    cdef Py_ssize_t size = 0
    body = None
    for tensor in tensors:
        size += PART_BYTES + len(tensor.name)
        data = tensor.data
        if not isinstance(data, memoryview):
            size += len(data)
        elif data.obj is not body:
            body = data.obj
            size += memoryview(body).nbytes
    return size
