"""Execution providers that come as plug-ins to ONNX Runtime, in packages of their own."""

import functools
import importlib
from typing import Any

import onnxruntime
from msgspec import json

from edge.core.errors import LoadError
from edge.runtime.building import Build


def openvino_build(threads: int, rewritten: bytes | None) -> Build | None:
    """None if the plug-in offers nothing for this CPU. Raises LoadError if it is not installed."""
    name, devices = _register("onnxruntime_ep_openvino", extra="openvino")
    # Each device has a twin whose name ends in .AUTO, which may choose another.
    device = next(
        (each for each in devices if each.ep_name == name and each.ep_metadata.get("ov_device") == "CPU"), None
    )
    # Left to itself, it uses every core, and computes in BF16 where the CPU can.
    config = {"INFERENCE_NUM_THREADS": str(threads), "NUM_STREAMS": "1", "INFERENCE_PRECISION_HINT": "f32"}
    options = json.encode({"CPU": config | {"ENABLE_CPU_PINNING": "NO"}}).decode()
    return Build([(name, {"load_config": options})], rewritten, device, optimizes=False) if device else None


@functools.cache
def _register(module: str, extra: str) -> tuple[str, list[Any]]:
    """The provider's name, and every provider's devices. A library may be registered only once."""
    try:
        package = importlib.import_module(module)
    except ModuleNotFoundError:
        raise LoadError(f"cpuAccelerator {extra} needs an extra: pip install 'edge-infer[{extra}]'") from None
    if not hasattr(onnxruntime, "register_execution_provider_library"):
        raise LoadError(f"cpuAccelerator {extra} needs ONNX Runtime 1.23 or newer")
    onnxruntime.register_execution_provider_library(package.get_ep_name(), package.get_library_path())
    return package.get_ep_name(), onnxruntime.get_ep_devices()
