"""A growable block of shared memory that carries tensors one way between the front and a worker."""

import contextlib
import mmap
import os

from edge._native.state_table import create_sealed_memory

_INITIAL_BYTES = 64 * 1024


def create_memory(name: str, size_bytes: int) -> int:
    """An anonymous file: nothing in /dev/shm, and gone with its last process.

    It is sealed against shrinking, so that a faulty child cannot make the front's mapping raise SIGBUS.
    """
    return create_sealed_memory(name, size_bytes)


class Slot:
    """One side writes and the other reads, in turns that the control messages hand over."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = create_memory("edge-slot", _INITIAL_BYTES) if fd is None else fd
        # A mapping takes a descriptor, and a shortage of those should fail a start rather than a request.
        try:
            self._map()
        except OSError:
            os.close(self.fd)
            raise

    def writable(self, size_bytes: int) -> memoryview:
        """The whole slot, grown to at least this size. Pages cost memory only once they are written."""
        if size_bytes > len(self.view):
            if size_bytes > os.fstat(self.fd).st_size:
                os.ftruncate(self.fd, 1 << size_bytes.bit_length())
            self._map()
        return self.view

    def readable(self, size_bytes: int) -> memoryview:
        """The whole slot, which is shorter than this size if the writer did not really grow it."""
        if size_bytes > len(self.view):
            self._map()
        return self.view

    def filled_bytes(self) -> int:
        """The memory that it takes now."""
        return os.fstat(self.fd).st_blocks * 512

    def empty(self, kept_bytes: int) -> None:
        """Frees its pages, in every process, past the first `kept_bytes`. Neither side may be using it."""
        start = max(kept_bytes + -kept_bytes % mmap.PAGESIZE, _INITIAL_BYTES)
        if (size_bytes := os.fstat(self.fd).st_size) > start:
            with contextlib.suppress(OSError):
                memory = self.readable(size_bytes).obj
                assert isinstance(memory, mmap.mmap)
                memory.madvise(mmap.MADV_REMOVE, start)

    def close(self) -> None:
        self.view = memoryview(b"")
        os.close(self.fd)

    def _map(self) -> None:
        # The old mapping goes when the last array that views it does.
        self.view = memoryview(mmap.mmap(self.fd, 0))
