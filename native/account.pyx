"""The account of the front's memory, and the charges that requests hold against it.

Every method runs whole under the GIL, so codec threads may charge too.
"""

cimport cython

# Without this, the build would not see that a change to account.pxd outdates this module.
cimport edge._native.account

from edge.core.errors import TooLarge, Unavailable


@cython.final
cdef class Account:
    """What is left of `--memory-limit`. The memory budget sets the public fields, and charges do the rest."""

    def __init__(self, Py_ssize_t limit_bytes):
        self.limit_bytes = self.spare_bytes = limit_bytes

    cpdef Py_ssize_t free_bytes(self, bint is_large=True) noexcept:
        return self.limit_bytes - self.process_bytes - self.held_bytes - (self.kept_bytes if is_large else 0)

    cpdef bint has_room(self, Py_ssize_t size_bytes) noexcept:
        return size_bytes <= self.free_bytes(size_bytes > LARGE_BYTES)

    def refusal(self, str what, Py_ssize_t size_bytes):
        """Counts and returns the error for something that there is no room for."""
        need = f"not enough memory for {what}: it needs {-(-size_bytes >> 20)} MiB"
        limit = f"--memory-limit ({self.limit_bytes >> 20} MiB)"
        if size_bytes > max(self.spare_bytes, LARGE_BYTES):
            return TooLarge(f"{need}, and the models leave {max(0, self.spare_bytes) >> 20} MiB of {limit}")
        self.refusals += 1
        return Unavailable(f"{need}, and other work holds too much of {limit} now")


@cython.final
@cython.no_gc
cdef class Charge:
    """Bytes that count for as long as this object lives. Kept beside them, it needs no giving back."""

    def __init__(self, Account account not None, bint is_body=False):
        self.account = account
        self.is_body = is_body

    def __dealloc__(self):
        if self.size_bytes:
            self.set(0)

    cpdef void set(self, Py_ssize_t size_bytes) noexcept:
        """For memory that is in use already."""
        self.account.held_bytes += size_bytes - self.size_bytes
        if self.is_body:
            self.account.body_bytes += size_bytes - self.size_bytes
        self.size_bytes = size_bytes

    cpdef take(self, Py_ssize_t size_bytes, str what):
        """As `set`, for memory that is about to be used. Raises TooLarge or Unavailable, and then changes nothing."""
        if size_bytes - self.size_bytes > max(0, self.account.free_bytes(size_bytes > LARGE_BYTES)):
            raise self.account.refusal(what, size_bytes)
        self.set(size_bytes)
