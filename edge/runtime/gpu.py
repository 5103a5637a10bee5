"""Finds out whether this machine can run a GPU backend, and says what is missing if it cannot."""

import contextlib
import ctypes
import fcntl
import io
import os
from collections.abc import Iterator
from pathlib import Path

import onnxruntime
from msgspec.structs import replace

from edge.errors import LoadError
from edge.repository.spec import ModelSettings, ModelSpec
from edge.runtime.contents import content_hash
from edge.runtime.providers import CUDA, TENSORRT, Backend

_DRIVER = "libcuda.so.1"
_TENSORRT_LIBRARIES = ("libnvinfer.so.10", "libnvonnxparser.so.10")
_CALIBRATION_TABLE = "trt_int8_calibration_table_name"
_COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)


def open_gpu(backend: Backend, device_id: int) -> str:
    """Loads the libraries, or raises LoadError. Returns a description of everything that an engine depends on."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        raise LoadError(f"no NVIDIA driver was found ({_DRIVER} is missing)") from None
    count = ctypes.c_int()
    if code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise LoadError(f"the NVIDIA driver has no usable GPU (CUDA error {code})")
    if device_id >= count.value:
        raise LoadError(f"deviceIds names GPU {device_id}, but {count.value} are visible, counted from 0")
    _check_build(backend)
    if hasattr(onnxruntime, "preload_dlls"):
        with contextlib.redirect_stdout(io.StringIO()):
            onnxruntime.preload_dlls()
    platform = f"{_describe_device(driver, device_id)}, ONNX Runtime {onnxruntime.__version__}"
    if backend != "tensorrt":
        return platform
    if missing := [name for name in _TENSORRT_LIBRARIES if not _loads(name)]:
        raise LoadError(f"TensorRT 10 was not found ({', '.join(missing)} missing)")
    return f"{platform}, TensorRT {ctypes.CDLL(_TENSORRT_LIBRARIES[0]).getInferLibVersion()}"


def missing_libraries() -> str:
    """For after a failure, since ONNX Runtime names the library only in its native log. Empty if all are there."""
    major = str(getattr(onnxruntime, "cuda_version", "") or "12").partition(".")[0]
    needed = [f"lib{name}.so.{major}" for name in ("cudart", "cublas", "cublasLt")]
    missing = [name for name in (_DRIVER, *needed, "libcurand.so.10", "libcudnn.so.9") if not _loads(name)]
    return f"{', '.join(missing)} cannot be loaded; the CUDA libraries come with edge-infer[cuda]" if missing else ""


def locate_calibration_table(spec: ModelSpec) -> tuple[ModelSettings, str]:
    """The settings with the INT8 table's whole path, and its hash. ONNX Runtime would look among the engines."""
    tensorrt = spec.settings.tensorrt
    if tensorrt is None or _CALIBRATION_TABLE not in tensorrt.options:
        return spec.settings, ""
    name = Path(str(tensorrt.options[_CALIBRATION_TABLE])).name
    folder = Path(next((each for each in spec.folders if Path(each, name).is_file()), Path(spec.path).parent))
    tensorrt = replace(tensorrt, options=tensorrt.options | {_CALIBRATION_TABLE: str(folder / name)})
    return replace(spec.settings, tensorrt=tensorrt), content_hash(folder, [name])


@contextlib.contextmanager
def engine_folder(cache_dir: str, key: str) -> Iterator[str | None]:
    """A folder for TensorRT's engines, held so that one process at a time builds them. None if it is not writable."""
    folder = Path(cache_dir, "tensorrt", key)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError:
        yield None
        return
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # A first builder that was killed may have left half an engine.
        complete = folder / "complete"
        if not complete.exists():
            for leftover in folder.iterdir():
                if leftover.name != "lock":
                    leftover.unlink()
        yield str(folder)
        complete.touch()
    finally:
        os.close(lock)


def _check_build(backend: Backend) -> None:
    provider = TENSORRT if backend == "tensorrt" else CUDA
    if provider in onnxruntime.get_available_providers():
        return
    from importlib.metadata import distributions

    if all(any(distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        raise LoadError("onnxruntime has overwritten onnxruntime-gpu: uninstall both, then install onnxruntime-gpu")
    raise LoadError(f"this build of ONNX Runtime has no {provider}")


def _describe_device(driver: ctypes.CDLL, device_id: int) -> str:
    device, number, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(device), device_id)
    driver.cuDeviceGetName(name, len(name), device)
    capability = []
    for attribute in _COMPUTE_CAPABILITY_ATTRIBUTES:
        driver.cuDeviceGetAttribute(ctypes.byref(number), attribute, device)
        capability.append(str(number.value))
    driver.cuDriverGetVersion(ctypes.byref(number))
    return f"{name.value.decode(errors='replace')} {'.'.join(capability)}, CUDA driver {number.value}"


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
