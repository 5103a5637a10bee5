"""Moves a batch's rows into a worker's slot, and the answers back to their requests."""

from cpython.buffer cimport PyBUF_WRITABLE
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.string cimport memcpy

from edge._native.batcher cimport Buffer, Job, Split, borrow, end_of, is_wanted
from edge.core.slots cimport Tensor

import edge.core.tensors
from edge._native.http_text import Unfilled


cdef extern from "large_copy.h" nogil:
    void large_copy(char *target, const char *source, size_t size)


cdef Py_ssize_t ALIGNMENT = edge.core.tensors.ALIGNMENT_BYTES
cdef dict ITEM_BYTES = edge.core.tensors.ITEM_BYTES
# Below this, giving up the GIL and getting it back costs more than the copy.
cdef Py_ssize_t LARGE_COPY_BYTES = 256 * 1024


cdef inline void copy(char *target, const char *source, Py_ssize_t size) noexcept:
    if size >= LARGE_COPY_BYTES:
        with nogil:
            large_copy(target, source, size)
    elif size:
        memcpy(target, source, size)


def gather(list batch not None, slot, list later=None):
    """Copies a batch's inputs into a slot, row after row. Returns where each input lies, and the count of rows.

    Given `later`, it leaves large copies to the caller, and appends the target and the source of each.
    """
    cdef Job job, first = batch[0]
    cdef Py_ssize_t index, start, at = 0, rows = 0, inputs = len(first.tensors)
    cdef Py_ssize_t size_bytes = inputs * ALIGNMENT
    cdef Buffer source
    cdef const char *data
    cdef Tensor tensor
    for job in batch:
        rows += job.rows
        for tensor in job.tensors:
            size_bytes += len(tensor.data)
    cdef Buffer target = borrow(slot.view, PyBUF_WRITABLE)
    if size_bytes > target.size:
        target = borrow(slot.writable(size_bytes), PyBUF_WRITABLE)
    cdef list placements = []
    for index in range(inputs):
        start = at = (at + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        for job in batch:
            tensor = job.tensors[index]
            if type(tensor.data) is bytes:
                data, size_bytes = PyBytes_AS_STRING(tensor.data), len(<bytes>tensor.data)
            else:
                source = borrow(tensor.data)
                data, size_bytes = source.start, source.size
            if size_bytes > target.size - at:
                raise ValueError("the slot is too small for the batch")
            if later is not None and size_bytes >= LARGE_COPY_BYTES:
                later.append((slot.view[at:at + size_bytes], memoryview(tensor.data)))
            else:
                copy(target.start + at, data, size_bytes)
            at += size_bytes
            # A scalar is the same in every job of a batch.
            if not tensor.shape:
                break
        shape = tensor.shape if len(batch) == 1 or not tensor.shape else (rows, *tensor.shape[1:])
        placements.append((tensor.name, shape, start, at - start))
    return placements, rows


cdef Py_ssize_t count_elements(tuple shape, Py_ssize_t size_bytes) except -1:
    """Raises ValueError unless each could have a byte."""
    elements = 1
    for length in shape:
        if length < 0:
            raise ValueError("a shape is negative")
        elements *= length
    if elements > size_bytes:
        raise ValueError("a tensor is shorter than its shape")
    return elements


def scatter(list batch not None, slot, list placements not None, tuple specs not None, list later=None):
    """Gives each job a copy of its own rows of the outputs.

    Returns False, giving nothing, if the outputs do not have one row for each input row. Raises ValueError if the
    placements, which a worker wrote, do not describe the signature's outputs inside the slot. `later` is as
    for `gather`.
    """
    cdef Job job, first = batch[0]
    cdef bint sliced = len(batch) > 1 or first.whole is not None
    cdef Py_ssize_t output, index, at, end, limit, item_bytes, elements, row_elements, rows = 0
    cdef Buffer source = borrow(slot.view)
    cdef tuple shape, own_shape
    if len(placements) != len(specs):
        raise ValueError("the count of outputs is not the signature's")
    for job in batch:
        rows += job.rows
    cdef list answers = [[None] * len(specs) for _ in batch]
    for output in range(len(specs)):
        spec = specs[output]
        name, shape, offset, size_bytes = placements[output]
        if offset + size_bytes > source.size:
            source = borrow(slot.readable(offset + size_bytes))
        if name != spec.name or not 0 <= offset <= offset + size_bytes <= source.size:
            raise ValueError("an output lies outside the slot, or is not the signature's")
        elements = count_elements(shape, size_bytes)
        if sliced and (not shape or shape[0] != rows):
            return False
        name, datatype = spec.name, spec.datatype
        item_bytes = ITEM_BYTES[datatype]
        at, limit = offset, offset + size_bytes
        row_elements = elements // rows if sliced and rows else elements
        own_shape = shape
        for index in range(len(batch)):
            job = batch[index]
            end = end_of(source.start, at, limit, row_elements * (job.rows if sliced else 1), item_bytes)
            if later is not None and end - at >= LARGE_COPY_BYTES:
                block = Unfilled(end - at)
                data = block.content
                later.append((block.view(), slot.view[at:end]))
            else:
                data = PyBytes_FromStringAndSize(NULL, end - at)
                copy(PyBytes_AS_STRING(data), source.start + at, end - at)
            at = end
            if sliced and own_shape[0] != job.rows:
                own_shape = (job.rows, *shape[1:])
            (<list>answers[index])[output] = Tensor(name, datatype, own_shape, data)
        if at != limit:
            raise ValueError("a tensor is longer than its shape")
    if first.whole is not None:
        row_shapes = [placement[1][1:] for placement in placements]
        if first.split.row_shapes is None:
            first.split.row_shapes = row_shapes
        elif first.split.row_shapes != row_shapes:
            return False
    for index in range(len(batch)):
        job = batch[index]
        if not job.done:
            job.outputs = answers[index]
    return True


def complete(list batch not None, double run_s, double held_s=0):
    """After `scatter`: ends and returns the requests that are now wholly answered, joining split ones.

    `held_s` is how long the batch waited in its worker, after it was taken.
    """
    cdef Job job
    cdef Split split
    cdef list finished = []
    for job in batch:
        if not is_wanted(job):
            continue
        job.queue_s += held_s
        split = job.split
        if split is not None:
            split.answers[job.part_index] = job.outputs
            split.rows_answered += job.rows
            job = job.whole
        job.run_s += run_s
        if split is not None:
            if split.rows_answered < job.rows:
                continue
            job.outputs = [join(pieces, job.rows) for pieces in zip(*split.answers)]
        job.done = True
        job.tensors = job.split = job.charge = None
        finished.append(job)
    return finished


cdef object join(tuple pieces, Py_ssize_t rows):
    first = pieces[0]
    return Tensor(first.name, first.datatype, (rows, *first.shape[1:]), b"".join([piece.data for piece in pieces]))
