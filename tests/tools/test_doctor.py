"""`edge doctor` under real conditions where they can be made. A stub library stands in for the NVIDIA driver."""

import ctypes.util
import os
import re
import socket
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from edge.runtime.diagnosis import examine
from edge.tools import doctor as checks
from tests.support.model_folders import write
from tests.support.server import EDGE, FREE_PORTS

DRIVER = """
#include <stdlib.h>
#include <string.h>
static int setting(const char *name, int fallback) { return getenv(name) ? atoi(getenv(name)) : fallback; }
int cuInit(int flags) { if (getenv("STUB_ABORT")) abort(); return setting("STUB_ERROR", 0); }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int id) { *device = id; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Stub"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 8; return 0; }
int cuDriverGetVersion(int *version) { *version = setting("STUB_VERSION", 99000); return 0; }
"""
HAS_GPU_WHEEL = any(distributions(name="onnxruntime-gpu"))
without_nvidia = pytest.mark.skipif(
    bool(ctypes.util.find_library("cuda") or any(distributions(name="nvidia-cuda-runtime"))) or not HAS_GPU_WHEEL,
    reason="needs the GPU wheel with no NVIDIA library",
)


def doctor(*arguments, prefix=(), **env):
    environment = os.environ | FREE_PORTS | {name: str(value) for name, value in env.items()}
    result = subprocess.run([*prefix, *EDGE, "doctor", *arguments], capture_output=True, text=True, env=environment)
    assert result.stderr == ""
    return result


def assert_finds(result, level, text, fix):
    assert re.search(rf"(?m)^{level} .*{text}.*\n +fix: .*{fix}", result.stdout), result.stdout
    assert result.returncode == (level == "fault")


def compile_library(source, path):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    compile_library(DRIVER, folder / "libcuda.so.1")
    return folder


def test_a_healthy_machine_passes_and_the_command_itself_never_loads_onnx_runtime():
    script = (
        "import atexit, sys; from edge.cli.entry import main; "
        "atexit.register(lambda: print('loaded', 'onnxruntime' in sys.modules)); main()"
    )
    command = [sys.executable, "-c", script, "doctor"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | FREE_PORTS)
    assert result.returncode == 0, result.stdout
    assert "a model ran on the CPU" in result.stdout and result.stdout.endswith("loaded False\n")
    assert all(subject in result.stdout for subject in ("Driver", "Cores", "Memory", "--grpc-port"))


def test_clashing_packages_are_a_fault(tmp_path):
    other = "onnxruntime" if HAS_GPU_WHEEL else "onnxruntime-gpu"
    write(tmp_path / f"{other.replace('-', '_')}-1.0.dist-info/METADATA", f"Name: {other}\nVersion: 1.0\n")
    assert_finds(
        doctor(PYTHONPATH=tmp_path), "fault", "overwrite each other", "uninstall -y onnxruntime onnxruntime-gpu"
    )


@pytest.mark.parametrize(
    ("source", "text"),
    [("", "does not work"), ("import os, signal; os.kill(os.getpid(), signal.SIGILL)", "killed by SIGILL")],
    ids=["emptied by an uninstall", "built for another processor"],
)
def test_a_broken_runtime_is_a_fault_and_the_other_checks_go_on(tmp_path, source, text):
    write(tmp_path / "onnxruntime/__init__.py", source)
    result = doctor(PYTHONPATH=tmp_path)
    assert_finds(result, "fault", f"ONNX Runtime .*{text}", "install")
    assert "is free" in result.stdout


@without_nvidia
@pytest.mark.parametrize(
    ("env", "level", "text", "fix"),
    [
        ({}, "fault", r"libcublas\.so.*libcudnn\.so", r"edge-infer\[cuda\]"),
        ({"STUB_VERSION": 11080}, "fault", "supports CUDA 11.8, but", r"\d+ series"),
        ({"STUB_ERROR": 803}, "fault", "CUDA error 803", "reboot"),
        ({"STUB_ERROR": 100}, "warning", "sees no GPU", "CUDA_VISIBLE_DEVICES"),
        ({"STUB_ABORT": 1}, "fault", "GPU .*killed by SIGABRT", "driver"),
    ],
    ids=["no libraries", "old", "mismatched", "no device", "crashes"],
)
def test_a_driver_that_cannot_serve(driver, env, level, text, fix):
    assert_finds(doctor(LD_LIBRARY_PATH=driver, **env), level, text, fix)


@without_nvidia
def test_libraries_that_load_are_not_taken_for_a_gpu_that_works(driver, tmp_path):
    compile_library("int nothing;", tmp_path / "empty.so")
    versioned = [f"{name}.so.{major}" for name in ("cudart", "cublas", "cublasLt") for major in (12, 13)]
    for name in (*versioned, "curand.so.10", "cudnn.so.9"):
        (tmp_path / f"lib{name}").symlink_to("empty.so")
    result = doctor(LD_LIBRARY_PATH=f"{driver}:{tmp_path}")
    assert "libraries load" in result.stdout
    assert_finds(result, "fault", "GPU 0 +Stub 8.8: a convolution failed", "nvidia-smi")


@without_nvidia
def test_a_missing_driver_matters_only_where_there_is_a_card(tmp_path):
    assert list(examine(tmp_path))[-1].level == "ok"
    write(tmp_path / "sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de\n")
    write(tmp_path / "sys/bus/pci/devices/0000:01:00.0/class", "0x030200\n")
    finding = list(examine(tmp_path))[-1]
    assert (finding.level, finding.subject) == ("warning", "Driver") and "--gpus" in finding.fix


def test_a_taken_port_is_a_fault_unless_it_would_not_be_opened():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = doctor("--metrics-port", port, "--no-allow-grpc", EDGE_GRPC_PORT=port)
    assert_finds(result, "fault", rf"{port} \(--metrics-port\) is taken", "choose another")
    assert "--grpc-port" not in result.stdout


def test_one_usable_core_is_a_warning():
    result = doctor(prefix=("taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))))
    assert_finds(result, "warning", "1 usable", "affinity")


@pytest.mark.parametrize(
    ("group", "limit_file", "used_key"),
    [
        ("0::/box/edge", "box/memory.max", "anon"),
        ("4:memory:/box/edge", "memory/box/memory.limit_in_bytes", "total_rss"),
    ],
)
def test_memory_counts_the_limit_of_a_parent_cgroup(tmp_path, group, limit_file, used_key):
    write(tmp_path / "proc/meminfo", f"MemTotal: {8 << 20} kB\nMemAvailable: {4 << 20} kB\n")
    write(tmp_path / "proc/self/cgroup", f"{group}\n")
    assert checks.memory(tmp_path) == checks.Finding("ok", "Memory", "4096 MiB available of 8192 MiB")
    limit = write(tmp_path / "sys/fs/cgroup" / limit_file, f"{600 << 20}\n")
    write(limit.with_name("memory.stat"), f"{used_key} {200 << 20}\nfile {300 << 20}\n")
    finding = checks.memory(tmp_path)
    assert finding.level == "warning" and finding.text.startswith("400 MiB available of 600 MiB")
