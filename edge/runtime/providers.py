"""Chooses execution providers, and checks and spells their options, as pure functions of a model's settings.

ONNX Runtime notices a bad name or value only on a GPU, and some bad values never. Options that Edge sets itself, and
those that take pointers or load code, cannot be given.
"""

from collections.abc import Callable, Mapping
from typing import Literal

from edge.core.errors import LoadError, quoted
from edge.core.settings import BOOLEANS
from edge.core.spec import ModelSettings, OptionValue
from edge.core.tensors import Shape
from edge.runtime.limits import ShapeRanges

Backend = Literal["tensorrt", "cuda", "cpu"]
#: ONNX Runtime takes a tuple, and silently ignores a list.
Provider = tuple[str, dict[str, OptionValue]]
#: Raises ValueError, with what was expected.
_Reader = Callable[[OptionValue], OptionValue]

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
PROFILE_OPTIONS = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")


def _switch(value: OptionValue) -> bool:
    if (text := str(value).strip().lower()) not in BOOLEANS:
        raise ValueError("true or false")
    return BOOLEANS[text]


def _number(most: int = 2**31 - 1, least: int = 0) -> _Reader:
    def read(value: OptionValue) -> int:
        digits = (text := str(value).strip().removesuffix(".0")).removeprefix("-")
        if not (digits.isascii() and digits.isdigit() and len(digits) <= 20 and least <= int(text) <= most):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return read


def _choice(*names: str) -> _Reader:
    """Triton's configs give these by their position."""
    spellings = {spelling: name for index, name in enumerate(names) for spelling in (name.lower(), str(index))}

    def read(value: OptionValue) -> str:
        if (text := str(value).strip().lower()) not in spellings:
            raise ValueError(f"one of {', '.join(names)}")
        return spellings[text]

    return read


def _shapes(value: OptionValue) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in _read_shapes(str(value)))


def _read_shapes(text: str) -> list[tuple[str, Shape]]:
    shapes = []
    for item in text.split(","):
        name, _, sizes = item.strip().rpartition(":")
        if not name or not all(size.isascii() and size.isdigit() for size in sizes.split("x")):
            raise ValueError("shapes such as ids:1x16,mask:1x16")
        shapes.append((name, tuple(map(int, sizes.split("x")))))
    return shapes


