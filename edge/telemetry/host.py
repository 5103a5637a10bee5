"""The metrics of the machine and of the front process, from `/proc`."""

import contextlib
import resource
import time
from pathlib import Path

from edge.telemetry.exposition import Family, Page

_CPU = Family("nv_cpu_utilization", "gauge", "Use of the machine's cores since the last scrape, from 0 to 1")
_MEMORY_TOTAL = Family("nv_cpu_memory_total_bytes", "gauge", "The machine's memory")
_MEMORY_USED = Family("nv_cpu_memory_used_bytes", "gauge", "The machine's memory in use")
_FRONT_CPU = Family("process_cpu_seconds_total", "counter", "CPU time of the front process")
_FRONT_MEMORY = Family("process_resident_memory_bytes", "gauge", "Resident memory of the front process")

# Over fewer clock ticks, as between two scrapers that arrive together, the share would be noise.
_FEWEST_TICKS = 50


def resident_bytes() -> int:
    """Of this process; 0 if it cannot be read, as when descriptors have run out."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    except OSError:
        return 0


class Host:
    def __init__(self) -> None:
        self._ticks = self._idle_ticks = 0
        self._utilization = 0.0

    def add_to(self, page: Page) -> None:
        page.add(_FRONT_CPU, "", time.process_time())
        page.add(_FRONT_MEMORY, "", resident_bytes())
        # A sandbox may hide either file.
        with contextlib.suppress(OSError, ValueError, LookupError):
            page.add(_CPU, "", self._read_utilization())
        with contextlib.suppress(OSError, ValueError, LookupError):
            kibibytes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
            total_bytes = int(kibibytes["MemTotal:"]) * 1024
            page.add(_MEMORY_TOTAL, "", total_bytes)
            page.add(_MEMORY_USED, "", total_bytes - int(kibibytes["MemAvailable:"]) * 1024)

    def _read_utilization(self) -> float:
        with open("/proc/stat") as file:
            # Later columns count guests, whose time the first two hold already.
            columns = [int(column) for column in file.readline().split()[1:9]]
        ticks, idle_ticks = sum(columns), columns[3] + columns[4]
        if ticks - self._ticks >= _FEWEST_TICKS:
            self._utilization = min(1.0, max(0.0, 1 - (idle_ticks - self._idle_ticks) / (ticks - self._ticks)))
            self._ticks, self._idle_ticks = ticks, idle_ticks
        return self._utilization
