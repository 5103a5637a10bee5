"""Turns the scheduling, device and ONNX Runtime fields of a Triton configuration into Edge's settings."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from edge.core.errors import LoadError, quoted
from edge.core.spec import DEFAULT_BATCH_SIZE, LARGEST_NUMBER, ModelSettings, QueueLevels, QueuePolicy, SessionOptions
from edge.repository.config.settings import BUILT_IN_HANDLERS
from edge.repository.config.triton_sequences import sequence_settings
from edge.wire.triton_messages import model_config_pb2

_Group = model_config_pb2.ModelInstanceGroup
_GRAPH_LEVELS: dict[int, Literal["all", "extended", "basic", "disabled"]] = {
    0: "all", -1: "basic", 1: "extended", 2: "disabled",
}  # fmt: skip
# Triton gives these CUDA options as numbers where ONNX Runtime takes names.
_CUDA_NAMES = {
    "cudnn_conv_algo_search": {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"},
    "arena_extend_strategy": {"0": "kNextPowerOfTwo", "1": "kSameAsRequested"},
}
_CUDA_PARAMETERS = (*_CUDA_NAMES, "gpu_mem_limit", "do_copy_in_default_stream")
_TENSORRT_SHORT_NAMES = ("max_workspace_size_bytes", "int8_calibration_table_name", "int8_use_native_calibration_table")
_TENSORRT_CACHE_PREFIXES = ("trt_engine_cache_", "trt_timing_cache_", "trt_force_timing_cache", "trt_dump_")
_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_DEVICE_INITIALIZERS = "session.use_device_allocator_for_initializers"
_MOST_ROWS = 65536
_BOOLEANS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def read(message: Any) -> tuple[dict[str, Any], SessionOptions, list[str]]:
    """Settings under their camelCase keys, session options, and warnings."""
    ignored = _hints(message)
    parameters = {key: item.string_value.strip() for key, item in sorted(message.parameters.items())}
    values = _batching(message, ignored) | _instances(message, ignored)
    if message.HasField("response_cache"):
        values["responseCache"] = message.response_cache.enable
    accelerators = _accelerators(message, parameters, ignored)
    if values.get("deviceType") != "cpu":
        values |= accelerators
    if threads := _whole_number(parameters, "intra_op_thread_count", most=1024):
        values["intraOpThreads"] = threads
    # A load call can thus give one to a hub model. It cannot name code, which only the model's own files may.
    if parameters.get("handler") in BUILT_IN_HANDLERS:
        values["handler"] = parameters.pop("handler")
    session = _session(message, parameters, ignored)
    ignored += [f"the parameter {quoted(key)}, set to {quoted(text)}," for key, text in parameters.items()]
    return values, session, [f"{what} is ignored" for what in dict.fromkeys(ignored)]


def check_cache(message: Any, settings: ModelSettings) -> None:
    """Raises LoadError for a model whose answer does not follow from one request alone."""
    for kind, is_used in (
        ("sequence batching", message.HasField("sequence_batching")),
        ("the decoupled transaction policy", message.model_transaction_policy.decoupled),
    ):
        if is_used and settings.response_cache:
            raise LoadError(f"Response Cache does not currently support a model with {kind}; turn the cache off")


def _hints(message: Any) -> list[str]:
    batching, optimization = message.dynamic_batching, message.optimization
    used = {
        "runtime": message.runtime,
        "metric_tags": message.metric_tags,
        "model_metrics": message.model_metrics.ListFields(),
        "with no priority_levels, priority_queue_policy": batching.priority_queue_policy
        and not batching.priority_levels,
        "optimization.priority": optimization.priority,
        "optimization.cuda": optimization.cuda.ListFields(),
        "optimization.eager_batching": optimization.eager_batching,
    }
    return [field for field, value in used.items() if value]


def _batching(message: Any, ignored: list[str]) -> dict[str, Any]:
    """Requests share a run only where Triton would have let them."""
    if message.HasField("sequence_batching"):
        return sequence_settings(message)
    size, batching = min(message.max_batch_size, _MOST_ROWS), message.dynamic_batching
    auto_completed = not (message.input and message.output)
    if not message.HasField("dynamic_batching"):
        if auto_completed and size == 0:
            return {}
        return {"batchSize": size if auto_completed and size > 1 else 0}
    values = _queue(batching.default_queue_policy)
    if size == 0 and not auto_completed:
        if not read_levels(message):
            ignored.append("with max_batch_size 0, dynamic_batching")
        return values | {"batchSize": 0}
    if size:
        values["batchSize"] = size
    preferred = sorted({rows for rows in batching.preferred_batch_size if 1 <= rows <= (size or DEFAULT_BATCH_SIZE)})
    ignored += [f"the preferred_batch_size {rows}" for rows in batching.preferred_batch_size if rows not in preferred]
    # A full batch never waits, so that size alone says nothing new.
    if preferred and preferred != [size]:
        values["preferredBatchSizes"] = preferred
    values["maxBatchDelay"] = min(batching.max_queue_delay_microseconds / 1000, LARGEST_NUMBER)
    policies = [
        batching.default_queue_policy,
        *(batching.priority_queue_policy.values() if batching.priority_levels else ()),
    ]
    if any(0 < _queue(policy).get("clientTimeoutInMills", 0) <= values["maxBatchDelay"] for policy in policies):
        values["maxBatchDelay"] = 0
        ignored.append("a lone request would expire first, so max_queue_delay_microseconds")
    # Triton has no default limit on waiting, so Edge's must not cut a long delay short.
    if values["maxBatchDelay"] >= ModelSettings().queue_timeout_ms:
        values.setdefault("clientTimeoutInMills", 0)
    return values


def _queue(policy: Any) -> dict[str, Any]:
    values = {}
    if policy.max_queue_size:
        values["jobQueueSize"] = min(policy.max_queue_size, LARGEST_NUMBER)
    if policy.timeout_action == policy.DELAY:
        values["clientTimeoutInMills"] = 0
    elif policy.default_timeout_microseconds:
        values["clientTimeoutInMills"] = min(policy.default_timeout_microseconds / 1000, LARGEST_NUMBER)
    return values


def read_levels(message: Any) -> QueueLevels | None:
    """None for one plain queue, which the settings describe. Raises LoadError."""
    batching = message.dynamic_batching
    count, level = batching.priority_levels, batching.default_priority_level
    default = _policy(batching.default_queue_policy, batching, is_written=batching.HasField("default_queue_policy"))
    if not (count or default.delays):
        return None
    given = sorted(batching.priority_queue_policy) if count else []
    policies = {number: _policy(batching.priority_queue_policy[number], batching) for number in given}
    if count and not 1 <= level <= count:
        raise LoadError(f"default priority level must be in range [1, {count}], but default_priority_level is {level}")
    if outside := [number for number in policies if not 1 <= number <= count]:
        raise LoadError(f"priority queue policy must have priority level in range [1, {count}], got {outside[0]}")
    if batching.preserve_ordering and count > 1:
        raise LoadError("Only one priority level is allowed with preserve_ordering; remove one of them")
    if batching.preserve_ordering and any(policy.delays for policy in (default, *policies.values())):
        raise LoadError("a queue policy can not have DELAY as timeout action with preserve_ordering; remove one")
    return QueueLevels(count, level if count else 0, default, policies)


def _policy(policy: Any, batching: Any, *, is_written: bool = True) -> QueuePolicy:
    """What it leaves unlimited gets the limit that any model has, if that outlasts the batch's delay."""
    usual, delays = ModelSettings(), policy.timeout_action == policy.DELAY
    timeout_ms = min(policy.default_timeout_microseconds / 1000, LARGEST_NUMBER)
    if not (timeout_ms or delays) and batching.max_queue_delay_microseconds / 1000 < usual.queue_timeout_ms:
        timeout_ms = usual.queue_timeout_ms
    size = min(policy.max_queue_size, LARGEST_NUMBER) or usual.job_queue_size
    return QueuePolicy(size, timeout_ms, delays, policy.allow_timeout_override or not is_written)


