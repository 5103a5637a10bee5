"""Fuzzes the JSON tensor codec: it must accept what a reference built on `json` accepts, with the same values."""

import json
import math
import struct
from decimal import Decimal

from harness import exact, fuzz

from edge._native.tensor_json import parse, scan, write
from edge.core.tensors import ITEM_BYTES, pack_strings

DATATYPES = list(ITEM_BYTES)
SHAPES = [(), (0,), (1,), (2,), (4,), (1, 1), (2, 2), (2, 0), (0, 2), (2, 1, 2), (2, 0, 2)]
FLOAT_CODES = {"FP16": "<e", "FP32": "<f", "FP64": "<d"}


class Number(str):
    """A number as it was written."""


def flatten(value, shape):
    if not shape:
        return [value]
    if not isinstance(value, list) or len(value) != shape[0]:
        raise ValueError
    return [leaf for item in value for leaf in flatten(item, shape[1:])]


def nesting_of(value, shape):
    """The shape, or the value's own if the two differ only in axes of size 1."""
    found = []
    while isinstance(value, list) and value:
        found.append(len(value))
        value = value[0]
    return found if [size for size in found if size != 1] == [size for size in shape if size != 1] else shape


def pack_float(value, datatype):
    if type(value) not in (Number, float) or (type(value) is Number and math.isinf(float(value))):
        raise ValueError
    value = float(value)
    if datatype != "BF16":
        return struct.pack(FLOAT_CODES[datatype], value)
    if math.isfinite(value):
        step = 2.0 ** (max(math.frexp(value)[1], -125) - 8)
        value = math.copysign(round(value / step) * step, value)
    return struct.pack("<f", value)[2:]


def pack_integer(value, datatype):
    if type(value) is not Number:
        raise ValueError
    is_zero = not value.lower().partition("e")[0].strip("-0.")
    number = Decimal(0 if is_zero else value)
    if number.adjusted() not in range(21) or number != int(number):
        raise ValueError
    return int(number).to_bytes(ITEM_BYTES[datatype], "little", signed=datatype[0] == "I")


def pack(value, datatype):
    if datatype == "BYTES" and type(value) is str:
        return pack_strings([value.encode()])
    if datatype == "BOOL" and type(value) is bool:
        return bytes([value])
    if datatype in ("BYTES", "BOOL"):
        raise ValueError
    return pack_integer(value, datatype) if "INT" in datatype else pack_float(value, datatype)


def reference(text, datatype, shape):
    try:
        value = json.loads(text.decode(), parse_int=Number, parse_float=Number)
        values = value if isinstance(value, list) else [value]
        is_nested = values and isinstance(values[0], list)
        nesting = nesting_of(values, shape) if is_nested else (math.prod(shape),)
        return b"".join(pack(leaf, datatype) for leaf in flatten(values, nesting))
    except (ValueError, ArithmeticError, RecursionError):
        return None


def native(text, datatype, shape):
    body = exact(b'{"inputs":[{"data":' + text + b"}]}")
    try:
        envelope = json.loads(scan(body))
    except ValueError as error:
        assert type(error) is ValueError, "the scanner let malformed JSON through"
        return None
    span = envelope["inputs"][0]["data"]
    if not isinstance(span, list) or body[span[0] : span[1]] != text.strip(b" \t\r\n"):
        return None
    try:
        return parse(body[: span[1]], span, datatype, shape)
    except ValueError:
        return None


def one_input(data):
    if len(data) < 2:
        return
    datatype, shape, text = DATATYPES[data[0] % len(DATATYPES)], SHAPES[data[1] % len(SHAPES)], data[2:]
    found = native(text, datatype, shape)
    assert found == reference(text, datatype, shape)
    if found is not None:
        assert native(write(exact(found), datatype), datatype, shape) == found
    # The same bytes as a tensor, as a span that no scan has vouched for, and as a whole body. They are cut off
    # anywhere, because reads past the end hide in half-finished tokens.
    text = text[: len(text) - data[1] // len(SHAPES)]
    for call in (
        lambda: json.loads(write(exact(text), datatype)),
        lambda: parse(exact(text), [0, len(text), math.prod(shape)], datatype, shape),
        lambda: json.loads(scan(exact(text))),
    ):
        try:
            call()
        except ValueError as error:
            assert type(error) is ValueError, "the codec wrote malformed JSON"


def seeds():
    for code, datatype in enumerate(DATATYPES):
        row = {"BOOL": b"true,false", "BYTES": '"a\\n\\u00e9","é€😀"'.encode()}.get(datatype, b"1.50e1, 127")
        for cut in range(16):
            yield bytes([code, SHAPES.index((2,)) + cut * len(SHAPES)]) + b"[%s]" % row
        yield bytes([code, SHAPES.index((2, 2))]) + b"[[%s],[%s]]" % (row, row)


if __name__ == "__main__":
    fuzz(one_input, seeds())
