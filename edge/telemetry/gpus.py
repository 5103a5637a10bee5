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
from edge.telemetry.exposition import Family, Page, labels

_LIBRARY = "libnvidia-ml.so.1"
_FRESH_S = 0.5
_PATIENCE_S = 1.0

_READINGS: dict[Family, Callable[[Any, Any], float]] = {
    Family("nv_gpu_utilization", "gauge", "GPU use, from 0 to 1"): lambda nvml, gpu: (
        nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100
    ),
    Family("nv_gpu_memory_total_bytes", "gauge", "GPU memory"): lambda nvml, gpu: (
        nvml.nvmlDeviceGetMemoryInfo(gpu).total
    ),
    Family("nv_gpu_memory_used_bytes", "gauge", "GPU memory in use"): lambda nvml, gpu: (
        nvml.nvmlDeviceGetMemoryInfo(gpu).used
    ),
    Family("nv_gpu_power_usage", "gauge", "GPU power draw in watts"): lambda nvml, gpu: (
        nvml.nvmlDeviceGetPowerUsage(gpu) / 1000
    ),
    Family("nv_gpu_power_limit", "gauge", "GPU power limit in watts"): lambda nvml, gpu: (
        nvml.nvmlDeviceGetPowerManagementLimit(gpu) / 1000
    ),
    Family("nv_energy_consumption", "counter", "GPU energy in joules since the driver loaded"): lambda nvml, gpu: (
        nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000
    ),
}

_Sample = tuple[Family, str, float]


class Gpus:
    """A driver can hang for good. It then costs one thread, and scrapes go on without GPU metrics."""

    def __init__(self) -> None:
        self._has_driver = True
        self._nvml: Any = None
        self._samples: list[_Sample] = []
        self._done = asyncio.Event()
        self._done.set()
        self._began = -math.inf

    async def add_to(self, page: Page) -> None:
        if not self._has_driver:
            return
        if self._done.is_set() and monotonic() - self._began >= _FRESH_S:
            self._began, self._samples = monotonic(), []
            self._done.clear()
            threading.Thread(target=self._run, args=[asyncio.get_running_loop()], name="nvml", daemon=True).start()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._began + _PATIENCE_S - monotonic()):
                await self._done.wait()
        for sample in self._samples:
            page.add(*sample)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            self._samples = self._read()
        except Exception as error:
            log.debug("no GPU metrics: %s", error)
        finally:
            loop.call_soon_threadsafe(self._done.set)

    def _read(self) -> list[_Sample]:
        if self._nvml is None:
            try:
                ctypes.CDLL(_LIBRARY)
            except OSError:
                self._has_driver = False
                return []
            import pynvml

            pynvml.nvmlInit()
            self._nvml = pynvml
        nvml, samples = self._nvml, []
        for index in range(nvml.nvmlDeviceGetCount()):
            # One GPU may have fallen off the bus, and small ones lack some of the sensors.
            with contextlib.suppress(nvml.NVMLError):
                gpu = nvml.nvmlDeviceGetHandleByIndex(index)
                labelled = labels(gpu_uuid=nvml.nvmlDeviceGetUUID(gpu))
                for family, read in _READINGS.items():
                    with contextlib.suppress(nvml.NVMLError):
                        samples.append((family, labelled, read(nvml, gpu)))
        return samples
