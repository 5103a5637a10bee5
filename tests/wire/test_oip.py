"""HTTP bodies to requests, and outputs to replies, with tritonclient as the other side."""

import json

import numpy as np
import pytest
import tritonclient.http as triton

from edge.core.errors import BadRequest, TooLarge
from edge.core.inference import InferRequest, RequestedOutput
from edge.core.tensors import ITEM_BYTES, Signature, Tensor, TensorSpec, from_array, numpy_dtype, pack_strings
from edge.wire.client import decode_response, encode_request
from edge.wire.oip import decode_raw_request, decode_request, encode_response
from edge.wire.warmup import load_warmup

X = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}
X_TENSOR = from_array("x", "FP32", np.array([[1, 2], [3, 4]], np.float32))
CLEAN = json.dumps({"inputs": [X]}).encode()


def decode(body, header_length=None):
    return decode_request(body if isinstance(body, bytes) else json.dumps(body).encode(), header_length, "m", "")


def decode_binary(binary, **fields):
    entry = {**X, "data": None, "parameters": {"binary_data_size": len(binary)}, **fields}
    text = json.dumps({"inputs": [entry]}).encode()
    return decode(text + binary, b"%d" % len(text))


def echo(request):
    specs = tuple(TensorSpec(tensor.name, tensor.datatype, None) for tensor in request.inputs)
    chunks, header_length = encode_response(request, "3", request.inputs, Signature(specs, specs))
    return b"".join(chunks), header_length


