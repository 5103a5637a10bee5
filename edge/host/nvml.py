"""GPU readings through NVML, taken on a thread and only when someone asks."""

import asyncio
import contextlib
import ctypes
import math
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from edge.host.logs import log

_LIBRARY = "libnvidia-ml.so.1"
_FRESH_S = 0.5
_PATIENCE_S = 1.0

_SENSORS: dict[str, Callable[[Any, Any], float]] = {
    "utilization": lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "total_bytes": lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total,
    "used_bytes": lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "power_watts": lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "power_limit_watts": lambda nvml, gpu: nvml.nvmlDeviceGetPowerManagementLimit(gpu) / 1000,
    "energy_joules": lambda nvml, gpu: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
}
#: A GPU's UUID, one of its sensors, and the value.
Reading = tuple[str, str, float]


class Gpus:
    """Reads every GPU's sensors. A driver can hang for good: it then costs one thread, and there are no readings."""

    def __init__(self) -> None:
        self._has_driver = True
        self._nvml: Any = None
        self._readings: list[Reading] = []
        self._done = asyncio.Event()
        self._done.set()
        self._began = -math.inf

    async def read(self) -> list[Reading]:
        if self._has_driver and self._done.is_set() and monotonic() - self._began >= _FRESH_S:
            self._began, self._readings = monotonic(), []
            self._done.clear()
            threading.Thread(target=self._run, args=[asyncio.get_running_loop()], name="nvml", daemon=True).start()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._began + _PATIENCE_S - monotonic()):
                await self._done.wait()
        return self._readings

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            self._readings = self._read()
        except Exception as error:
            log.debug("no GPU metrics: %s", error)
        finally:
            loop.call_soon_threadsafe(self._done.set)

    def _read(self) -> list[Reading]:
        if self._nvml is None:
            try:
                ctypes.CDLL(_LIBRARY)
            except OSError:
                self._has_driver = False
                return []
            import pynvml

            pynvml.nvmlInit()
            self._nvml = pynvml
        nvml, readings = self._nvml, []
        for index in range(nvml.nvmlDeviceGetCount()):
            # One GPU may have fallen off the bus, and small ones lack some of the sensors.
            with contextlib.suppress(nvml.NVMLError):
                gpu = nvml.nvmlDeviceGetHandleByIndex(index)
                uuid = nvml.nvmlDeviceGetUUID(gpu)
                for sensor, read in _SENSORS.items():
                    with contextlib.suppress(nvml.NVMLError):
                        readings.append((uuid, sensor, read(nvml, gpu)))
        return readings