_CUDA: dict[str, _Reader] = {
    **dict.fromkeys((
        "cudnn_conv1d_pad_to_nc1d", "cudnn_conv_use_max_workspace", "do_copy_in_default_stream", "enable_cudnn",
        "enable_skip_layer_norm_strict_mode", "fuse_conv_bias", "prefer_nhwc", "tunable_op_enable",
        "tunable_op_tuning_enable", "use_ep_level_unified_stream", "use_tf32",
    ), _switch),
    "arena_extend_strategy": _choice("kNextPowerOfTwo", "kSameAsRequested"),
    "cudnn_conv_algo_search": _choice("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "gpu_mem_limit": _number(2**64 - 1), "sdpa_kernel": _number(), "tunable_op_max_tuning_duration_ms": _number(),
}  # fmt: skip
_TENSORRT: dict[str, _Reader] = {
    **dict.fromkeys((
        "trt_bf16_enable", "trt_build_heuristics_enable", "trt_context_memory_sharing_enable", "trt_detailed_build_log",
        "trt_dla_enable", "trt_engine_hw_compatible", "trt_force_sequential_engine_build", "trt_fp16_enable",
        "trt_int8_enable", "trt_int8_use_native_calibration_table", "trt_layer_norm_fp32_fallback",
        "trt_sparsity_enable",
    ), _switch),
    **dict.fromkeys(("trt_dla_core", "trt_max_partition_iterations", "trt_min_subgraph_size"), _number()),
    **dict.fromkeys(("trt_int8_calibration_table_name", "trt_op_types_to_exclude", "trt_tactic_sources"), str),
    **dict.fromkeys(PROFILE_OPTIONS, _shapes),
    "trt_auxiliary_streams": _number(least=-1), "trt_builder_optimization_level": _number(5),
    "trt_max_workspace_size": _number(2**64 - 1),
}  # fmt: skip
#: Common in Triton configs, and unable to change an answer if they are left out. Each comes with why it is.
_IGNORED = {
    # Obeying them could bring back an engine that was built from other weights.
    **dict.fromkeys((
        "trt_engine_cache_enable", "trt_engine_cache_path", "trt_engine_cache_prefix", "trt_force_timing_cache",
        "trt_timing_cache_enable", "trt_timing_cache_path",
    ), "Edge keeps its own TensorRT cache"),
    **dict.fromkeys(("enable_cuda_graph", "trt_cuda_graph_enable"), "Edge captures graphs itself, with cudaGraphs"),
    **dict.fromkeys(("trt_dump_subgraphs", "trt_dump_ep_context_model"), "Edge writes no files beside a model"),
}  # fmt: skip


def backends_to_try(settings: ModelSettings) -> tuple[Backend, ...]:
    """Only `auto` ever gives more than one."""
    if settings.device_type == "cpu":
        return ("cpu",)
    order: tuple[Backend, ...] = ("tensorrt", "cuda", "cpu") if settings.tensorrt else ("cuda", "cpu")
    return order if settings.device_type == "auto" else order[:1]


def choose_providers(
    backend: Backend, settings: ModelSettings, device_id: int = 0, engine_folder: str | None = None
) -> list[Provider]:
    """In order of preference. The CPU is always last, for the shape arithmetic that belongs there."""
    providers: list[Provider] = [(CPU, {})]
    if backend == "cpu":
        return providers
    cuda: dict[str, OptionValue] = {
        "arena_extend_strategy": "kSameAsRequested",
        "cudnn_conv_algo_search": "HEURISTIC",
        **_cuda_options(settings),
        "device_id": device_id,
    }
    if settings.gpu_memory_limit_mb:
        cuda["gpu_mem_limit"] = settings.gpu_memory_limit_mb << 20
    providers.insert(0, (CUDA, cuda))
    if backend == "tensorrt" and settings.tensorrt:
        workspace_bytes = min(settings.gpu_memory_limit_mb or 1024, 1024) << 20
        tensorrt = {"trt_max_workspace_size": workspace_bytes, **_tensorrt_options(settings), "device_id": device_id}
        if settings.tensorrt.precision != "fp32":
            tensorrt[f"trt_{settings.tensorrt.precision}_enable"] = True
        if engine_folder:
            tensorrt |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": engine_folder}
            tensorrt |= {"trt_timing_cache_enable": True, "trt_timing_cache_path": engine_folder}
        providers.insert(0, (TENSORRT, tensorrt))
    return providers


def check_options(settings: ModelSettings) -> list[str]:
    """Gives warnings. It applies on every device, so that a mistake shows on a machine without a GPU as well."""
    _cuda_options(settings)
    read_profiles(_tensorrt_options(settings))
    ignored: dict[str, list[str]] = {}
    for name in (*settings.cuda_options, *(settings.tensorrt.options if settings.tensorrt else ())):
        if name in _IGNORED:
            ignored.setdefault(_IGNORED[name], []).append(name)
    return [f"{reason}, and ignores {', '.join(names)}" for reason, names in ignored.items()]


def _cuda_options(settings: ModelSettings) -> dict[str, OptionValue]:
    """This provider takes a switch as a number, where TensorRT's takes only a word."""
    options = _read("cudaOptions", settings.cuda_options, _CUDA)
    return {name: int(value) if isinstance(value, bool) else value for name, value in options.items()}


def _tensorrt_options(settings: ModelSettings) -> dict[str, OptionValue]:
    return _read("tensorrt.options", settings.tensorrt.options if settings.tensorrt else {}, _TENSORRT)


def read_profiles(options: Mapping[str, OptionValue]) -> tuple[ShapeRanges, ...]:
    """An input that is named again begins another profile. ONNX Runtime would drop a set that does not add up."""
    if not any(name in options for name in PROFILE_OPTIONS):
        return ()
    if not all(name in options for name in PROFILE_OPTIONS):
        raise LoadError(f"tensorrt.options: give all of {', '.join(PROFILE_OPTIONS)}, or none")
    lists = [sorted(_read_shapes(str(options[name])), key=lambda item: item[0]) for name in PROFILE_OPTIONS]
    if len({tuple((name, len(shape)) for name, shape in each) for each in lists}) > 1:
        raise LoadError(
            "tensorrt.options: the three trt_profile_* options must name the same inputs, in the same ranks"
        )
    profiles: list[ShapeRanges] = []
    for (name, least), (_, usual), (_, greatest) in zip(*lists, strict=True):
        if not all(low <= middle <= high for low, middle, high in zip(least, usual, greatest, strict=True)):
            raise LoadError(f"tensorrt.options: the profile of {quoted(name)} must rise from min through opt to max")
        if all(name in profile for profile in profiles):
            profiles.append({})
        next(profile for profile in profiles if name not in profile)[name] = (least, greatest)
    return tuple(profiles)


def _read(key: str, options: Mapping[str, OptionValue], readers: Mapping[str, _Reader]) -> dict[str, OptionValue]:
    values = {}
    for name, value in options.items():
        if name in readers:
            try:
                values[name] = readers[name](value)
            except ValueError as expected:
                raise LoadError(f"{key}: {name}: expected {expected}, got {quoted(value)}") from None
        elif name not in _IGNORED:
            import difflib

            near = difflib.get_close_matches(name, readers, n=1, cutoff=0.8)
            advice = f"did you mean {near[0]!r}?" if near else f"the options are {', '.join(sorted(readers))}"
            raise LoadError(f"{key}: {quoted(name)} cannot be set; {advice}")
    return values
