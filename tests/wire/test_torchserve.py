"""The JSON of /predictions: its forms, the axes that may be left out, and exact values."""

import json
import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from edge.core.errors import BadRequest
from edge.core.tensors import Signature, TensorSpec, from_array, numpy_dtype, to_array
from edge.wire.torchserve import Form, check_json, decode_json, encode_json


def one(shape=(-1, 2), datatype="FP32"):
    return Signature((TensorSpec("x", datatype, shape),), (TensorSpec("y", datatype, shape),))


MACHINE = Signature(
    (TensorSpec("rpm", "FP32", (-1, 1)), TensorSpec("line_id", "BYTES", (-1, 1)), TensorSpec("k", "INT8", (-1,), True)),
    (TensorSpec("label", "BYTES", (-1,)), TensorSpec("scores", "FP32", (-1, 2), classes=("ok", 'wo"rn'))),
)


def decoded(text, signature):
    tensors, _ = decode_json(text.encode(), signature)
    return {tensor.name: to_array(tensor).tolist() for tensor in tensors}


def echoed(text, signature):
    """The reply of a model that returns its input."""
    tensors, form = decode_json(text.encode(), signature)
    return encode_json(tensors, signature, form).decode()


@pytest.mark.parametrize(
    ("request_text", "reply"),
    [
        ("[[1, 2], [3, 4]]", "[[1,2],[3,4]]"),
        ("[1, 2]", "[1,2]"),
        ('{"x": [[1, 2]]}', '{"y":[[1,2]]}'),
        ('{"\\u0078": [1, 2]}', '{"y":[1,2]}'),
        ('{"instances": [[1, 2], [3, 4]]}', '{"predictions":[[1,2],[3,4]]}'),
        ('{"instances": [{"x": [1, 2]}]}', '{"predictions":[{"y":[1,2]}]}'),
        ("\ufeff\r\n[\r\n\t[ 1 , 2 ]\r\n]\r\n", "[[1,2]]"),
    ],
)
def test_the_reply_has_the_form_of_the_request(request_text, reply):
    assert echoed(request_text, one(datatype="INT32")) == reply


@pytest.mark.parametrize(
    ("wanted", "text", "shape", "one_row"),
    [
        ((-1,), "5", (1,), True),
        ((-1,), "[]", (0,), False),
        ((-1, 1), "5", (1, 1), True),
        ((-1, 1), "[5]", (1, 1), False),
        ((-1, 1), "[5, 6]", (2, 1), False),
        ((-1, -1), "[5, 6]", (1, 2), True),
        ((1, 2), "[5, 6]", (1, 2), True),
        ((-1, 1, 2, 2), "[[1, 2], [3, 4]]", (1, 1, 2, 2), True),
        ((-1, 2, 1), "[[1, 2], [3, 4]]", (2, 2, 1), False),
        ((2, -1, 1), "[[1], [2]]", (2, 1, 1), False),
        ((-1, 1), '{"instances": [5, 6]}', (2, 1), False),
        ((), "5", (), False),
        (None, "[[[5]]]", (1, 1, 1), False),
    ],
)
def test_the_batch_axis_and_axes_of_size_one_may_be_left_out(wanted, text, shape, one_row):
    (tensor,), form = decode_json(text.encode(), one(wanted))
    assert (tensor.shape, form.one_row) == (shape, one_row)


def test_inputs_are_found_by_name_in_any_order():
    assert decoded('{"line_id": "A", "rpm": 140}', MACHINE) == {"rpm": [[140]], "line_id": [[b"A"]]}
    text = '{"instances": [{"rpm": 1, "line_id": "é", "k": 3}, {"k": 4, "line_id": "a\\u0000b", "rpm": 2}]}'
    assert decoded(text, MACHINE) == {"rpm": [[1], [2]], "line_id": [["é".encode()], [b"a\0b"]], "k": [3, 4]}


