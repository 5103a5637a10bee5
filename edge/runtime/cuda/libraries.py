"""Finds out whether this machine can run a GPU backend, and says what is missing if it cannot."""

import contextlib
import ctypes
import importlib.util
import io
import mmap
import os
import struct
from pathlib import Path

import onnxruntime
from msgspec import Struct

from edge.core.errors import LoadError
from edge.runtime.providers import CUDA, TENSORRT, Backend

DRIVER = "libcuda.so.1"
#: Each needs those before it.
_TENSORRT_LIBRARIES = ("libnvinfer.so.10", "libnvonnxparser.so.10")
_COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)
#: How each bundle of GPU code starts: a magic number, its format's version and the size of its header.
_BUNDLE = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_PORTABLE_CODE = 1
#: The oldest card that ONNX Runtime 1.26 runs on. Its x86-64 wheel also holds portable code for the newest.
_OLDEST_FOR_1_26 = 60


class NoGpu(LoadError):
    """This box has no GPU at all, so ending on the CPU is no surprise."""


class Gpu(Struct, frozen=True):
    device_id: int
    name: str
    #: 86 for 8.6.
    capability: int
    #: Everything that an engine depends on.
    platform: str

    def __str__(self) -> str:
        return f"{self.name} {self.capability / 10}"


def find_gpu(device_id: int, *, wraps: bool) -> tuple[ctypes.CDLL, int]:
    """The driver and the id, which if it `wraps` is taken modulo the number of GPUs. Raises LoadError."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        raise NoGpu(f"no NVIDIA driver was found ({DRIVER} is missing)") from None
    count = ctypes.c_int()
    if (code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        raise NoGpu(f"the NVIDIA driver has no usable GPU (CUDA error {code})")
    if device_id >= count.value and not wraps:
        raise LoadError(f"deviceIds names GPU {device_id}, but {count.value} are visible, counted from 0")
    return driver, device_id % count.value


def open_gpu(backend: Backend, device_id: int, *, wraps: bool = False) -> Gpu:
    """Loads the libraries, or raises LoadError. The id is as for `find_gpu`."""
    driver, device_id = find_gpu(device_id, wraps=wraps)
    _check_build(backend)
    if hasattr(onnxruntime, "preload_dlls"):
        with contextlib.redirect_stdout(io.StringIO()):
            onnxruntime.preload_dlls()
    versions = f"ONNX Runtime {onnxruntime.__version__}"
    if backend == "tensorrt":
        versions += f", TensorRT {_load_tensorrt()}"
    return _describe_device(driver, device_id, versions)


def cuda_major() -> str:
    """The CUDA release that this ONNX Runtime was built for."""
    return str(getattr(onnxruntime, "cuda_version", "") or "12").partition(".")[0]


def missing_libraries(*, with_cudnn: bool) -> str:
    """For after a failure, since ONNX Runtime names the library only in its native log. Empty if all are there.

    cuDNN is loaded only by the operators that use it, so its absence explains only their failures.
    """
    needed = [DRIVER, *(f"lib{name}.so.{cuda_major()}" for name in ("cudart", "cublas", "cublasLt")), "libcurand.so.10"]
    missing = [name for name in (*needed, *["libcudnn.so.9"] * with_cudnn) if not _loads(name)]
    return f"{', '.join(missing)} cannot be loaded; the CUDA libraries come with edge-infer[cuda]" if missing else ""


def why_unsupported(gpu: Gpu) -> tuple[str, str] | None:
    """The problem and its fix. It reads through a large library, so it is for `edge doctor` and for after a failure."""
    compiled, portable = _architectures(Path(onnxruntime.__file__).parent / "capi/libonnxruntime_providers_cuda.so")
    # Compiled code runs on later cards of its own generation, and portable code on every later card.
    runs = [each <= gpu.capability and (each in portable or each // 10 == gpu.capability // 10) for each in compiled]
    if any(runs) or not runs:
        return None
    listed = ", ".join(str(each / 10) for each in sorted(compiled))
    problem = (
        f"ONNX Runtime {onnxruntime.__version__} has no code for the {gpu}, only for compute capabilities {listed}"
    )
    if os.uname().machine == "x86_64" and gpu.capability >= _OLDEST_FOR_1_26 and not portable:
        return problem, "pip install 'onnxruntime-gpu[cuda,cudnn]<1.27'"
    return problem, "install a build of ONNX Runtime that is made for this card"


def _architectures(library: Path) -> tuple[set[int], set[int]]:
    """All that there is code for, and those whose code is portable (PTX). Both are empty if that cannot be read."""
    compiled: set[int] = set()
    portable: set[int] = set()
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = 0
            while (start := content.find(_BUNDLE, end)) >= 0:
                at = start + 16
                end = at + struct.unpack_from("<Q", content, start + 8)[0]
                while at < end:
                    kind, _, header_bytes, size_bytes, architecture = struct.unpack_from("<HHIQ12xI", content, at)
                    compiled.add(architecture)
                    if kind == _PORTABLE_CODE:
                        portable.add(architecture)
                    at += max(header_bytes + size_bytes, 32)
    except (OSError, ValueError, OverflowError, struct.error):
        return set(), set()
    return compiled, portable


def _load_tensorrt() -> int:
    """Gives its version. pip puts the libraries where the loader does not look."""
    package = importlib.util.find_spec("tensorrt_libs")
    for folder in (package and package.submodule_search_locations) or ():
        for name in _TENSORRT_LIBRARIES:
            _loads(str(Path(folder, name)))
    if missing := [name for name in _TENSORRT_LIBRARIES if not _loads(name)]:
        install = f"pip install 'tensorrt-cu{cuda_major()}-libs>=10,<11'"
        raise LoadError(f"TensorRT 10 was not found ({', '.join(missing)} missing); {install}")
    return int(ctypes.CDLL(_TENSORRT_LIBRARIES[0]).getInferLibVersion())


def _check_build(backend: Backend) -> None:
    provider = TENSORRT if backend == "tensorrt" else CUDA
    if provider in onnxruntime.get_available_providers():
        return
    from importlib.metadata import distributions

    if all(any(distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        raise LoadError("onnxruntime has overwritten onnxruntime-gpu: uninstall both, then install onnxruntime-gpu")
    raise LoadError(f"this build of ONNX Runtime has no {provider}")


def _describe_device(driver: ctypes.CDLL, device_id: int, versions: str) -> Gpu:
    device, number, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(device), device_id)
    driver.cuDeviceGetName(name, len(name), device)
    capability = []
    for attribute in _COMPUTE_CAPABILITY_ATTRIBUTES:
        driver.cuDeviceGetAttribute(ctypes.byref(number), attribute, device)
        capability.append(number.value)
    driver.cuDriverGetVersion(ctypes.byref(number))
    card, (major, minor) = name.value.decode(errors="replace"), capability
    return Gpu(device_id, card, 10 * major + minor, f"{card} {major}.{minor}, CUDA driver {number.value}, {versions}")


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
