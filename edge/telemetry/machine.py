"""The metrics of the machine, its GPUs and the front process."""

import time

from edge.host import proc
from edge.host.nvml import Gpus
from edge.telemetry.exposition import Family, Page, labels

_CPU = Family("nv_cpu_utilization", "gauge", "Use of the machine's cores since the last scrape, from 0 to 1")
_MEMORY_TOTAL = Family("nv_cpu_memory_total_bytes", "gauge", "The machine's memory")
_MEMORY_USED = Family("nv_cpu_memory_used_bytes", "gauge", "The machine's memory in use")
_FRONT_CPU = Family("process_cpu_seconds_total", "counter", "CPU time of the front process")
_FRONT_MEMORY = Family("process_resident_memory_bytes", "gauge", "Resident memory of the front process")
_BY_SENSOR = {
    "utilization": Family("nv_gpu_utilization", "gauge", "GPU use, from 0 to 1"),
    "total_bytes": Family("nv_gpu_memory_total_bytes", "gauge", "GPU memory"),
    "used_bytes": Family("nv_gpu_memory_used_bytes", "gauge", "GPU memory in use"),
    "power_watts": Family("nv_gpu_power_usage", "gauge", "GPU power draw in watts"),
    "power_limit_watts": Family("nv_gpu_power_limit", "gauge", "GPU power limit in watts"),
    "energy_joules": Family("nv_energy_consumption", "counter", "GPU energy in joules since the driver loaded"),
}
# Over fewer clock ticks, as between two scrapers that arrive together, the share would be noise.
_FEWEST_TICKS = 50


class MachineMetrics:
    """Adds what can be read to a scrape, and leaves out the rest."""

    def __init__(self) -> None:
        self._gpus = Gpus()
        self._ticks = (0, 0)
        self._utilization = 0.0

    async def add_to(self, page: Page) -> None:
        page.add(_FRONT_CPU, "", time.process_time())
        page.add(_FRONT_MEMORY, "", proc.resident_bytes())
        if ticks := proc.cpu_ticks():
            idle, total = ticks[0] - self._ticks[0], ticks[1] - self._ticks[1]
            if total >= _FEWEST_TICKS:
                self._ticks, self._utilization = ticks, min(1.0, max(0.0, 1 - idle / total))
            page.add(_CPU, "", self._utilization)
        if memory := proc.machine_memory():
            available_bytes, total_bytes = memory
            page.add(_MEMORY_TOTAL, "", total_bytes)
            page.add(_MEMORY_USED, "", total_bytes - available_bytes)
        for uuid, sensor, value in await self._gpus.read():
            page.add(_BY_SENSOR[sensor], labels(gpu_uuid=uuid), value)