def sample(datatype, shape=(1, 3)):
    values = ["", "é", "a\0b"] if datatype == "BYTES" else [0, 1, 100]
    return np.resize(np.array(values, numpy_dtype(datatype)), shape)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "expected a JSON object, found the end of the text at byte 0 "),
        (b'{"id":"abc', "unterminated string, which starts at byte 6 "),
        (b'{"id":"a\nb"}', "control character '\\x0a' at byte 8 (line 1, column 9)"),
        (b'{"id":"\xff"}', "not UTF-8: it holds '\\xff' at byte 7 "),
        ('{"inputs":[]}'.encode("utf-16"), "found UTF-16"),
        (b"[" * 100_000, "expected a JSON object, found '[' at byte 0 "),
        (b'{"inputs":' + b"[" * 100_000, "too deep at byte 41 "),
        (b'{"inputs":[{"data":' + b"[" * 100_000, "too deep at byte 51 "),
        (b'{"parameters":' + b'{"a":' * 100_000, "too deep at byte"),
        (b'{"inputs":[],}', "expected a key in double quotes, found '}' after a trailing comma at byte 13 "),
        (CLEAN + b"x", f"nothing after the JSON object, found 'x' at byte {len(CLEAN)} "),
        (b'{"inputs":[],"inputs":[]}', "'inputs' is repeated at byte 13 "),
        (b'{"inputs":[{"data":[1],"d\\u0061ta":[2]}]}', "'data' is repeated at byte 23 "),
        (b'{"inputs":[{"shape":[1],"shape":[2]}]}', "'shape' is repeated"),
        (b"{}", "missing required field `inputs`"),
        (b'{"inputs":{"a":{"data":[1]}}}', "Expected `array`, got `object` - at `$.inputs`"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_malformed_json_is_refused_with_its_position(body, message):
    with pytest.raises(BadRequest) as caught:
        decode(body)
    assert message in str(caught.value)


@pytest.mark.parametrize(("old", "new"), [(b"4\r", b"oops\r"), (b'"id"', b"oops")])
def test_positions_refer_to_the_body_as_it_was_sent(old, new):
    text = json.dumps({"inputs": [X], "id": "a"}, indent=2).replace("\n", "\r\n")
    body = b"\xef\xbb\xbf" + text.encode().replace(old, new)
    offset = body.index(b"oops")
    line, column = body.count(b"\n", 0, offset) + 1, offset - body.rindex(b"\n", 0, offset)
    with pytest.raises(BadRequest, match=rf"at byte {offset} \(line {line}, column {column}\)"):
        decode(body)


@pytest.mark.parametrize(
    "body",
    [
        b"\xef\xbb\xbf" + CLEAN,
        json.dumps({"inputs": [X]}, indent=4).replace("\n", "\r\n").encode() + b"\r\n",
        CLEAN.replace(b"data", b"d\\u0061ta").replace(b"inputs", b"\\u0069nputs"),
        {"inputs": [dict(reversed(X.items()))]},
        {"inputs": [{**X, "data": [[1, 2], [3, 4]]}]},
        {"inputs": [{**X, "parameters": None}], "id": None, "outputs": None, "parameters": None, "model_name": None},
        {"inputs": [X], "model_name": "other", "outputs": []},
        {"inputs": [{**X, "parameters": {"content_type": "np", "data": [7]}}], "parameters": {"priority": 0, "a": {}}},
        {"inputs": [X], "parameters": {"sequence_id": 0, "sequence_start": False, "timeout": None}},
    ],
)
def test_harmless_variations_decode_as_the_clean_request(body):
    assert decode(body) == InferRequest("m", "", [X_TENSOR])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"inputs": [X], "input": 1}, "unknown field 'input' at `$`; the valid fields are inputs, id, outputs,"),
        ({"inputs": [{**X, "dims": 1}]}, "'dims' at `$.inputs[0]`; the valid fields are name, datatype, shape, data,"),
        ({"inputs": [X], "outputs": [{"name": "y", "data": []}]}, "the valid fields are name, parameters,"),
        ({"inputs": [{**X, "datatype": "fp32"}]}, "'fp32' at `$.inputs[0].datatype`; the valid datatypes are BOOL,"),
        ({"inputs": [{**X, "shape": [-1, 4]}]}, "input 'x': shape [-1,4] has a negative axis"),
        ({"inputs": [{**X, "shape": [2**32, 2**32], "data": []}]}, "is too large"),
        ({"inputs": [{**X, "shape": [2.5]}]}, "`$.inputs[0].shape[0]`"),
        ({"inputs": [{**X, "data": [1, 2, 3]}]}, "shape [2,2] needs 4 values, but data has 3"),
        ({"inputs": [{**X, "data": [[1, 2], [3]]}]}, "axis 1 has length 1"),
        ({"inputs": [{**X, "data": {"a": 1}}]}, "`$.inputs[0].data`"),
        ({"inputs": [{**X, "data": None}]}, "but has neither"),
        ({"inputs": [{**X, "parameters": {"binary_data_size": 16}}]}, "but has both"),
        ({"inputs": [X], "parameters": {"timeout": -1}}, "`$.parameters.timeout`"),
        ({"inputs": [X], "parameters": {"timeout": 10**400}}, "`$.parameters.timeout`"),
    ],
)
def test_a_wrong_field_is_named(body, message):
    with pytest.raises(BadRequest) as caught:
        decode(body)
    assert message in str(caught.value)


@pytest.mark.parametrize("datatype", ITEM_BYTES)
def test_no_value_is_retyped(datatype):
    wrong = {"BYTES": [1, True, None], "BOOL": [1, "true", None]}.get(datatype, ["1", True, None])
    for value in wrong:
        with pytest.raises(BadRequest, match=f"input 'x': expected .* for {datatype}, found '{json.dumps(value)}'"):
            decode({"inputs": [{**X, "datatype": datatype, "shape": [1], "data": [value]}]})


@pytest.mark.parametrize(("datatype", "value"), [("UINT8", 256), ("INT64", 2**63), ("INT64", 1.5), ("FP16", 70000)])
def test_no_value_is_wrapped_or_rounded(datatype, value):
    with pytest.raises(BadRequest, match=f"for {datatype}, found '{value}'"):
        decode({"inputs": [{**X, "datatype": datatype, "shape": [1], "data": [value]}]})


