"""Readings from /proc. A sandbox may hide any of its files, and descriptors can run out."""

import contextlib
import os
import resource
from pathlib import Path


def resident_bytes() -> int:
    """Of this process; 0 if it cannot be read."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    except OSError:
        return 0


class OwnMemory:
    """Readings of this process that are cheap, and work even when descriptors have run out. 0 if /proc is hidden."""

    def __init__(self) -> None:
        self._fd = -1
        with contextlib.suppress(OSError):
            self._fd = os.open("/proc/self/statm", os.O_RDONLY)

    def anonymous_bytes(self) -> int:
        """Resident, without mapped files and shared memory."""
        pages = self._pages()
        return (int(pages[1]) - int(pages[2])) * resource.getpagesize()

    def data_bytes(self) -> int:
        """Mapped privately and writable, whether touched or not: what RLIMIT_DATA counts, and the stack."""
        return int(self._pages()[5]) * resource.getpagesize()

    def _pages(self) -> list[bytes]:
        return os.pread(self._fd, 256, 0).split() if self._fd >= 0 else [b"0"] * 7


def private_bytes() -> int:
    """What ending this process would free: not the pages that it still shares with the one it was forked from."""
    try:
        # With few objects, since each page that a forked process touches becomes its own.
        with open("/proc/self/smaps_rollup", "rb", buffering=0) as file:
            text = file.read(4096)
        return min(int(text.split(key)[1].split(None, 1)[0]) for key in (b"Private_Dirty:", b"Anonymous:")) * 1024
    except (OSError, ValueError, LookupError):
        return resident_bytes()


def machine_memory(root: Path = Path("/")) -> tuple[int, int] | None:
    """Available and total bytes."""
    try:
        kibibytes = dict(line.split()[:2] for line in (root / "proc/meminfo").read_text().splitlines())
        return int(kibibytes["MemAvailable:"]) * 1024, int(kibibytes["MemTotal:"]) * 1024
    except (OSError, ValueError, LookupError):
        return None


def cpu_ticks() -> tuple[int, int] | None:
    """Idle and total clock ticks of all cores since boot."""
    try:
        with open("/proc/stat") as file:
            # Later columns count guests, whose time the first two hold already.
            columns = [int(column) for column in file.readline().split()[1:9]]
        return columns[3] + columns[4], sum(columns)
    except (OSError, ValueError, LookupError):
        return None
