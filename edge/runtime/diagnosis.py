"""Examines ONNX Runtime and the GPU stack for `edge doctor`, in a process of its own because either may crash it."""

import contextlib
import ctypes
import io
import os
import sys
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Literal, NoReturn

from msgspec import Struct, json

from edge.core.errors import LoadError
from edge.core.spec import ModelSettings
from edge.runtime.providers import CPU, CUDA, Backend, choose_providers

_PACKAGES = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime-rocm", "onnxruntime-training")
_DRIVER_SERIES = {12: 525, 13: 580}
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_CUDA_ERROR_NO_DEVICE = 100
_LOG_FATAL_ONLY = 4


class Finding(Struct, frozen=True):
    level: Literal["ok", "warning", "fault"]
    subject: str
    text: str
    fix: str = ""


def run() -> NoReturn:
    """Prints a line for each finding as it is made, so that a crash loses none of those before it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for finding in examine():
        print("\n" + json.encode(finding).decode(), flush=True)
    # Tearing down a session hangs on a broken device.
    os._exit(0)


def examine(root: Path = Path("/")) -> Iterator[Finding]:
    """`root` is where /sys and /etc are."""
    installed = [name for name in _PACKAGES if any(distributions(name=name))]
    is_jetson = (root / "etc/nv_tegra_release").exists()
    wanted = "onnxruntime-gpu" if os.uname().machine in ("x86_64", "aarch64") else "onnxruntime"
    install = "install a build of ONNX Runtime that is made for this Jetson" if is_jetson else f"pip install {wanted}"
    reinstall = f"pip uninstall -y {' '.join(installed)}, then {install}" if installed else install
    if getattr(sys, "frozen", False):
        reinstall = "the single file's ONNX Runtime cannot be changed; pip install 'edge-infer[cuda]' in its place"
    if len(installed) > 1:
        yield Finding("fault", "Packages", f"{' and '.join(installed)} overwrite each other's files", reinstall)
    try:
        import onnxruntime

        has_cuda = CUDA in onnxruntime.get_available_providers()
        _convolve("cpu", 0)
    except Exception as error:
        yield Finding("fault", "ONNX Runtime", f"it does not work: {error}", reinstall)
        return
    cuda_version = str(getattr(onnxruntime, "cuda_version", "") or "")
    build = f"CUDA {cuda_version}".strip() if has_cuda else "the CPU"
    yield Finding("ok", "ONNX Runtime", f"{onnxruntime.__version__}, built for {build}; a model ran on the CPU")

    driver, gpu_count = _driver(is_jetson or _has_nvidia_card(root), cuda_version if has_cuda else "")
    yield driver
    if gpu_count and has_cuda:
        yield from _gpus(gpu_count)
    elif gpu_count:
        yield Finding("warning", "CUDA", "this ONNX Runtime cannot use a GPU, so models run on the CPU", reinstall)


def _has_nvidia_card(root: Path) -> bool:
    for device in root.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def _driver(has_card: bool, cuda_version: str) -> tuple[Finding, int]:
    """Also gives the number of GPUs that are worth trying."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        if not has_card:
            return Finding("ok", "Driver", "no NVIDIA GPU or driver, so models run on the CPU"), 0
        fix = "install the NVIDIA driver; in a container, pass the GPU in (docker run --gpus all)"
        return Finding("warning", "Driver", "there is an NVIDIA GPU, but libcuda.so.1 is missing", fix), 0
    count, version = ctypes.c_int(), ctypes.c_int()
    code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if code not in (0, _CUDA_ERROR_NO_DEVICE):
        fix = "run nvidia-smi; after a driver update, reboot"
        return Finding("fault", "Driver", f"it does not start (CUDA error {code})", fix), 0
    if not count.value:
        fix = "check CUDA_VISIBLE_DEVICES, and that this user may open /dev/nvidia*"
        return Finding("warning", "Driver", "it sees no GPU, so models run on the CPU", fix), 0
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, needed = version.value // 1000, int(cuda_version.partition(".")[0] or 0)
    text = f"it supports CUDA {major}.{version.value % 1000 // 10}"
    if major < needed:
        fix = f"install a driver of the {_DRIVER_SERIES.get(needed, 'latest')} series or newer"
        fix += ", or pip install 'onnxruntime-gpu[cuda,cudnn]<1.27'" if major == 12 else ""
        return Finding("fault", "Driver", f"{text}, but this ONNX Runtime needs CUDA {needed}", fix), 0
    return Finding("ok", "Driver", f"{text} and sees {count.value} GPU{'s' * (count.value > 1)}"), count.value


def _gpus(count: int) -> Iterator[Finding]:
    from edge.runtime.cuda.libraries import missing_libraries, open_gpu, why_unsupported

    # This also loads the libraries that pip installs, as a worker does.
    gpus = [open_gpu("cuda", device_id) for device_id in range(count)]
    unsupported = {gpu: problem for gpu in gpus if (problem := why_unsupported(gpu))}
    yield from (Finding("fault", f"GPU {gpu.device_id}", *problem) for gpu, problem in unsupported.items())
    if missing := missing_libraries(with_cudnn=True):
        fix = "pip install 'edge-infer[cuda]', or put the libraries on LD_LIBRARY_PATH"
        yield Finding("fault", "CUDA", missing.partition(";")[0], fix)
        return
    yield Finding("ok", "CUDA", "the CUDA, cuBLAS, cuRAND and cuDNN libraries load")
    for gpu in (gpu for gpu in gpus if gpu not in unsupported):
        try:
            _convolve("cuda", gpu.device_id)
        except Exception as error:
            fix = "check its free memory with nvidia-smi"
            yield Finding("fault", f"GPU {gpu.device_id}", f"{gpu}: a convolution failed: {error}", fix)
        else:
            yield Finding("ok", f"GPU {gpu.device_id}", f"{gpu}: a convolution ran")
    try:
        yield Finding("ok", "TensorRT", open_gpu("tensorrt", 0).platform.rpartition(", ")[2])
    except LoadError as error:
        yield Finding("ok", "TensorRT", f"only models with `tensorrt` settings need it: {error}")


def _convolve(backend: Backend, device_id: int) -> None:
    """On a GPU the convolution needs cuDNN and the addition one of ONNX Runtime's own kernels."""
    import numpy as np
    import onnx.parser
    import onnxruntime

    model: Any = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        trial (float[1, 1, 2, 2] x, float[1, 1, 2, 2] w) => (float[1, 1, 2, 2] y) { c = Conv(x, w) y = Add(c, x) }
    """)
    onnxruntime.set_default_logger_severity(_LOG_FATAL_ONLY)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    providers = choose_providers(backend, ModelSettings(), device_id)
    with contextlib.redirect_stdout(io.StringIO()):
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)
    session.disable_fallback()
    if session.get_providers()[0] != (CPU if backend == "cpu" else CUDA):
        raise LoadError(f"ONNX Runtime could not start its {CUDA}")
    ones = np.ones((1, 1, 2, 2), np.float32)
    if not (session.run(None, {"x": ones, "w": ones})[0] == 5).all():
        raise LoadError("it gave the wrong answer")
