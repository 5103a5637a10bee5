"""A stand-in for the NVIDIA driver's management library."""

import os
import subprocess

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


def build_driver(folder):
    """Returns the variables with which a server finds it."""
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": search_path, "HANG": str(folder / "hang")}
