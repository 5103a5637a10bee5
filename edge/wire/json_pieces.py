"""Large tensors as JSON, a piece at a time, so that the whole text never exists at once.

Each piece is a few milliseconds of work. The data must have been checked: an error here comes after the reply's status.
"""

from collections.abc import Iterator
from math import prod

from edge._native import bare_json, tensor_json
from edge.core.tensors import ITEM_BYTES, Datatype, Shape, Tensor, pack_strings

#: A tensor's key, its datatype, its shape in one record, the keys of its classes, and all its data.
Field = tuple[bytes, Datatype, Shape, tuple[bytes, ...], bytes | memoryview]

#: Up to this much data is written whole, and its reply has a length.
WHOLE_BYTES = 1 << 20
_WHOLE_VALUES = 1 << 18
_PIECE_BYTES = 1 << 18
_PIECE_VALUES = 1 << 16
_LENGTH_BYTES = 4


def is_long(tensors: list[Tensor]) -> bool:
    """For nested JSON, where even a tensor with no data has brackets for each of its rows."""
    values = sum(_count_values(tensor.shape) for tensor in tensors)
    return values > _WHOLE_VALUES or sum(len(tensor.data) for tensor in tensors) > WHOLE_BYTES


def write_flat(data: bytes | memoryview, datatype: str) -> Iterator[bytes]:
    """A flat array."""
    rest, opening = memoryview(data), b"["
    while rest:
        if datatype != "BYTES":
            end = _PIECE_VALUES * ITEM_BYTES[datatype]
        elif not (end := tensor_json.strings_end(rest, _PIECE_VALUES, _PIECE_BYTES)):
            end = tensor_json.strings_end(rest, 1, len(rest))
            yield opening
            yield from _write_long_string(rest[_LENGTH_BYTES:end])
            rest, opening = rest[end:], b","
            continue
        yield opening + tensor_json.write(rest[:end], datatype)[1:-1]
        rest, opening = rest[end:], b","
    yield b"[]" if opening == b"[" else b"]"


def write_records(fields: list[Field], records: int, separator: bytes = b",") -> Iterator[bytes]:
    """What `bare_json.write` gives."""
    values = sum(_count_values(field[2]) for field in fields)
    rests, step = [memoryview(field[4]) for field in fields], max(1, _PIECE_VALUES // values)
    for start in range(0, records, step):
        count = min(step, records - start)
        part: list[Field] = []
        for index, (key, datatype, shape, class_keys, _) in enumerate(fields):
            rest, elements = rests[index], count * prod(shape)
            end = elements * ITEM_BYTES[datatype] or tensor_json.strings_end(rest, elements, len(rest))
            part.append((key, datatype, shape, class_keys, rest[:end]))
            rests[index] = rest[end:]
        before = separator if start else b""
        if values <= _PIECE_VALUES and sum(len(field[4]) for field in part) <= WHOLE_BYTES:
            yield before + bare_json.write(part, count, separator)
        else:
            yield before
            yield from _write_apart(part, count, separator)


def _write_apart(fields: list[Field], records: int, separator: bytes) -> Iterator[bytes]:
    """For records that are too long to be one piece."""
    if records > 1:
        first, second = [], []
        for key, datatype, shape, class_keys, data in fields:
            elements = records // 2 * prod(shape)
            end = elements * ITEM_BYTES[datatype] or tensor_json.strings_end(data, elements, len(data))
            first.append((key, datatype, shape, class_keys, data[:end]))
            second.append((key, datatype, shape, class_keys, data[end:]))
        yield from write_records(first, records // 2, separator)
        yield separator
        yield from write_records(second, records - records // 2, separator)
        return
    is_keyed = bool(fields[0][0])
    for index, (key, datatype, shape, class_keys, data) in enumerate(fields):
        yield (b"," if index else b"{" * is_keyed) + key
        if len(shape) > 1:
            yield b"["
            yield from write_records([(b"", datatype, shape[1:], class_keys, data)], shape[0])
            yield b"]"
        elif shape and not class_keys:
            yield from write_flat(data, datatype)
        elif not shape and datatype == "BYTES":
            yield from _write_long_string(memoryview(data)[_LENGTH_BYTES:])
        else:
            yield bare_json.write([(b"", datatype, shape, class_keys, data)], 1)
    yield b"}" * is_keyed


def _write_long_string(text: memoryview) -> Iterator[bytes]:
    yield b'"'
    while text:
        end = _PIECE_BYTES
        # Never inside a character.
        while end < len(text) and text[end] & 0xC0 == 0x80:
            end += 1
        yield tensor_json.write(pack_strings([bytes(text[:end])]), "BYTES")[2:-2]
        text = text[end:]
    yield b'"'


def _count_values(shape: Shape) -> int:
    return prod(shape[: shape.index(0)] if 0 in shape else shape)
