"""Converts plain values to `ModelSettings` with msgspec, and words what it refuses: the key, the value and the fix."""

import contextlib
import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, get_args, get_origin

import msgspec
from msgspec import Struct, inspect, structs

from edge.core.errors import quoted
from edge.core.spec import ModelSettings

HANDLER_VALUES_ADVICE = "values for a handler belong under handlerOptions"
# Guesses for which the key with the nearest spelling is not the one that was meant.
_MEANT_KEYS = {
    "timeout": "responseTimeout", "device": "deviceType", "gpu": "deviceType", "threads": "intraOpThreads",
    "numthreads": "intraOpThreads",
}  # fmt: skip
_GPU_MEMORY_KEY = "gpuMemoryLimitMB"
_HOST_MEMORY = re.compile(r"(max|host|cpu|worker)*(mem|memory|ram)(limit|max)?([mg]i?b|bytes)?")


class InvalidSetting(Exception):
    """`key` is the top-level key at fault, which tells the file that set it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def to_settings(values: Mapping[str, Any]) -> ModelSettings:
    """`values` are under their camelCase keys. Raises InvalidSetting."""
    try:
        settings = _convert(dict(values), ModelSettings, ())
        # Workers get their settings as MessagePack, so what they will see is what is compared and shown.
        return msgspec.msgpack.decode(msgspec.msgpack.encode(settings), type=ModelSettings)
    except (msgspec.ValidationError, OverflowError, TypeError, UnicodeError) as error:
        raise InvalidSetting("handlerOptions", f"a value cannot be used: {error}") from None


def _convert(value: Any, annotation: Any, path: tuple[str, ...]) -> Any:
    """What msgspec refuses is tried again part by part, because its errors name no value and no key of a mapping."""
    for spelling in _spellings(value):
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(spelling, annotation)
    for option in _options(annotation):
        if get_origin(option) is tuple and isinstance(value, list | tuple):
            return [_convert(item, get_args(option)[0], path) for item in value]
        if get_origin(option) is dict and isinstance(value, dict):
            return {key: _convert(item, get_args(option)[1], (*path, key)) for key, item in value.items()}
        if isinstance(option, type(Struct)) and isinstance(value, dict):
            return _convert_fields(value, option, path)
    came = "no value" if value is None else "a mapping" if isinstance(value, dict) else quoted(value)
    hint = f"; {HANDLER_VALUES_ADVICE}" if path == ("handler",) else ""
    raise InvalidSetting(path[0], f"{'.'.join(path)}: expected {_expected(annotation)}, got {came}{hint}")


def _convert_fields(values: dict[str, Any], struct: Any, path: tuple[str, ...]) -> Any:
    fields = {field.encode_name: field for field in structs.fields(struct)}
    where = f"{'.'.join(path)}: " if path else ""
    for key in values:
        if key not in fields:
            advice = unknown_key(key, fields, f"the keys are {', '.join(fields)}")
            raise InvalidSetting((*path, key)[0], where + advice)
    for key, field in fields.items():
        if field.required and key not in values:
            raise InvalidSetting(path[0], f"{where}{key} is missing; give {_expected(field.type)}")
    return {key: _convert(value, fields[key].type, (*path, key)) for key, value in values.items()}


def _spellings(value: Any) -> Iterator[Any]:
    """The value, then what it may stand for: `GPU` for `gpu`, and `"True"`, `"010"` or `10.0` for what they spell."""
    yield value
    if isinstance(value, str):
        word = value.strip().lower()
        yield {"true": True, "false": False}.get(word, word)
        for number_type in (int, float):
            with contextlib.suppress(ValueError):
                yield from _spellings(number_type(word))
    elif isinstance(value, float) and value.is_integer():
        yield int(value)


def _options(annotation: Any) -> list[Any]:
    """The types that an annotation allows, without their constraints."""
    if get_origin(annotation) in (None, tuple, dict):
        return [annotation]
    return [option for argument in get_args(annotation) for option in _options(argument)]


def _expected(annotation: Any) -> str:
    schema: Any = inspect.type_info(annotation)
    while isinstance(schema, inspect.Metadata | inspect.UnionType):
        if isinstance(schema, inspect.UnionType) and len(schema.types) > 2:
            return "a single value"
        schema = schema.type if isinstance(schema, inspect.Metadata) else schema.types[0]
    match schema:
        case inspect.IntType(le=None):
            return "a number"
        case inspect.IntType() | inspect.FloatType():
            noun = "a whole number" if isinstance(schema, inspect.IntType) else "a number"
            start = f"from {schema.ge}" if schema.gt is None else f"above {schema.gt} and up"
            return f"{noun} {start} to {schema.le}"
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
    return "true or false" if isinstance(schema, inspect.BoolType) else "text"


def nearest_key(key: str, known: Iterable[str], cutoff: float) -> str | None:
    """The known key that is most like this one, whatever their letter case and punctuation."""
    folded = {_fold(name): name for name in known}
    matches = difflib.get_close_matches(_fold(key), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def _fold(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower()


def unknown_key(key: str, known: Collection[str], otherwise: str) -> str:
    meant = _MEANT_KEYS.get(_fold(key), "")
    nearest = meant if meant in known else nearest_key(key, known, cutoff=0.7)
    if _GPU_MEMORY_KEY in known and nearest in (None, _GPU_MEMORY_KEY) and _HOST_MEMORY.fullmatch(_fold(key)):
        nearest = "memoryLimitMB"
    return f"unknown key {quoted(key)}; " + (f"did you mean {nearest}?" if nearest else otherwise)