@pytest.mark.parametrize(
    ("datatype", "values"),
    [("INT64", [9007199254740993, 3.0]), ("FP32", [3, float("inf")]), ("FP16", [0.5, -65504]), ("BF16", [1.5, 256])],
)
def test_json_values_come_back_exactly(datatype, values):
    body, _ = echo(decode({"inputs": [{**X, "datatype": datatype, "shape": [2], "data": values}]}))
    assert json.loads(body)["outputs"][0]["data"] == values


@pytest.mark.parametrize("text", ["a\n\x1b[2J" * 2000, "` - at `$.inputs[0]`\n"])
def test_the_callers_text_is_cut_short_and_escaped(text):
    for entry in ({text: 1}, {"datatype": text}, {"name": text, "data": []}, {"data": [text]}):
        with pytest.raises(BadRequest) as caught:
            decode({"inputs": [{**X, **entry}]})
        assert str(caught.value).isprintable() and len(str(caught.value)) < 400


def test_the_envelope_is_capped_but_data_is_not():
    long = "a" * 2**20
    assert decode({"inputs": [{**X, "datatype": "BYTES", "data": [long] * 4}]}).inputs[0].shape == (2, 2)
    for body in ({"inputs": [X], "id": long}, {"inputs": [{**X, "shape": [1] * 2**20}]}, {"inputs": [X] * 20_000}):
        with pytest.raises(TooLarge, match="1048576 bytes"):
            decode(body)


def test_parameters_reach_the_request():
    outputs = [
        {"name": "a", "shape": [1], "datatype": "FP32"},
        {"name": "b", "parameters": {"binary_data": False, "classification": 3}},
    ]
    parameters = {"binary_data_output": True, "timeout": 250_000}
    assert decode({"id": "7", "inputs": [], "outputs": outputs, "parameters": parameters}) == InferRequest(
        "m", "", [], "7", [RequestedOutput("a", True), RequestedOutput("b", False, 3)], True, 0.25
    )


@pytest.mark.parametrize("datatype", ITEM_BYTES)
@pytest.mark.parametrize("binary", [False, True])
def test_tritonclient_gets_back_what_it_sent(datatype, binary):
    array = sample(datatype)
    binary = binary or datatype == "BF16"  # The client has no JSON form of it.
    inputs = [
        triton.InferInput("x", array.shape, datatype).set_data_from_numpy(array, binary),
        triton.InferInput("other", [1, 3], "INT8").set_data_from_numpy(sample("INT8"), not binary),
    ]
    outputs = [triton.InferRequestedOutput("other", not binary), triton.InferRequestedOutput("x", binary)]
    body, length = triton.InferenceServerClient.generate_request_body(inputs, outputs, request_id="r")
    request = decode(body, length and b"%d" % length)
    assert request.inputs[0] == from_array("x", datatype, array)
    reply, length = echo(request)
    result = triton.InferResult.from_response_body(reply, header_length=length)
    assert from_array("x", datatype, result.as_numpy("x")) == request.inputs[0]
    assert result.as_numpy("other").tolist() == [[0, 1, 100]]
    assert result.get_response().items() >= {"id": "r", "model_name": "m", "model_version": "3"}.items()


@pytest.mark.parametrize("shape", [(), (0,), (0, 4), (2, 0), (2, 3)])
@pytest.mark.parametrize("binary", [False, True])
def test_scalars_and_empty_tensors_keep_their_shapes(shape, binary):
    tensors = [from_array(datatype, datatype, sample(datatype, shape)) for datatype in ITEM_BYTES]
    body, length = encode_request(tensors, binary=binary)
    reply, reply_length = echo(decode(body, length and b"%d" % length))
    assert (reply_length is not None) == (binary and 0 not in shape)
    assert decode_response(reply, reply_length) == tensors


