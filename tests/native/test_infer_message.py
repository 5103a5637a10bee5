"""The native codec of ModelInfer, against the protobuf library."""

import random

import pytest
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse, ModelStreamInferResponse

from edge._native.infer_message import read_names, read_usual_request
from edge.core.inference import InferRequest
from edge.core.tensors import Signature, Tensor
from edge.wire.protobuf import decode_request, encode_response, request_message
from tests.support.infer_messages import check_against_library, mutated, random_request


def test_any_message_is_read_as_the_protobuf_library_reads_it():
    rng, usual, refused = random.Random(1), 0, 0
    for _ in range(1500):
        data = random_request(rng).SerializeToString()
        for each in (data, mutated(data, rng), data + random_request(rng).SerializeToString()):
            refused += not check_against_library(each)
            usual += read_usual_request(each) is not None
    assert usual > 1000 and refused > 1000


@pytest.mark.parametrize("parameters", [{}, {"x": {"parameters": {"other": {"bool_param": True}}}}])
@pytest.mark.parametrize("outputs", [[], [{"name": "y"}], [{"name": "y", "parameters": {"a": {"bool_param": True}}}]])
def test_a_large_tensor_is_a_view_of_the_message(parameters, outputs):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 5000], **parameters.get("x", {})}]
    data = ModelInferRequest(inputs=inputs, outputs=outputs, raw_input_contents=[bytes(20_000)]).SerializeToString()
    assert decode_request(data).inputs[0].data.obj is data
    assert (read_usual_request(data) is None) == bool(parameters)


def test_more_tensors_than_the_native_reader_takes_keep_their_order():
    tensors = [Tensor(str(n), "FP16", (), n.to_bytes(2)) for n in range(5000)]
    assert decode_request(request_message(InferRequest("m", "", tensors)).SerializeToString()).inputs == tensors


def test_the_start_of_a_message_shows_its_names():
    data = ModelInferRequest(model_name="m", id="7", raw_input_contents=[bytes(100)]).SerializeToString()
    assert read_names(data[:50]) == ("m", "", "7")
    assert read_names(bytes(50)) == ("", "", "")


def test_a_reply_is_what_the_protobuf_library_would_write_and_copies_no_large_tensor():
    rng = random.Random(2)
    for _ in range(300):
        request = InferRequest(rng.choice(["m", "模" * 50]), "", [], rng.choice(["", "id"]))
        outputs = [
            Tensor(f"y{n}", "UINT8", rng.choice([(), (0,), (300, 2**40)]), rng.randbytes(rng.choice([0, 3, 5000])))
            for n in range(rng.randrange(4))
        ]
        expected = ModelInferResponse(model_name=request.model, model_version="1", id=request.id)
        for tensor in outputs:
            expected.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
            expected.raw_output_contents.append(tensor.data)
        chunks = encode_response(request, "1", outputs, Signature((), ()))
        assert b"".join(chunks) == expected.SerializeToString()
        assert all(any(chunk is each.data for chunk in chunks) for each in outputs if len(each.data) == 5000)
        expected.parameters["triton_final_response"].bool_param = True
        streamed = b"".join(encode_response(request, "1", outputs, Signature((), ()), True))
        assert streamed == ModelStreamInferResponse(infer_response=expected).SerializeToString()