def test_an_input_may_be_called_instances():
    assert decoded('{"instances": [1]}', Signature((TensorSpec("instances", "INT8", (-1,)),), ())) == {"instances": [1]}


def test_class_names_appear_in_every_form():
    def reply(rows, form):
        labels = from_array("label", "BYTES", np.array(["ok", "é"][:rows], object))
        scores = from_array("scores", "FP32", np.array([[0.9, 0.1], [0.25, 0.75]][:rows], np.float32))
        return json.loads(encode_json([labels, scores], MACHINE, form))

    first, second = {"ok": 0.9, 'wo"rn': 0.1}, {"ok": 0.25, 'wo"rn': 0.75}
    assert reply(1, Form(one_row=True)) == {"label": "ok", "scores": first}
    assert reply(2, Form()) == {"label": ["ok", "é"], "scores": [first, second]}
    rows = [{"label": "ok", "scores": first}, {"label": "é", "scores": second}]
    assert reply(2, Form(instances=2)) == {"predictions": rows}


def test_repeated_class_names_do_not_collide():
    signature = Signature(one().inputs, (TensorSpec("y", "FP32", (-1, 2), classes=(7, 7)),))
    assert json.loads(echoed("[1, 2]", signature)) == {"7 (0)": 1, "7 (1)": 2}


def test_an_output_that_is_not_by_row_is_never_dealt_out_to_instances():
    found = from_array("y", "INT8", np.array([[1, 2], [3, 4], [5, 6]], np.int8))
    assert encode_json([found], one(), Form(instances=2)) == b'{"predictions":[[1,2],[3,4],[5,6]]}'
    assert encode_json([found], one(), Form(one_row=True)) == b"[[1,2],[3,4],[5,6]]"


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
def test_null_is_nan_in_a_float_input(datatype):
    signature = one((-1,), datatype)
    assert echoed("[null, NaN, Infinity, -Infinity, 3]", signature) == "[NaN,NaN,Infinity,-Infinity,3.0]"
    assert math.isnan(decoded('{"x":null}', signature)["x"][0])


def test_integers_are_exact():
    assert echoed("[9007199254740993, 3.0]", one(datatype="INT64")) == "[9007199254740993,3]"


@pytest.mark.parametrize(
    ("signature", "text", "words"),
    [
        (one(datatype="UINT8"), "[1, 256]", "found '256' at byte 4"),
        (one(datatype="INT64"), "[1, 9223372036854775808]", "at byte 4"),
        (one(datatype="INT64"), "[1, 1.5]", "found '1.5'"),
        (one(datatype="INT64"), "[1, null]", "found 'null'"),
        (one(datatype="FP16"), "[1, 70000]", "found '70000'"),
        (one(datatype="BOOL"), "[true, 1]", "true or false"),
        (one(datatype="BYTES"), '["a", 1]', "a string"),
        (one(datatype="BYTES"), '["a", null]', "a string"),
        (one(datatype="BYTES"), '["a", "b\nc"]', "at byte 8"),
        (one(datatype="BYTES"), '["a", "b', "unterminated"),
        (one(), '[1, "1"]', "input 'x': expected a number"),
        (one(), "[1, true]", "expected a number"),
        (one(), '[1, {"a": 2}]', "expected a number"),
        (one(), "[1, [2]]", "at byte 4"),
        (one(), "[[1, 2], [3]]", "axis 1 has length 1"),
        (one(), "[[1, 2], 3, 4]", "at byte 9"),
        (one(), "[1, 2, 3]", "shape [3]; expected [-1, 2]"),
        (one(), "[[[1, 2]]]", "shape [1, 1, 2]"),
        (one(), "", "the end of the text"),
        (one(), "[1, 2,]", "at byte 6"),
        (one(), '{"instances": [[1, 2],\n]}', "trailing comma"),
        (one(), '{"instances": [[1, 2]], }', "trailing comma"),
        (one(), '{"x": [1, 2],}', "trailing comma"),
        (one(), "[1, 2] 3", "nothing after"),
        (one(), "\ufeff[1,\n oops]", "at byte 8 (line 2, column 2)"),
        (one(), '{"z": [1, 2]}', "an input's name ('x'), found '\"z\"'"),
        (one(), '{"x": [1, 2], "x": [1, 2]}', "'x' is repeated"),
        (one(), '{"instances": []}', "is empty"),
        (one(), '{"instances": 3}', "an array of instances"),
        (one(), '{"instances": [1, 2]}', "the instances make the shape [2]"),
        (one(), '{"instances": [[1, 2]], "more": 1}', "the only key"),
        (one((-1, -1)), '{"instances": [[1, 2], [3]]}', "the first instance has shape [2], but there is [1]"),
        (MACHINE, "[1, 2]", "an object with the inputs 'rpm', 'line_id'"),
        (MACHINE, '{"instances": [{"rpm": 1}, {"rpm": 1, "k": 1}]}', "'k' is in some instances"),
        (MACHINE, '{"instances": [{"rpm": 1, "k": 1}, {"rpm": 1}]}', "'k' is in some instances"),
    ],
)
def test_a_bad_body_is_refused_with_what_and_where(signature, text, words):
    with pytest.raises(BadRequest, match=re.escape(words)):
        decode_json(text.encode(), signature)


