"""Checks model settings, wherever they come from, and lays one source of them over another."""

import difflib
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, inspect, structs

from edge.core.errors import BadRequest, LoadError, quoted
from edge.core.spec import ModelSettings, ModelSpec
from edge.repository.config.handler_names import resolve_handler
from edge.repository.config.op_libraries import library_problem
from edge.repository.names import stays_inside

BUILT_IN_HANDLERS = ("image_classifier", "text_embedder")
_GPU_KEYS = ("deviceIds", "gpuMemoryLimitMB", "cudaOptions", "tensorrt", "precision", "overlapCopies", "cudaGraphs")
_BATCH_KEYS = ("preferredBatchSizes", "padding", "padBatchTo")
PROBED_BATCH_SIZE = 32
# Timers and native counters overflow beyond this.
LARGEST_NUMBER = 2**31 - 1

# TorchServe's keys that mean nothing here, and those that change answers when they are switched on.
_IGNORED_KEYS = (
    "useJobTicket", "useVenv", "asyncCommunication", "parallelType", "parallelLevel", "torchrun", "pt2",
    "sequenceMaxIdleMSec", "sequenceTimeoutMSec", "maxNumSequence", "maxSequenceJobQueueSize",
)  # fmt: skip
_REFUSED_KEYS = ("sequenceBatching", "continuousBatching")
# Guesses for which the key with the nearest spelling is not the one that was meant.
_MEANT_KEYS = {
    "timeout": "responseTimeout", "device": "deviceType", "gpu": "deviceType", "threads": "intraOpThreads",
    "numthreads": "intraOpThreads",
}  # fmt: skip
_GPU_MEMORY_KEY = "gpuMemoryLimitMB"
_HOST_MEMORY = re.compile(r"(max|host|cpu|worker)*(mem|memory|ram)(limit|max)?([mg]i?b|bytes)?")


class Layer(Struct, frozen=True):
    """The settings that one file or call gives, under their camelCase keys."""

    label: str
    values: dict[str, Any]
    warnings: tuple[str, ...] = ()
    #: What to tell the user if a `batchSize` of 0 in `values` stands for something else that they wrote.
    unbatched_reason: str = ""


class _Invalid(Exception):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def yaml_layer(path: Path, label: str, *, archived: bool) -> Layer:
    """Reads `model-config.yaml`. In an archive, unknown keys may have been meant for a TorchServe handler."""
    from edge.repository.config.yaml_file import read_mapping

    known = [field.encode_name for field in structs.fields(ModelSettings)]
    values, warnings = {}, []
    for key, value in read_mapping(path, label).items():
        if key in _REFUSED_KEYS and str(value).lower() != "false":
            raise LoadError(f"{label}: {key} is not supported; remove it, and let clients carry the model's state")
        if key in _IGNORED_KEYS + _REFUSED_KEYS:
            warnings.append(f"{label}: {key} is a TorchServe setting that Edge ignores")
        elif key in known and not (key == "handler" and isinstance(value, dict) and archived):
            values[key] = value
        elif archived and (key in known or not nearest_key(key, [*known, *_REFUSED_KEYS], cutoff=0.85)):
            warnings.append(f"{label}: {quoted(key)} is ignored; values for a handler belong under handlerOptions")
        else:
            problem = _unknown_key(key, [*known, *_REFUSED_KEYS], "values for a handler belong under handlerOptions")
            raise LoadError(f"{label}: {problem}")
    return Layer(label, values, tuple(warnings))


def combine(layers: Sequence[Layer], folders: Sequence[str]) -> ModelSettings:
    """Later layers win key by key, and also undo earlier keys that no longer make sense."""
    values: dict[str, Any] = {}
    labels: dict[str, str] = {}
    try:
        for layer in layers:
            labels |= dict.fromkeys(layer.values, layer.label)
            given = _convert(layer.values)
            values = _still_valid(values, layer.values, given) | _as_mapping(given, layer.values)
        return _checked(values, folders, unbatched_reason(layers))
    except _Invalid as error:
        raise LoadError(f"{labels.get(error.key, layers[-1].label)}: {error}") from None


def unbatched_reason(layers: Sequence[Layer]) -> str:
    """That of the layer that turns batching off, if one does and has any."""
    deciding = next((layer for layer in reversed(layers) if "batchSize" in layer.values), None)
    return deciding.unbatched_reason if deciding and deciding.values["batchSize"] == 0 else ""