def _instances(message: Any, ignored: list[str]) -> dict[str, Any]:
    for group in message.instance_group:
        if not 0 <= group.count <= 256:
            raise LoadError(f"instance_group.count: expected 1 to 256, got {group.count}")
        if group.kind == _Group.KIND_CPU and group.gpus:
            ignored.append("in a KIND_CPU instance_group, gpus")
        hints = {"rate_limiter", "secondary_devices", "profile", "host_policy"}
        ignored += [f"instance_group.{field.name}" for field, _ in group.ListFields() if field.name in hints]
    groups = [group for group in message.instance_group if not group.passive]
    if len(groups) < len(message.instance_group):
        ignored.append("a passive instance_group")
    if not groups:
        return {}
    on_gpu = [group for group in groups if group.kind != _Group.KIND_CPU]
    if not on_gpu:
        return {"deviceType": "cpu", "minWorkers": sum(group.count or 1 for group in groups)}
    if len(on_gpu) < len(groups):
        ignored.append("beside a GPU group, a KIND_CPU instance_group")
    devices = [device for group in on_gpu for _ in range(group.count or 1) for device in group.gpus or [0]]
    values: dict[str, Any] = {"minWorkers": len(devices)}
    if any(group.kind == _Group.KIND_GPU for group in on_gpu):
        values["deviceType"] = "gpu"
    if any(group.gpus for group in on_gpu):
        values["deviceIds"] = devices
    return values


