"""`time.monotonic` for compiled code. Through Python, a reading takes more than twice as long."""

from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cpdef double monotonic() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return (<int64_t>now.tv_sec * 1_000_000_000 + now.tv_nsec) / 1e9