@pytest.mark.parametrize("body", [b"[" * 100_000, b"[1," * 100_000, b'{"x":' * 100_000], ids=["first", "later", "keys"])
def test_deep_nesting_is_refused(body):
    with pytest.raises(BadRequest, match="too deep"):
        decode_json(body, one(None))
    with pytest.raises(BadRequest, match="too deep"):
        check_json(body)


def test_ragged_data_that_implies_a_huge_shape_is_refused():
    with pytest.raises(BadRequest, match="axis 1 has length 0"):
        decode_json(b"[[" + b"0," * 59_999 + b"0]" + b",[]" * 59_999 + b"]", one(None, "FP64"))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), st.sampled_from(["BOOL", "UINT8", "UINT64", "INT16", "INT64", "FP16", "FP32", "FP64"]), st.booleans())
def test_any_array_survives_the_round_trip(data, datatype, as_instances):
    dtype = numpy_dtype(datatype)
    array = data.draw(arrays.arrays(dtype, arrays.array_shapes(max_dims=4, max_side=3)))
    text = json.dumps({"instances": array.tolist()} if as_instances else array.tolist())
    reply = json.loads(echoed(text, one((-1,) * array.ndim, datatype)))
    np.testing.assert_array_equal(np.array(reply["predictions"] if as_instances else reply, dtype), array, strict=True)


PIECES = ["[", "]", "{", "}", ",", ":", " ", '"x"', '"instances"', '"', "\\", "1", "-", ".5", "e9", "null", "NaN"]


@settings(derandomize=True, deadline=None, max_examples=600)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_json_is_valid_exactly_when_the_standard_library_says_so(text):
    try:
        json.loads(text)
    except ValueError:
        with pytest.raises(BadRequest):
            check_json(text.encode())
        with pytest.raises(BadRequest):
            decode_json(text.encode(), one(None))
    else:
        check_json(text.encode())


@pytest.mark.parametrize("rate", [TensorSpec("sr", "INT64", ()), TensorSpec("sr", "INT64", (1,), wraps_scalar=True)])
def test_a_scalar_may_come_in_a_list_and_is_no_row(rate):
    signature = Signature((TensorSpec("x", "FP32", (-1, 2)), rate), one().outputs)
    for text in (b"3", b"[3]", b"[[3]]"):
        tensors, form = decode_json(b'{"x": [[1, 2]], "sr": %b}' % text, signature)
        assert (tensors[1].shape, to_array(tensors[1]).item(), form.one_row) == (rate.shape, 3, False)
    with pytest.raises(BadRequest, match=r"'sr': the value has shape \[2\]"):
        decode_json(b'{"x": [[1, 2]], "sr": [3, 3]}', signature)
