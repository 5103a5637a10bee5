"""A request's work grows in step with the count of its inputs and outputs."""

import numpy as np
import pytest
import tritonclient.grpc as grpcclient

from edge.core.inference import InferRequest, RequestedOutput
from edge.core.tensors import Signature, Tensor, TensorSpec
from edge.wire import oip, protobuf
from edge.wire.validate import check_request
from tests.support import graphs
from tests.support.capped import CappedServer
from tests.support.server import outputs_of, tensor


def spec_reads(count, step):
    """How often `step` reads a field of a spec. All but one input are optional, and have rows of their own."""
    reads = 0

    class Counted(TensorSpec, frozen=True):
        def __getattribute__(self, name):
            nonlocal reads
            reads += 1
            return super().__getattribute__(name)

    inputs = [Tensor(f"x{number}", "INT8", (2 if number else 1,), bytes(2 if number else 1)) for number in range(count)]
    outputs = [Tensor(f"y{number}", "INT8", (1,), bytes(1)) for number in range(count)]
    signature = Signature(
        tuple(Counted(each.name, "INT8", (-1,), optional=each is not inputs[0]) for each in inputs),
        tuple(Counted(each.name, "INT8", (-1,)) for each in outputs),
        shares_rows=True,
    )
    wanted = [RequestedOutput(each.name, classification=1) for each in reversed(outputs)]
    step(InferRequest("m", "", inputs[::-1], outputs=wanted), outputs, signature)
    return reads


@pytest.mark.parametrize(
    "step",
    [
        lambda request, _, signature: check_request(request, signature),
        lambda request, outputs, signature: oip.encode_response(request, "1", outputs, signature),
        lambda request, outputs, signature: protobuf.encode_response(request, "1", outputs, signature),
    ],
    ids=["check", "http", "grpc"],
)
def test_three_times_the_tensors_take_three_times_the_lookups(step):
    assert spec_reads(300, step) == pytest.approx(3 * spec_reads(100, step), rel=0.02)
    assert spec_reads(100, step) >= 100


def test_thousands_of_named_outputs_come_back_in_the_order_asked(tmp_path):
    numbers = range(3000)
    inputs, outputs = ([graphs.value(f"{letter}{number}", (1,)) for number in numbers] for letter in "xy")
    nodes = [graphs.node("Neg", [f"x{number}"], [f"y{number}"]) for number in numbers]
    graphs.save(graphs.build(nodes, inputs, outputs), tmp_path / "wide/model.onnx")
    sent = {f"x{number}": np.float32([number]) for number in reversed(numbers)}
    expected = [(f"y{number}", -number) for number in reversed(numbers)]
    with CappedServer(1 << 30, tmp_path) as server, grpcclient.InferenceServerClient(server.grpc_address) as client:
        body = {"inputs": [tensor(*each) for each in sent.items()], "outputs": [{"name": name} for name, _ in expected]}
        answer = outputs_of(server.client.post("/v2/models/wide/infer", json=body))
        assert [(name, array.item()) for name, array in answer.items()] == expected

        given = [grpcclient.InferInput(name, [1], "FP32").set_data_from_numpy(array) for name, array in sent.items()]
        wanted = [grpcclient.InferRequestedOutput(name) for name, _ in expected]
        reply = client.infer("wide", given, outputs=wanted).get_response()
        values = np.frombuffer(b"".join(reply.raw_output_contents), np.float32)
        assert [(entry.name, value) for entry, value in zip(reply.outputs, values, strict=True)] == expected
