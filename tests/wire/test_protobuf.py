"""gRPC messages to requests, and outputs to messages."""

import numpy as np
import pytest
from tritonclient.grpc import InferResult
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from edge.core.errors import BadRequest
from edge.core.inference import InferRequest, RequestedOutput, SequenceStep
from edge.core.tensors import ITEM_BYTES, Signature, Tensor, TensorSpec, from_array, numpy_dtype
from edge.wire.protobuf import decode_request, encode_response, request_message, response_message


def decode(datatype="INT8", shape=(1,), raw=(), request=None, **entry):
    inputs = [{"name": "x", "datatype": datatype, "shape": shape, **entry}]
    return decoded(ModelInferRequest(model_name="m", inputs=inputs, raw_input_contents=raw, **request or {}))


def decoded(message):
    return decode_request(message.SerializeToString())


def encoded(*arguments):
    return ModelInferResponse.FromString(b"".join(encode_response(*arguments)))


@pytest.mark.parametrize("datatype", ITEM_BYTES)
def test_every_datatype_goes_there_and_back(datatype):
    array = np.array([[b"", b"\xff\0a"] if datatype == "BYTES" else [0, 100]], numpy_dtype(datatype))
    tensor = from_array("x", datatype, array)
    viewed = Tensor("x", datatype, tensor.shape, memoryview(tensor.data))
    request = InferRequest("m", "2", [viewed], "r", timeout_s=0.25)
    assert decoded(request_message(request)) == request
    reply = encoded(request, "2", [viewed], Signature((), (TensorSpec("x", datatype, None),)))
    assert (reply.model_name, reply.model_version, reply.id) == ("m", "2", "r")
    assert from_array("x", datatype, InferResult(reply).as_numpy("x")) == tensor


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool", [True, False]),
        ("UINT8", "uint", [0, 255]),
        ("UINT16", "uint", [0, 65535]),
        ("UINT32", "uint", [0, 2**32 - 1]),
        ("UINT64", "uint64", [0, 2**64 - 1]),
        ("INT8", "int", [-128, 127]),
        ("INT16", "int", [-32768, 32767]),
        ("INT32", "int", range(-20_000, 20_000)),
        ("INT64", "int64", [-(2**63), 2**53 + 1]),
        ("FP32", "fp32", [0.1, np.inf, np.nan]),
        ("FP64", "fp64", [0.1, -np.inf]),
        ("BYTES", "bytes", [b"", b"a\0"]),
        ("FP32", "fp32", []),
    ],
)
def test_typed_contents_are_exact(datatype, field, values):
    request = decode(datatype, [len(values)], contents={f"{field}_contents": values})
    assert request.inputs == [from_array("x", datatype, np.array(values, numpy_dtype(datatype)))]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"contents": {"int_contents": [128]}}, "from -128 to 127 for INT8, found 128"),
        ({"datatype": "INT16", "contents": {"int_contents": [-32769]}}, "found -32769"),
        ({"datatype": "UINT8", "contents": {"uint_contents": [256]}}, "from 0 to 255 for UINT8"),
        ({"contents": {"fp32_contents": [1]}}, "belong in int_contents, not fp32_contents"),
        ({"datatype": "FP16", "contents": {"fp32_contents": [1]}}, "belong in raw_input_contents"),
        ({"contents": {"int_contents": [1, 2]}}, "needs 1 values, but int_contents has 2"),
        ({"contents": {"int_contents": [1]}, "raw": [b"\1"]}, "must not be specified"),
        ({"raw": [b"\1", b"\1"]}, "each of the 1 inputs, but has 2"),
        ({"raw": [b"\1\1"]}, "Expected 1, got 2"),
        ({"datatype": "BOOL", "raw": [b"\2"]}, "0 or 1"),
        ({"datatype": "BYTES", "raw": [b"\5\0\0\0a"]}, "length as 5"),
        ({"datatype": "fp32"}, "valid datatypes are BOOL"),
        ({"shape": [-1]}, "negative axis"),
        ({"shape": [2**32, 2**32]}, "too large"),
        ({"shape": [1] * 100, "raw": [b"\1"]}, "at most 32 axes"),
        ({"raw": [b"\1"], "request": {"parameters": {"timeout": {"string_param": "1"}}}}, "timeout"),
    ],
)
def test_bad_messages_are_refused(arguments, message):
    with pytest.raises(BadRequest, match=message):
        decode(**arguments)


def test_parameters_mean_what_they_do_over_http():
    assert decode(raw=[b"\1"], request={"parameters": {"priority": {"uint64_param": 1}, "timeout": {}}}).timeout_s == 0
    step = {"sequence_id": {"int64_param": 4}, "sequence_end": {"bool_param": True}}
    assert decode(raw=[b"\1"], request={"parameters": step}).sequence == SequenceStep(4, is_end=True)
    with pytest.raises(BadRequest, match="must be specified along with"):
        decode(parameters={"shared_memory_region": {"string_param": "r"}})


def test_the_reply_holds_the_outputs_that_were_asked_for():
    request = decoded(request_message(InferRequest("m", "", [], outputs=[RequestedOutput("b", False, 1)])))
    outputs = [Tensor("a", "INT8", (1,), b"\1"), Tensor("b", "INT8", (2,), b"\3\7")]
    signature = Signature((), (TensorSpec("a", "INT8", (1,)), TensorSpec("b", "INT8", (2,), classes=("no", "yes"))))
    result = InferResult(encoded(request, "1", outputs, signature))
    assert result.as_numpy("a") is None
    assert result.as_numpy("b").tolist() == [b"7:1:yes"]


@pytest.mark.parametrize("datatype", ITEM_BYTES)
def test_payloads_have_typed_contents_unless_a_datatype_has_none(datatype):
    array = np.array([b"\xff"] * 20_000 if datatype == "BYTES" else np.arange(20_000) % 100).astype(
        numpy_dtype(datatype)
    )
    tensors = [from_array("a", "FP64", np.array([0.1])), from_array("b", datatype, array)]
    asked, answered = request_message(InferRequest("m", "", tensors)), response_message("m", "1", "", tensors)
    assert decoded(asked).inputs == tensors
    assert [each.contents for each in answered.outputs] == [each.contents for each in asked.inputs]
    raw = [tensor.data for tensor in tensors] if datatype in ("FP16", "BF16") else []
    assert list(asked.raw_input_contents) == list(answered.raw_output_contents) == raw
