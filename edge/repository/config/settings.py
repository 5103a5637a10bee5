"""Checks model settings, wherever they come from, and lays one source of them over another."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, product
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from msgspec import Struct, structs

from edge.core.errors import BadRequest, LoadError, quoted
from edge.core.sequences import Sequencing, State
from edge.core.spec import DEFAULT_BATCH_SIZE, ModelSettings, ModelSpec
from edge.repository.config.op_libraries import library_problem
from edge.repository.config.schema import HANDLER_VALUES_ADVICE, InvalidSetting, nearest_key, to_settings, unknown_key
from edge.repository.folders import find_file
from edge.repository.names import name_problem, stays_inside

BUILT_IN_HANDLERS = ("image_classifier", "object_detector", "text_embedder", "reranker", "text_classifier")
_GPU_KEYS = ("deviceIds", "gpuMemoryLimitMB", "cudaOptions", "tensorrt", "precision", "overlapCopies", "cudaGraphs")
#: An ensemble has no workers and no batches, so all other keys belong to its members.
ENSEMBLE_KEYS = ("jobQueueSize", "clientTimeoutInMills", "responseCache", "defaultVersion", "traffic", "shadow")
BATCH_KEYS = ("preferredBatchSizes", "padding", "padBatchTo")

# TorchServe's keys that mean nothing here, and those that change answers when they are switched on.
_IGNORED_KEYS = (
    "useJobTicket", "useVenv", "asyncCommunication", "parallelType", "parallelLevel", "torchrun", "pt2",
    "sequenceMaxIdleMSec", "sequenceTimeoutMSec", "maxNumSequence", "maxSequenceJobQueueSize",
)  # fmt: skip
_REFUSED_KEYS = ("sequenceBatching", "continuousBatching")


class Layer(Struct, frozen=True):
    """The settings that one file or call gives, under their camelCase keys."""

    label: str
    values: dict[str, Any]
    warnings: tuple[str, ...] = ()
    #: What to tell the user if a `batchSize` of 0 in `values` stands for something else that they wrote.
    unbatched_reason: str = ""


def yaml_layer(path: Path, label: str, *, archived: bool) -> Layer:
    """Reads `model-config.yaml`. In an archive, unknown keys may have been meant for a TorchServe handler."""
    from edge.repository.config.yaml_file import read_mapping

    known = [field.encode_name for field in structs.fields(ModelSettings)]
    values, warnings = {}, []
    for key, value in read_mapping(path, label).items():
        if key in _REFUSED_KEYS and str(value).lower() != "false":
            raise LoadError(
                f"{label}: {key} is not supported; remove it, and name the model's state tensors under 'state'"
            )
        if key in _IGNORED_KEYS + _REFUSED_KEYS:
            warnings.append(f"{label}: {key} is a TorchServe setting that Edge ignores")
        elif key in known and not (key == "handler" and isinstance(value, dict) and archived):
            values[key] = value
        elif archived and (key in known or not nearest_key(key, [*known, *_REFUSED_KEYS], cutoff=0.85)):
            warnings.append(f"{label}: {quoted(key)} is ignored; {HANDLER_VALUES_ADVICE}")
        else:
            raise LoadError(f"{label}: {unknown_key(key, [*known, *_REFUSED_KEYS], HANDLER_VALUES_ADVICE)}")
    return Layer(label, values, tuple(warnings))


def combine(layers: Sequence[Layer], folders: Sequence[str]) -> ModelSettings:
    """Later layers win key by key, and also undo earlier keys that no longer make sense."""
    values: dict[str, Any] = {}
    labels: dict[str, str] = {}
    try:
        for layer in layers:
            labels |= dict.fromkeys(layer.values, layer.label)
            given = to_settings(layer.values)
            plain = msgspec.to_builtins(given)
            values = _still_valid(values, layer.values, given) | {key: plain[key] for key in layer.values}
        return _checked(values, folders, unbatched_reason(layers))
    except InvalidSetting as error:
        raise LoadError(f"{labels.get(error.key, layers[-1].label)}: {error}") from None


def unbatched_reason(layers: Sequence[Layer]) -> str:
    """That of the layer that turns batching off, if one does and has any."""
    deciding = next((layer for layer in reversed(layers) if "batchSize" in layer.values), None)
    return deciding.unbatched_reason if deciding and deciding.values["batchSize"] == 0 else ""


def with_overrides(spec: ModelSpec, changes: Mapping[str, object]) -> ModelSpec:
    """Applies camelCase setting changes from an API, with the checks that a file gets. Raises BadRequest."""
    if spec.ensemble and (problem := ensemble_problem(changes)):
        raise BadRequest(problem)
    if isinstance(handler := changes.get("handler"), str):
        changes = {**changes, "handler": resolve_handler(handler, spec.folders)}
    try:
        settings = _checked(msgspec.to_builtins(spec.settings) | dict(changes), spec.folders, spec.unbatched_reason)
    except InvalidSetting as error:
        raise BadRequest(str(error)) from None
    return structs.replace(spec, settings=settings)


def ensemble_problem(keys: Iterable[str]) -> str:
    """Empty if an ensemble can have all of these settings."""
    wrong = ", ".join(key for key in keys if key not in ENSEMBLE_KEYS)
    return wrong and f"an ensemble has no workers or batches of its own; set {wrong} on a member"


def with_state(spec: ModelSpec) -> ModelSpec:
    """Adds the `state` of its settings to what a Triton config says of sequences. Raises LoadError."""
    if spec.backend != "onnxruntime" and (spec.settings.state or spec.settings.batch_axis):
        raise LoadError("state and batchAxis are only for ONNX models; use sequence_batching in config.pbtxt")
    if not (pairs := spec.settings.state):
        return spec
    sequencing = spec.sequencing or Sequencing()
    states = [state for state in sequencing.states if state.input_name not in pairs]
    states += [State(fed, kept) for fed, kept in pairs.items()]
    return structs.replace(spec, sequencing=structs.replace(sequencing, states=tuple(states)))


def _still_valid(earlier: dict[str, Any], keys: Mapping[str, object], later: ModelSettings) -> dict[str, Any]:
    dropped: list[str] = []
    if later.device_type == "cpu":
        dropped += _GPU_KEYS
    if later.batch_size == 0:
        dropped += BATCH_KEYS
    if "minWorkers" in keys and later.min_workers > (earlier.get("maxWorkers") or math.inf):
        dropped.append("maxWorkers")
    if later.max_workers and later.max_workers < earlier.get("minWorkers", 0):
        earlier = earlier | {"minWorkers": later.max_workers}
    if later.batch_size and (sizes := earlier.get("preferredBatchSizes")):
        earlier = earlier | {"preferredBatchSizes": [size for size in sizes if size <= later.batch_size]}
    return {key: value for key, value in earlier.items() if key not in dropped}


def _checked(values: dict[str, Any], folders: Sequence[str], why_unbatched: str) -> ModelSettings:
    settings = to_settings(values)
    for key, problem in chain(_contradictions(settings, why_unbatched), _missing_code(settings, folders)):
        raise InvalidSetting(key, problem)
    return settings


def _contradictions(settings: ModelSettings, why_unbatched: str) -> Iterator[tuple[str, str]]:
    values, defaults = msgspec.to_builtins(settings), msgspec.to_builtins(ModelSettings())
    if settings.worker_limit < settings.min_workers:
        yield (
            "maxWorkers",
            f"maxWorkers ({settings.max_workers}) is less than minWorkers ({settings.min_workers}); "
            "raise maxWorkers or lower minWorkers",
        )
    for key in _GPU_KEYS:
        if settings.device_type == "cpu" and values[key] != defaults[key]:
            yield key, f"{key} needs a GPU, but deviceType is cpu; remove one of them"
    for key in BATCH_KEYS:
        if settings.batch_size == 0 and values[key]:
            yield key, f"{key} needs batching, but {why_unbatched or 'batchSize is 0; remove one of them'}"
    size, preferred = settings.batch_size or DEFAULT_BATCH_SIZE, max(settings.preferred_batch_sizes, default=0)
    if preferred > size:
        yield "preferredBatchSizes", f"the preferred batch size {preferred} is over the batch size ({size}); lower it"
    if settings.batch_size != 0 and 0 < settings.queue_timeout_ms <= settings.max_batch_delay_ms:
        yield (
            "maxBatchDelay",
            f"maxBatchDelay ({settings.max_batch_delay_ms:g} ms) is not less than clientTimeoutInMills "
            f"({settings.queue_timeout_ms:g} ms), so a lone request would expire; lower maxBatchDelay",
        )
    if settings.columns and settings.handler:
        yield "columns", "columns is for a model that takes tables, but a handler takes files; remove one of them"
    for key, other in product(("state", "batchAxis"), ("handler", "padding")):
        if values[key] and values[other]:
            yield key, f"{key} cannot be combined with {other}; remove one of them"
    if settings.response_cache and settings.state:
        yield "responseCache", "Response Cache does not currently support a model with state; turn the cache off"
    if settings.traffic and not any(settings.traffic.values()):
        yield "traffic", "traffic: all weights are 0; give a version a share"
    for key, names in (("traffic", settings.traffic), ("shadow", [settings.shadow])):
        yield from (
            (key, f"{key}: {problem}") for name in filter(None, names) if (problem := name_problem(name, "version"))
        )
    if list(settings.pad_batch_to) != sorted(set(settings.pad_batch_to)):
        yield "padBatchTo", f"padBatchTo: expected rising sizes, got {list(settings.pad_batch_to)}"
    if padding := settings.padding:
        if not padding.buckets or list(padding.buckets) != sorted(set(padding.buckets)):
            yield "padding", f"padding.buckets: expected one or more rising lengths, got {list(padding.buckets)}"
        if not padding.inputs:
            yield "padding", "padding.inputs is empty; name the inputs to pad"


def _missing_code(settings: ModelSettings, folders: Sequence[str]) -> Iterator[tuple[str, str]]:
    handler = settings.handler
    if handler is not None and handler not in BUILT_IN_HANDLERS:
        if not handler.endswith(".py") or not stays_inside(handler):
            built_in = ", ".join(BUILT_IN_HANDLERS)
            yield "handler", f"handler: expected {built_in} or a .py file beside the model, got {quoted(handler)}"
        elif not find_file(handler, folders):
            yield "handler", f"handler: {quoted(handler)} is not in the model's folder"
    for name in settings.custom_ops:
        if fault := library_problem(name, folders):
            yield "customOps", f"customOps: {fault}"


def resolve_handler(given: str, folders: Sequence[str]) -> str:
    """The `handler` setting for a name in a register call: a path or a module, and perhaps a function.

    The model's own file comes before a built-in handler. A name that means neither is returned as it is.
    """
    path = PurePosixPath(given.partition(":")[0].removesuffix(".py"))
    if ".." in path.parts:
        return given
    # TorchServe keeps only the last part of a path, because the archiver puts every file at the top.
    files = [f"{path.name}.py"] if path.is_absolute() else [f"{path}.py", f"{path.name}.py"]
    for file in files if given not in BUILT_IN_HANDLERS else ():
        if find_file(file, folders):
            return file
    module = path.name.removeprefix("ts.torch_handler.")
    return module if module in BUILT_IN_HANDLERS else given
