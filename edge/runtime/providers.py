"""Chooses execution providers and their options, as pure functions of a model's settings."""

from typing import Literal

from edge.core.spec import ModelSettings, OptionValue
from edge.runtime.provider_options import cuda_options, tensorrt_options

Backend = Literal["tensorrt", "cuda", "cpu"]
#: ONNX Runtime takes a tuple, and silently ignores a list.
Provider = tuple[str, dict[str, OptionValue]]

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"


def backends_to_try(settings: ModelSettings) -> tuple[Backend, ...]:
    """Only `auto` ever gives more than one."""
    if settings.device_type == "cpu":
        return ("cpu",)
    order: tuple[Backend, ...] = ("tensorrt", "cuda", "cpu") if settings.tensorrt else ("cuda", "cpu")
    return order if settings.device_type == "auto" else order[:1]


def choose_providers(
    backend: Backend, settings: ModelSettings, device_id: int, engine_folder: str | None = None
) -> list[Provider]:
    """In order of preference. The CPU is always last, for the shape arithmetic that belongs there."""
    providers: list[Provider] = [(CPU, {})]
    if backend == "cpu":
        return providers
    cuda: dict[str, OptionValue] = {
        "arena_extend_strategy": "kSameAsRequested",
        "cudnn_conv_algo_search": "HEURISTIC",
        **cuda_options(settings),
        "device_id": device_id,
    }
    if settings.gpu_memory_limit_mb:
        cuda["gpu_mem_limit"] = settings.gpu_memory_limit_mb << 20
    providers.insert(0, (CUDA, cuda))
    if backend == "tensorrt" and settings.tensorrt:
        workspace_bytes = min(settings.gpu_memory_limit_mb or 1024, 1024) << 20
        tensorrt = {"trt_max_workspace_size": workspace_bytes, **tensorrt_options(settings), "device_id": device_id}
        if settings.tensorrt.precision != "fp32":
            tensorrt[f"trt_{settings.tensorrt.precision}_enable"] = True
        if engine_folder:
            tensorrt |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": engine_folder}
            tensorrt |= {"trt_timing_cache_enable": True, "trt_timing_cache_path": engine_folder}
        providers.insert(0, (TENSORRT, tensorrt))
    return providers
