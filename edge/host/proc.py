"""Readings from /proc. A sandbox may hide any of its files, and descriptors can run out."""

import resource
from pathlib import Path


def resident_bytes() -> int:
    """Of this process; 0 if it cannot be read."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    except OSError:
        return 0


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