def with_overrides(spec: ModelSpec, changes: Mapping[str, object]) -> ModelSpec:
    """Applies camelCase setting changes from an API, with the checks that a file gets. Raises BadRequest."""
    if isinstance(handler := changes.get("handler"), str):
        changes = {**changes, "handler": resolve_handler(handler, spec.folders, BUILT_IN_HANDLERS)}
    try:
        settings = _checked(msgspec.to_builtins(spec.settings) | dict(changes), spec.folders, spec.unbatched_reason)
    except _Invalid as error:
        raise BadRequest(str(error)) from None
    return structs.replace(spec, settings=settings)


def _as_mapping(settings: ModelSettings, keys: Iterable[str]) -> dict[str, Any]:
    everything = msgspec.to_builtins(settings)
    return {key: everything[key] for key in keys}


def _still_valid(earlier: dict[str, Any], keys: Mapping[str, object], later: ModelSettings) -> dict[str, Any]:
    dropped: list[str] = []
    if later.device_type == "cpu":
        dropped += _GPU_KEYS
    if later.batch_size == 0:
        dropped += _BATCH_KEYS
    if "minWorkers" in keys and later.min_workers > (earlier.get("maxWorkers") or math.inf):
        dropped.append("maxWorkers")
    if later.max_workers and later.max_workers < earlier.get("minWorkers", 0):
        earlier = earlier | {"minWorkers": later.max_workers}
    if later.batch_size and (sizes := earlier.get("preferredBatchSizes")):
        earlier = earlier | {"preferredBatchSizes": [size for size in sizes if size <= later.batch_size]}
    return {key: value for key, value in earlier.items() if key not in dropped}


def _checked(values: dict[str, Any], folders: Sequence[str], why_unbatched: str) -> ModelSettings:
    settings = _convert(values)
    for key, problem in _contradictions(settings, why_unbatched):
        raise _Invalid(key, problem)
    if settings.handler is not None:
        _check_handler(settings.handler, folders)
    for name in settings.custom_ops:
        if fault := library_problem(name, folders):
            raise _Invalid("customOps", f"customOps: {fault}")
    return settings


def _convert(values: Mapping[str, Any]) -> ModelSettings:
    schema = inspect.type_info(ModelSettings)
    try:
        settings = msgspec.convert(_read(schema, dict(values), ()), ModelSettings)
        # Workers get their settings as MessagePack, so what they will see is what is compared and shown.
        return msgspec.msgpack.decode(msgspec.msgpack.encode(settings), type=ModelSettings)
    except (msgspec.ValidationError, OverflowError, TypeError, UnicodeError) as error:
        raise _Invalid("handlerOptions", f"a value cannot be used: {error}") from None


def _read(schema: inspect.Type, value: Any, path: tuple[str, ...]) -> Any:
    """Fits a value to its schema. msgspec would do so too, but its errors name neither the value nor the fix."""
    if isinstance(schema, inspect.Metadata):
        return _read(schema.type, value, path)
    if isinstance(schema, inspect.AnyType):
        return value
    if isinstance(schema, inspect.UnionType):
        options = [option for option in schema.types if not isinstance(option, inspect.NoneType)]
        if value is None and schema.includes_none:
            return None
        if len(options) == 1:
            return _read(options[0], value, path)
        if lists := [option for option in options if isinstance(option, inspect.VarTupleType)]:
            # A list, or a word that stands for one.
            word = str(value).strip().lower()
            is_word = any(isinstance(option, inspect.LiteralType) and word in option.values for option in options)
            return word if is_word else _read(lists[0], value, path)
        if any(isinstance(option, inspect.StrType) for option in options):
            if isinstance(value, str | int | float):
                return value
        elif (number := _number(value)) is not None:
            return number
    elif isinstance(schema, inspect.StructType) and isinstance(value, dict):
        return _read_fields(schema, value, path)
    elif isinstance(schema, inspect.DictType) and isinstance(value, dict):
        return {key: _read(schema.value_type, item, (*path, key)) for key, item in value.items()}
    elif isinstance(schema, inspect.VarTupleType) and isinstance(value, list | tuple):
        return [_read(schema.item_type, item, path) for item in value]
    elif isinstance(schema, inspect.LiteralType) and str(value).strip().lower() in schema.values:
        return value.strip().lower()
    elif isinstance(schema, inspect.StrType) and isinstance(value, str):
        return value
    elif isinstance(schema, inspect.BoolType) and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    elif isinstance(schema, inspect.IntType | inspect.FloatType) and (number := _number(value)) is not None:
        above = number > schema.gt if schema.gt is not None else number >= (schema.ge or 0)
        if above and number <= (schema.le or LARGEST_NUMBER):
            if isinstance(schema, inspect.FloatType):
                return number
            if number == int(number):
                return int(number)
    came = "no value" if value is None else "a mapping" if isinstance(value, dict) else quoted(value)
    hint = "; values for a handler belong under handlerOptions" if path == ("handler",) else ""
    raise _Invalid(path[0], f"{'.'.join(path)}: expected {_expected(schema)}, got {came}{hint}")


