"""JSON that is written in pieces is the very text that is written whole."""

import random
from math import prod

import numpy as np
import pytest

from edge._native import bare_json, tensor_json
from edge.core.tensors import Tensor, numpy_dtype, pack_strings
from edge.wire import json_pieces


@pytest.fixture(autouse=True)
def tiny_pieces(monkeypatch):
    for name, size in {"WHOLE_BYTES": 40, "_PIECE_BYTES": 16, "_PIECE_VALUES": 5}.items():
        monkeypatch.setattr(json_pieces, name, size)


def made_up(choose, datatype, count):
    if datatype == "BYTES":
        texts = ("".join(choose.choices('a"\\\n\0é€😀', k=choose.choice([0, 1, 3, 30]))) for _ in range(count))
        return pack_strings(text.encode() for text in texts)
    return np.array(choose.choices([0, 1, 100], k=count)).astype(numpy_dtype(datatype)).tobytes()


@pytest.mark.parametrize("datatype", ["FP32", "BOOL", "INT64", "BYTES"])
def test_a_flat_array(datatype):
    choose = random.Random(1)
    for count in range(40):
        data = made_up(choose, datatype, count)
        pieces = list(json_pieces.write_flat(data, datatype))
        assert b"".join(pieces) == tensor_json.write(data, datatype)
        assert max(map(len, pieces)) < 130


def test_nested_records_with_keys_classes_scalars_and_empty_axes():
    choose = random.Random(2)
    for _ in range(1500):
        records, keys, fields = (
            choose.choice([0, 1, 1, 2, 7]),
            choose.choice([[b""], [b'"a":'], [b'"a":', b'"b":']]),
            [],
        )
        for key in keys:
            datatype = choose.choice(["FP32", "INT8", "BYTES"])
            shape = tuple(choose.choices([0, 1, 2, 3, 8], [1, 3, 3, 3, 3], k=choose.randrange(4)))
            classes = tuple(b'"%d":' % index for index in range(shape[-1])) if shape and choose.random() < 0.3 else ()
            fields.append((key, datatype, shape, classes, made_up(choose, datatype, records * prod(shape))))
        assert b"".join(json_pieces.write_records(fields, records)) == bare_json.write(fields, records), fields


def test_a_billion_empty_rows_count_as_long_though_they_have_no_data():
    assert json_pieces.is_long([Tensor("y", "FP32", (10**9, 0), b"")])
    assert not json_pieces.is_long([Tensor("y", "FP32", (0, 10**9), b"")])


def test_commas_are_counted_at_every_length():
    text = bytes(random.Random(3).choices(b",,0", k=700))
    assert [tensor_json.count_commas(text[:size]) for size in range(700)] == [
        text[:size].count(b",") for size in range(700)
    ]
    assert tensor_json.count_commas(b"," * 1000) == 1000