def _accelerators(message: Any, parameters: dict[str, str], ignored: list[str]) -> dict[str, Any]:
    accelerators = message.optimization.execution_accelerators
    ignored += [f"the CPU accelerator {quoted(item.name)}" for item in accelerators.cpu_execution_accelerator]
    values: dict[str, Any] = {}
    cuda = {key: parameters.pop(key) for key in _CUDA_PARAMETERS if key in parameters}
    for item in accelerators.gpu_execution_accelerator:
        options = dict(sorted(item.parameters.items()))
        if item.name == "tensorrt":
            values["tensorrt"] = _tensorrt(options, ignored)
        elif item.name == "cuda":
            cuda |= options
        else:
            ignored.append(f"Edge has 'tensorrt' and 'cuda', so the GPU accelerator {quoted(item.name)}")
    if limit_bytes := _whole_number(cuda, "gpu_mem_limit"):
        # The largest size_t is how people write "no limit".
        values |= {"gpuMemoryLimitMB": math.ceil(limit_bytes / 2**20)} if limit_bytes < 2**50 else {}
    if "gpu_mem_limit" in cuda:
        ignored.append(f"gpu_mem_limit, set to {quoted(cuda.pop('gpu_mem_limit'))} and not a number of bytes,")
    if cuda:
        values["cudaOptions"] = {key: _CUDA_NAMES.get(key, {}).get(value, value) for key, value in cuda.items()}
    return values


def _tensorrt(parameters: Mapping[str, str], ignored: list[str]) -> dict[str, Any]:
    precision, options = "fp32", {}
    for key, value in parameters.items():
        if key == "precision_mode":
            precision = value
        elif key.startswith(_TENSORRT_CACHE_PREFIXES):
            ignored.append(f"Edge keeps its own engine cache, so the tensorrt parameter {quoted(key)}")
        elif key.startswith("trt_"):
            options[key] = value
        elif key in _TENSORRT_SHORT_NAMES:
            options["trt_" + key.removesuffix("_bytes")] = value
        else:
            ignored.append(f"the unknown tensorrt parameter {quoted(key)}")
    return {"precision": precision, "options": options}


def _session(message: Any, parameters: dict[str, str], ignored: list[str]) -> SessionOptions:
    """Takes the parameters that it can use out of `parameters`."""
    level = message.optimization.graph.level
    if level not in _GRAPH_LEVELS:
        ignored.append(f"optimization.graph.level {level}")
    shrinkage = parameters.pop(_SHRINKAGE, "")
    return SessionOptions(
        graph_level=_GRAPH_LEVELS.get(level, "all"),
        inter_op_threads=_whole_number(parameters, "inter_op_thread_count", most=1024) or None,
        parallel=bool(_whole_number(parameters, "execution_mode", most=1)),
        memory_arena=_boolean(parameters, "enable_mem_arena", default=True),
        memory_pattern=_boolean(parameters, "enable_mem_pattern", default=True),
        session_entries={_DEVICE_INITIALIZERS: "1"} if _boolean(parameters, _DEVICE_INITIALIZERS) else {},
        run_entries={_SHRINKAGE: shrinkage} if shrinkage else {},
    )


def _whole_number(parameters: dict[str, str], key: str, most: int = 2**64 - 1) -> int:
    """0 for a value that cannot be used, which stays in `parameters` to be reported as ignored."""
    text = parameters.get(key, "")
    is_usable = text.isascii() and text.isdigit() and len(text) <= 20 and int(text) <= most
    return int(parameters.pop(key)) if is_usable else 0


def _boolean(parameters: dict[str, str], key: str, *, default: bool = False) -> bool:
    return _BOOLEANS[parameters.pop(key).lower()] if parameters.get(key, "").lower() in _BOOLEANS else default
