"""Caps this process's private memory, with an overdraft that only C++'s `new` can draw on.

ONNX Runtime's arena asks for a little less each time that it is refused a region, until one fits. It then makes a table
for the region with `new`, and loses the region for good if that fails. The overdraft is for the table.
"""

from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uint64_t


cdef extern from "data_limit.h":
    int set_limits(uint64_t size_bytes, uint64_t with_overdraft_bytes)


def limit_data(uint64_t size_bytes, uint64_t with_overdraft_bytes, /):
    """Sets the soft RLIMIT_DATA to the first. It rises towards the second when `new` fails with little left."""
    if set_limits(size_bytes, with_overdraft_bytes):
        PyErr_SetFromErrno(OSError)