def _read_fields(schema: inspect.StructType, values: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    fields = {field.encode_name: field for field in schema.fields}
    where = f"{'.'.join(path)}: " if path else ""
    for key in values:
        if key not in fields:
            raise _Invalid((*path, key)[0], where + _unknown_key(key, fields, f"the keys are {', '.join(fields)}"))
    for key, field in fields.items():
        if field.required and key not in values:
            raise _Invalid(path[0], f"{where}{key} is missing; give {_expected(field.type)}")
    return {key: _read(fields[key].type, value, (*path, key)) for key, value in values.items()}


def _number(value: object) -> int | float | None:
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _expected(schema: inspect.Type) -> str:
    match schema:
        case inspect.IntType() | inspect.FloatType():
            noun = "a whole number" if isinstance(schema, inspect.IntType) else "a number"
            start = f"above {schema.gt} and up" if schema.gt is not None else f"from {schema.ge or 0}"
            return f"{noun} {start} to {schema.le or LARGEST_NUMBER}"
        case inspect.LiteralType():
            return "one of " + ", ".join(map(str, schema.values))
        case inspect.VarTupleType(item_type=inspect.StrType()):
            return "a list of names, in square brackets"
        case inspect.VarTupleType():
            return "a list such as [1, 2]"
        case inspect.StructType():
            return f"a mapping with the keys {', '.join(field.encode_name for field in schema.fields)}, or {{}}"
        case inspect.DictType():
            return "a mapping"
        case inspect.StrType():
            return "text"
        case inspect.BoolType():
            return "true or false"
        case inspect.UnionType() if not any(isinstance(option, inspect.StrType) for option in schema.types):
            return "a number"
    return "a single value"


def nearest_key(key: str, known: Iterable[str], cutoff: float) -> str | None:
    """The known key that is most like this one, whatever their letter case and punctuation."""
    folded = {_fold(name): name for name in known}
    matches = difflib.get_close_matches(_fold(key), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def _fold(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower()


def _unknown_key(key: str, known: Collection[str], otherwise: str) -> str:
    meant = _MEANT_KEYS.get(_fold(key), "")
    nearest = meant if meant in known else nearest_key(key, known, cutoff=0.7)
    if _GPU_MEMORY_KEY in known and nearest in (None, _GPU_MEMORY_KEY) and _HOST_MEMORY.fullmatch(_fold(key)):
        nearest = None
        otherwise = f"limit host memory on the container or systemd unit; {_GPU_MEMORY_KEY} caps only a GPU's memory"
    return f"unknown key {quoted(key)}; " + (f"did you mean {nearest}?" if nearest else otherwise)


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
    for key in _BATCH_KEYS:
        if settings.batch_size == 0 and values[key]:
            yield key, f"{key} needs batching, but {why_unbatched or 'batchSize is 0; remove one of them'}"
    size, preferred = settings.batch_size or PROBED_BATCH_SIZE, max(settings.preferred_batch_sizes, default=0)
    if preferred > size:
        yield "preferredBatchSizes", f"the preferred batch size {preferred} is over the batch size ({size}); lower it"
    if settings.batch_size != 0 and 0 < settings.client_timeout_ms <= settings.max_batch_delay_ms:
        yield (
            "maxBatchDelay",
            f"maxBatchDelay ({settings.max_batch_delay_ms:g} ms) is not less than clientTimeoutInMills "
            f"({settings.client_timeout_ms:g} ms), so a lone request would expire; lower maxBatchDelay",
        )
    if list(settings.pad_batch_to) != sorted(set(settings.pad_batch_to)):
        yield "padBatchTo", f"padBatchTo: expected rising sizes, got {list(settings.pad_batch_to)}"
    if padding := settings.padding:
        if not padding.buckets or list(padding.buckets) != sorted(set(padding.buckets)):
            yield "padding", f"padding.buckets: expected one or more rising lengths, got {list(padding.buckets)}"
        if not padding.inputs:
            yield "padding", "padding.inputs is empty; name the inputs to pad"


def _check_handler(handler: str, folders: Sequence[str]) -> None:
    if handler in BUILT_IN_HANDLERS:
        return
    if not handler.endswith(".py") or not stays_inside(handler):
        raise _Invalid(
            "handler",
            f"handler: expected {', '.join(BUILT_IN_HANDLERS)} or a .py file beside the model, got {quoted(handler)}",
        )
    if not any(os.path.isfile(os.path.join(folder, handler)) for folder in folders):
        raise _Invalid("handler", f"handler: {quoted(handler)} is not in the model's folder")
