"""GPU metrics through the real bindings, over a stand-in for the driver's library."""

import os
import subprocess

import pytest

from edge.repository.sources.layout import examples_path
from tests.support.scrape import metric, samples
from tests.support.server import Server

# GPU 1 has no power sensors, GPU 2 is lost, GPU 3 is split by MIG and GPU 4 is integrated.
# Every reading hangs while the file in $HANG exists.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
enum { NOT_SUPPORTED = 3, NO_PERMISSION = 4, LOST = 15 };
typedef unsigned long long u64;
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) {
    while (access(getenv("HANG"), F_OK) == 0) usleep(10000);
    *count = 5;
    return 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return index == 2 ? LOST : 0; }
int nvmlDeviceGetUUID(long gpu, char *text, unsigned size) { snprintf(text, size, "GPU-%ld", gpu - 1); return 0; }
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *rates) {
    rates[0] = gpu < 4 ? 25 * gpu : 100;
    return gpu == 4 ? NOT_SUPPORTED : 0;
}
int nvmlDeviceGetMemoryInfo(long gpu, u64 *bytes) {
    bytes[0] = 8000; bytes[1] = 5000; bytes[2] = 3000;
    return gpu == 4 ? NO_PERMISSION : gpu == 5 ? NOT_SUPPORTED : 0;
}
int nvmlDeviceGetPowerUsage(long gpu, unsigned *mw) { *mw = 70500; return gpu % 3 == 1 ? 0 : NOT_SUPPORTED; }
int nvmlDeviceGetPowerManagementLimit(long gpu, unsigned *mw) { *mw = 250000; return gpu == 1 ? 0 : NOT_SUPPORTED; }
int nvmlDeviceGetTotalEnergyConsumption(long gpu, u64 *mj) { *mj = 9000; return gpu == 1 ? 0 : NOT_SUPPORTED; }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    environment = {"LD_LIBRARY_PATH": search_path, "HANG": str(folder / "hang")}
    with Server(f"{examples_path()}/half_plus_two", "--allow-grpc=false", env=environment) as running:
        yield running


def readings(server, name):
    return {given["gpu_uuid"]: value for given, value in server.wait_until(lambda: samples(server, name))}


def test_each_gpu_shows_the_readings_that_it_has_in_tritons_units(server):
    assert readings(server, "nv_gpu_utilization") == {"GPU-0": 0.25, "GPU-1": 0.5, "GPU-4": 1}
    assert readings(server, "nv_gpu_memory_total_bytes") == {"GPU-0": 8000, "GPU-1": 8000}
    assert readings(server, "nv_gpu_memory_used_bytes") == {"GPU-0": 3000, "GPU-1": 3000}
    assert readings(server, "nv_gpu_power_usage") == {"GPU-0": 70.5, "GPU-3": 70.5}
    assert readings(server, "nv_gpu_power_limit") == {"GPU-0": 250}
    assert readings(server, "nv_energy_consumption") == {"GPU-0": 9}


def test_a_hung_driver_takes_away_only_the_gpu_metrics(server, folder):
    readings(server, "nv_gpu_utilization")
    (folder / "hang").touch()
    server.wait_until(lambda: not samples(server, "nv_gpu_utilization"))
    assert metric(server, "edge_ready") == 1
    (folder / "hang").unlink()
    assert readings(server, "nv_gpu_utilization")
