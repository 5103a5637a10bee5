"""Chooses execution providers and their options, as pure functions of a model's settings."""

import hashlib
from collections.abc import Mapping
from typing import Literal

from msgspec import json

from edge.errors import LoadError, quoted
from edge.repository.spec import ModelSettings, OptionValue

Backend = Literal["tensorrt", "cuda", "cpu"]
#: ONNX Runtime takes a tuple, and silently ignores a list.
Provider = tuple[str, dict[str, OptionValue]]

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"

# ONNX Runtime notices a misspelt option only on a GPU. Left out are the options that Edge sets itself, those that take
# pointers or write files, and CUDA graphs, which give stale answers without fixed buffers.
_CUDA_OPTIONS = frozenset({
    "arena_extend_strategy", "cudnn_conv1d_pad_to_nc1d", "cudnn_conv_algo_search", "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream", "enable_cudnn", "enable_skip_layer_norm_strict_mode", "fuse_conv_bias",
    "gpu_mem_limit", "prefer_nhwc", "sdpa_kernel", "tunable_op_enable", "tunable_op_max_tuning_duration_ms",
    "tunable_op_tuning_enable", "use_ep_level_unified_stream", "use_tf32",
})  # fmt: skip
_TENSORRT_OPTIONS = frozenset({
    "trt_auxiliary_streams", "trt_build_heuristics_enable", "trt_builder_optimization_level",
    "trt_context_memory_sharing_enable", "trt_detailed_build_log", "trt_dla_core", "trt_dla_enable",
    "trt_engine_hw_compatible", "trt_force_sequential_engine_build", "trt_int8_calibration_table_name",
    "trt_int8_use_native_calibration_table", "trt_layer_norm_fp32_fallback", "trt_max_partition_iterations",
    "trt_max_workspace_size", "trt_min_subgraph_size", "trt_op_types_to_exclude", "trt_profile_max_shapes",
    "trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_sparsity_enable", "trt_tactic_sources",
    "trt_bf16_enable", "trt_fp16_enable", "trt_int8_enable",
})  # fmt: skip
#: Common in Triton configs. Obeying them could bring back an engine that was built from other weights.
_IGNORED_OPTIONS = frozenset({
    "trt_engine_cache_enable", "trt_engine_cache_path", "trt_engine_cache_prefix", "trt_force_timing_cache",
    "trt_timing_cache_enable", "trt_timing_cache_path",
})  # fmt: skip
_PROFILE_OPTIONS = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")


def backends_to_try(settings: ModelSettings) -> tuple[Backend, ...]:
    """Only `auto` ever gives more than one."""
    if settings.device_type == "cpu":
        return ("cpu",)
    order: tuple[Backend, ...] = ("tensorrt", "cuda", "cpu") if settings.tensorrt else ("cuda", "cpu")
    return order if settings.device_type == "auto" else order[:1]


def check_options(settings: ModelSettings) -> list[str]:
    """Gives warnings. It applies on every device, so that a mistake shows on a machine without a GPU as well."""
    _check_names("cudaOptions", settings.cuda_options, _CUDA_OPTIONS)
    options = settings.tensorrt.options if settings.tensorrt else {}
    _check_names("tensorrt.options", _tensorrt_options(options), _TENSORRT_OPTIONS)
    if len({name in options for name in _PROFILE_OPTIONS}) > 1:
        raise LoadError(f"tensorrt.options: give all of {', '.join(_PROFILE_OPTIONS)}, or none")
    ignored = [name for name in options if name in _IGNORED_OPTIONS]
    return [f"Edge keeps its own TensorRT cache, and ignores {', '.join(ignored)}"] if ignored else []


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
        **{name: int(value) if isinstance(value, bool) else value for name, value in settings.cuda_options.items()},
        "device_id": device_id,
    }
    if settings.gpu_memory_limit_mb:
        cuda["gpu_mem_limit"] = settings.gpu_memory_limit_mb << 20
    providers.insert(0, (CUDA, cuda))
    if backend == "tensorrt" and settings.tensorrt:
        workspace_bytes = min(settings.gpu_memory_limit_mb or 1024, 1024) << 20
        tensorrt = {"trt_max_workspace_size": workspace_bytes, **_tensorrt_options(settings.tensorrt.options)}
        tensorrt["device_id"] = device_id
        if settings.tensorrt.precision != "fp32":
            tensorrt[f"trt_{settings.tensorrt.precision}_enable"] = True
        if engine_folder:
            tensorrt |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": engine_folder}
            tensorrt |= {"trt_timing_cache_enable": True, "trt_timing_cache_path": engine_folder}
        providers.insert(0, (TENSORRT, tensorrt))
    return providers


def engine_key(content_hash: str, settings: ModelSettings, graph_level: str, platform: str) -> str:
    """Names the folder for a model's engines. ONNX Runtime's own cache key covers neither weights nor options."""
    options = choose_providers("tensorrt", settings, device_id=0)[0][1]
    return hashlib.sha256(json.encode([content_hash, options, graph_level, platform], order="sorted")).hexdigest()[:32]


def _tensorrt_options(options: Mapping[str, OptionValue]) -> dict[str, OptionValue]:
    """This provider may refuse a switch that is written as a number."""
    return {
        name: str(value).lower() in ("1", "true") if name.endswith("_enable") else value
        for name, value in options.items()
        if name not in _IGNORED_OPTIONS
    }


def _check_names(key: str, options: Mapping[str, OptionValue], allowed: frozenset[str]) -> None:
    for name in options:
        if name not in allowed:
            import difflib

            near = difflib.get_close_matches(name, allowed, n=1, cutoff=0.8)
            advice = f"did you mean {near[0]!r}?" if near else f"the options are {', '.join(sorted(allowed))}"
            raise LoadError(f"{key}: {quoted(name)} cannot be set; {advice}")
