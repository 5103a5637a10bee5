"""Fuzzes the reader and writer of JSON that states no shapes, as on /predictions."""

import json
import math

from harness import exact, fuzz

from edge._native import bare_json
from edge._native.tensor_json import check_binary
from edge.core.tensors import ITEM_BYTES

DATATYPES = list(ITEM_BYTES)


def read_records(datatype, text):
    records = bare_json.Records(exact(text))
    try:
        places = [{"a": 0, "b": 1}.get(name, -1) for name, _, _ in records.scan(8, 0)]
        (values,) = records.fill(places, [(datatype, 2, True)], True)
    except ValueError:
        return
    check_binary(values, datatype, 2 * records.rows)
    assert datatype == "BYTES" or len(values) == 2 * records.rows * ITEM_BYTES[datatype]


def one_input(data):
    if not data:
        return
    datatype, text = DATATYPES[data[0] % len(DATATYPES)], data[1:]
    read_records(datatype, text)
    try:
        bare_json.check(exact(text))
    except ValueError:
        is_json = False
    else:
        is_json = True
        json.loads(text.decode("utf-8-sig"))
    try:
        _, instances, given = bare_json.read(exact(text), [("a", datatype), ("b", datatype)], 0)
    except ValueError:
        return
    assert is_json
    for _, shape, values in given:
        elements = math.prod(shape) * (instances or 1)
        check_binary(values, datatype, elements)
        assert datatype == "BYTES" or len(values) == elements * ITEM_BYTES[datatype]
        json.loads(b"[%s]" % bare_json.write([(b"", datatype, shape, [], values)], instances or 1))


def seeds():
    for code, datatype in enumerate(DATATYPES):
        value = {"BOOL": b"true", "BYTES": b'"a\\n"'}.get(datatype, b"1.0")
        yield bytes([code]) + b"[[%s],[%s]]" % (value, value)
        yield bytes([code]) + b'{"instances":[{"a":%s,"b":[%s]}]}' % (value, value)
        yield bytes([code]) + b'[{"a":%s,"b":%s,"id":[1]},{"b":null}]' % (value, value)
        yield bytes([code]) + b'{"a":%s,"b":true}\n{"b":%s}' % (value, value)


if __name__ == "__main__":
    fuzz(one_input, seeds())