def test_binary_tensors_are_not_copied():
    body, length = encode_request([X_TENSOR], binary=True)
    assert decode(body, b"%d" % length).inputs[0].data.obj is body


@pytest.mark.parametrize("value", [b"-1", b"0", b"999", b"abc", b"", b"1.0", b"1_0", b"+5", b"\xff", b"9" * 5000])
def test_a_bad_header_length_is_refused(value):
    with pytest.raises(BadRequest, match="Inference-Header-Content-Length must be"):
        decode(CLEAN, value)


@pytest.mark.parametrize(
    ("binary", "fields", "message"),
    [
        (bytes(12), {}, "input byte size mismatch for input 'x' for model 'm'. Expected 16, got 12"),
        (bytes(19), {"parameters": {"binary_data_size": 16}}, "3 bytes are left over"),
        (bytes(8), {"parameters": {"binary_data_size": 16}}, "but 8 bytes are left"),
        (bytes(16), {"parameters": {"binary_data_size": -16}}, "binary_data_size"),
        (bytes(16), {"shape": [-2, -2]}, "negative axis"),
        (b"", {"shape": [2**32, 2**32]}, "too large"),
        (b"\x09\0\0\0ab", {"datatype": "BYTES", "shape": [1]}, "length as 9 bytes, but 2 are left"),
        (b"\0\1\2\1", {"datatype": "BOOL"}, "expected 0 or 1 for BOOL, found 2 in element 2"),
    ],
)
def test_binary_data_must_match_its_description(binary, fields, message):
    with pytest.raises(BadRequest, match=message):
        decode_binary(binary, **fields)


def test_bytes_that_are_not_text_must_be_asked_for_as_binary():
    request = InferRequest("m", "", [Tensor("x", "BYTES", (1,), pack_strings([b"\xff"]))])
    with pytest.raises(BadRequest, match="ask for it as binary"):
        echo(request)
    request.binary_outputs = True
    assert decode_response(*echo(request)) == request.inputs


def decode_raw(body, *specs):
    return decode_raw_request(body, Signature(specs, ()), "m", "")


@pytest.mark.parametrize(
    ("declared", "shape"), [((4,), (4,)), ((-1, 2), (2, 2)), ((-1, 2, -1), (1, 2, 2)), ((1, -1), (1, 4)), (None, (4,))]
)
def test_a_raw_request_takes_its_shape_from_its_size(declared, shape):
    request = decode_raw(bytes(16), TensorSpec("x", "FP32", declared))
    assert request == InferRequest("m", "", [Tensor("x", "FP32", shape, bytes(16))], binary_outputs=True)


def test_a_raw_request_is_one_bytes_element():
    request = decode_raw(b"\x89PNG", TensorSpec("x", "BYTES", (-1, 1)))
    assert request.inputs == [Tensor("x", "BYTES", (1, 1), pack_strings([b"\x89PNG"]))]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [([(4,), (4,)], "one input"), ([(-1, -1, -1)], "variable axis"), ([(-1, 3)], "multiple of 12"), ([(3,)], "got 16")],
)
def test_a_raw_request_that_fits_no_shape_is_refused(shapes, message):
    with pytest.raises(BadRequest, match=message):
        decode_raw(bytes(16), *(TensorSpec("x", "FP32", shape) for shape in shapes))


def test_a_warmup_file_may_hold_answers():
    plain = load_warmup(CLEAN)
    assert (plain.inputs, plain.expected, plain.tolerance) == ([X_TENSOR], [], None)
    full = load_warmup(json.dumps({"expected": [X], "inputs": [], "tolerance": 0}).encode())
    assert (full.expected, full.tolerance) == ([X_TENSOR], 0)
    with pytest.raises(BadRequest, match=r"'expect'.*expected, tolerance"):
        load_warmup(b'{"inputs":[],"expect":[]}')
    with pytest.raises(BadRequest, match="unknown field 'expected'"):
        decode({"inputs": [X], "expected": [X]})
