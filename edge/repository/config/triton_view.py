"""Shows a loaded model as Triton's normalised configuration, which can be sent back as an override."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from google.protobuf import json_format
from msgspec import structs

from edge.core.inference import ModelFacts
from edge.core.spec import ModelSettings, ModelSpec, QueueLevels, QueuePolicy
from edge.core.tensors import TensorSpec
from edge.repository.config import python_model
from edge.repository.config.triton_config import BACKEND, PLATFORM
from edge.repository.config.triton_sequences import show_sequencing
from edge.repository.folders import GRAPH_FILE
from edge.wire.triton_messages import model_config_pb2

# What the file said in these is in effect as it stands. All else is rebuilt, or was ignored and must not be claimed.
_KEPT_FIELDS = (
    "version_policy", "default_model_filename", "parameters", "optimization", "model_warmup", "model_repository_agents",
    "model_operations",
)  # fmt: skip


def model_config(spec: ModelSpec, facts: ModelFacts) -> Any:
    """The `ModelConfig` message."""
    if python := facts.traits.python:
        spec = structs.replace(spec, triton_config=python.config, declared_batch_size=python.max_batch_size)
    given = model_config_pb2.ModelConfig.FromString(spec.triton_config)
    if spec.ensemble:
        given.name, given.platform = spec.name, "ensemble"
        return given
    config = model_config_pb2.ModelConfig(
        name=spec.name,
        platform=PLATFORM,
        backend=BACKEND,
        max_batch_size=_max_batch_size(spec, facts),
        **{field.name: value for field, value in given.ListFields() if field.name in _KEPT_FIELDS},
    )
    config.default_model_filename = config.default_model_filename or GRAPH_FILE
    if not spec.triton_config:
        config.version_policy.all.SetInParent()
    # Their dims were written for the given max_batch_size and for the graph's own inputs.
    if spec.declared_batch_size is None or spec.settings.handler:
        config.ClearField("model_warmup")
    for warmup in config.model_warmup:
        warmup.batch_size = min(warmup.batch_size, max(config.max_batch_size, 1))
    batch_axes = 1 if config.max_batch_size else 0
    _add_tensors(config.input, facts.signature.inputs, given.input, batch_axes)
    _add_tensors(config.output, facts.signature.outputs, given.output, batch_axes)
    # Sent back, a partial list would hide the outputs that it lacks, while an empty one is completed from the graph.
    if len(config.output) < len(facts.signature.outputs):
        config.ClearField("output")
    _add_instances(config, spec.settings)
    if spec.sequencing:
        show_sequencing(config, given, spec)
    elif config.max_batch_size and facts.batching.size:
        _add_batching(config, spec.settings)
    if python:
        python_model.adjust_view(config, given)
    if spec.settings.response_cache:
        config.response_cache.enable = True
    if spec.levels:
        _add_levels(config.dynamic_batching, spec.levels, spec.settings)
    return config


def model_config_json(spec: ModelSpec, facts: ModelFacts) -> dict[str, Any]:
    return as_json(model_config(spec, facts))


def as_json(config: Any) -> dict[str, Any]:
    """As Triton writes it: defaults are shown, unset messages are left out, and 64-bit integers are numbers."""
    fields = json_format.MessageToDict(
        config, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return _with_numbers(fields, config.DESCRIPTOR)


def _max_batch_size(spec: ModelSpec, facts: ModelFacts) -> int:
    if spec.declared_batch_size is not None and not spec.settings.handler:
        return spec.declared_batch_size and (facts.batching.size or spec.declared_batch_size)
    # Clients take the first axis off every tensor when this is above 0.
    tensors = (*facts.signature.inputs, *facts.signature.outputs)
    if any(tensor.name in spec.settings.moved_axes for tensor in tensors):
        return 0
    return facts.batching.size if all(tensor.shape and tensor.shape[0] == -1 for tensor in tensors) else 0


def _add_tensors(target: Any, tensors: Sequence[TensorSpec], given: Sequence[Any], batch_axes: int) -> None:
    declared = {item.name: item for item in given}
    for tensor in tensors:
        # Triton cannot write these shapes, and a guess that came back as an override would refuse good requests.
        if tensor.shape is None or tensor.shape[:batch_axes] != (-1,) * batch_axes:
            continue
        item = target.add(name=tensor.name)
        if tensor.name in declared:
            item.CopyFrom(declared[tensor.name])
        if item.HasField("reshape"):
            # The batch axis may have been found at load, after these were written with it.
            extra_axes = len(item.dims) - (len(tensor.shape) - batch_axes)
            del item.dims[:extra_axes], item.reshape.shape[:extra_axes]
        else:
            item.dims[:] = tensor.shape[batch_axes:]
        # By number, because protobuf's pure-Python form takes no name here.
        datatypes = item.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_name
        item.data_type = datatypes["TYPE_" + tensor.datatype.replace("BYTES", "STRING")].number
        if tensor.optional:
            item.optional = True


def _add_instances(config: Any, settings: ModelSettings) -> None:
    kind, workers = f"KIND_{settings.device_type.upper()}", max(settings.min_workers, 1)
    # A group that lists no GPUs has them all.
    listed = () if settings.device_ids == "all" else settings.device_ids
    devices = (0,) if settings.device_type == "gpu" and not settings.device_ids else listed
    counts = Counter(devices[worker % len(devices)] if devices else None for worker in range(workers))
    for index, (device, count) in enumerate(counts.items()):
        gpus = [] if device is None else [device]
        config.instance_group.add(name=f"{config.name}_{index}", kind=kind, count=count, gpus=gpus)


def _add_batching(config: Any, settings: ModelSettings) -> None:
    batching = config.dynamic_batching
    preferred = [size for size in settings.preferred_batch_sizes if size <= config.max_batch_size]
    batching.preferred_batch_size[:] = preferred or [config.max_batch_size]
    batching.max_queue_delay_microseconds = round(settings.max_batch_delay_ms * 1000)
    _show_policy(batching.default_queue_policy, QueuePolicy(settings.job_queue_size, settings.queue_timeout_ms))


def _add_levels(batching: Any, levels: QueueLevels, settings: ModelSettings) -> None:
    batching.priority_levels, batching.default_priority_level = levels.count, levels.default_level
    _show_policy(batching.default_queue_policy, levels.default_under(settings))
    for level, policy in levels.policies.items():
        _show_policy(batching.priority_queue_policy[level], policy)


def _show_policy(shown: Any, policy: QueuePolicy) -> None:
    shown.max_queue_size = policy.size
    shown.default_timeout_microseconds = round(policy.timeout_ms * 1000)
    shown.timeout_action = shown.DELAY if policy.delays else shown.REJECT
    shown.allow_timeout_override = policy.allows_override


def _with_numbers(fields: dict[str, Any], descriptor: Any) -> dict[str, Any]:
    return {name: _number_value(value, descriptor.fields_by_name[name]) for name, value in fields.items()}


def _number_value(value: Any, field: Any) -> Any:
    if isinstance(value, list):
        return [_number_value(item, field) for item in value]
    if field.message_type is None:
        return int(value) if field.cpp_type in (field.CPPTYPE_INT64, field.CPPTYPE_UINT64) else value
    if field.message_type.GetOptions().map_entry:
        return {key: _number_value(item, field.message_type.fields_by_name["value"]) for key, item in value.items()}
    return _with_numbers(value, field.message_type)
