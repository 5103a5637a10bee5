import json
import zipfile

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from tests.support import graphs
from tests.support.grpc_calls import SERVICE, answer, connect, failure, open_stream, request
from tests.support.model_folders import write
from tests.support.scrape import metric
from tests.support.server import Server

ROW = [[1, 2, 3, 4]]
LIMIT_BYTES = 4 * 1024 * 1024


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("echo", "held"):
        graphs.save(graphs.identity(), root / name / "model.onnx")
    graphs.save(graphs.gather(), root / "gather" / "model.onnx")
    with zipfile.ZipFile(root / "worded.mar", "w") as archive:
        manifest = {"modelName": "worded", "modelVersion": "beta", "serializedFile": "model.onnx"}
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"model": manifest}))
        archive.write(root / "echo" / "model.onnx", "model.onnx")
    # Its requests stay queued until there are four.
    write(root / "held" / "model-config.yaml", "batchSize: 4\nmaxBatchDelay: 600000\nclientTimeoutInMills: 0")
    with Server(root, "--http-max-input-size", LIMIT_BYTES) as running:
        yield running


@pytest.fixture
def stub(server):
    with connect(server) as connected:
        yield connected


def pending(server):
    return metric(server, "nv_inference_pending_request_count", model="held")


def cancelled(server):
    return metric(server, "nv_inference_request_failure", model="held", reason="CANCELED")


def test_typed_contents_are_answered_with_raw_contents(stub):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 2], "contents": {"fp32_contents": [1.5, -2]}}]
    response = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="echo", id="7", inputs=inputs))
    assert (response.model_name, response.model_version, response.id) == ("echo", "1", "7")
    assert answer(response).tolist() == [[1.5, -2]]


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_the_size_limit_applies_after_decompression(stub, compression):
    x = np.arange(LIMIT_BYTES // 4 - 100, dtype=np.float32)[None]
    assert np.array_equal(answer(stub.ModelInfer(request("echo", x), compression=compression)), x)
    too_large = request("echo", np.zeros((1, LIMIT_BYTES // 4)))
    assert failure(stub.ModelInfer, too_large, compression=compression)[0] == "RESOURCE_EXHAUSTED"
    assert answer(stub.ModelInfer(request("echo", ROW))).tolist() == ROW


def test_errors_have_their_codes(stub):
    assert failure(stub.ModelInfer, request("nope", ROW)) == (
        "NOT_FOUND",
        "Request for unknown model: 'nope' is not found",
    )
    code, message = failure(stub.ModelInfer, request("echo", [1, 2]))
    assert code == "INVALID_ARGUMENT" and "unexpected shape" in message
    inputs = [{"name": "x", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [99]}}]
    rejected = service_pb2.ModelInferRequest(model_name="gather", inputs=inputs)
    assert failure(stub.ModelInfer, rejected)[0] == "INVALID_ARGUMENT"
    assert failure(stub.ModelInfer, request("模" * 20_000, ROW))[0] == "NOT_FOUND"


@pytest.mark.parametrize("size_bytes", [3, 100_000])
@pytest.mark.parametrize("method", ["ModelInfer", "ModelMetadata"])
def test_bytes_that_are_no_message_are_an_invalid_argument(stub, method, size_bytes):
    code, message = failure(stub.channel.unary_unary(f"{SERVICE}/{method}"), b"\xff" * size_bytes)
    assert code == "INVALID_ARGUMENT" and f"{method}Request" in message
    assert failure(stub.channel.stream_unary(f"{SERVICE}/{method}"), iter(()))[0] == "INVALID_ARGUMENT"


def test_an_undecodable_call_counts_as_one_failure_of_its_model(server, stub):
    before = metric(server, "nv_inference_request_failure", model="echo")
    short = request("echo", ROW)
    short.raw_input_contents[0] = b"abc"
    assert failure(stub.ModelInfer, short)[0] == "INVALID_ARGUMENT"
    assert metric(server, "nv_inference_request_failure", model="echo") == before + 1


def test_raw_and_typed_contents_cannot_be_mixed(stub):
    mixed = request("echo", ROW)
    mixed.inputs.add(name="other", datatype="FP32", shape=[1], contents={"fp32_contents": [1]})
    code, message = failure(stub.ModelInfer, mixed)
    assert code == "INVALID_ARGUMENT" and "contents field must not be specified" in message


def test_a_version_that_is_no_number_is_invalid_unless_it_is_served(stub):
    def infer(version):
        message = request("echo", ROW)
        message.model_version = version
        return stub.ModelInfer(message)

    refusals = [failure(infer, "abc")]
    for method in ("ModelMetadata", "ModelConfig", "ModelStatistics"):
        message = getattr(service_pb2, f"{method}Request")(name="echo", version="abc")
        refusals.append(failure(getattr(stub, method), message))
    for code, message in refusals:
        assert code == "INVALID_ARGUMENT" and "failed to get model version" in message
    assert failure(infer, "9")[0] == "NOT_FOUND"
    assert stub.ModelMetadata(service_pb2.ModelMetadataRequest(name="worded", version="beta")).versions == ["beta"]


def test_a_cancelled_call_leaves_the_queue(server, stub):
    before = cancelled(server)
    call = stub.ModelInfer.future(request("held", ROW))
    server.wait_until(lambda: pending(server) == 1)
    call.cancel()
    server.wait_until(lambda: pending(server) == 0)
    assert cancelled(server) == before + 1


def test_a_call_past_its_deadline_leaves_the_queue(server, stub):
    before = cancelled(server)
    # A deadline can also pass before the server has seen the call.
    while cancelled(server) == before:
        assert failure(stub.ModelInfer, request("held", ROW), timeout=0.3)[0] == "DEADLINE_EXCEEDED"
        server.wait_until(lambda: pending(server) == 0)
    assert cancelled(server) > before


def test_overlapping_calls_get_their_own_answers_while_others_leave_or_fail(server, stub):
    for _ in range(10):
        calls = [stub.ModelInfer.future(request("echo" if n % 7 else "none", [[n]]), timeout=60) for n in range(60)]
        for call in calls[::5]:
            call.cancel()
        for n, call in enumerate(calls):
            if n % 5 and n % 7:
                assert answer(call.result()).item() == n
            elif n % 5:
                assert call.code() == grpc.StatusCode.NOT_FOUND
    assert "Traceback" not in server.log


def test_requests_on_one_stream_share_a_run(server, stub):
    before = metric(server, "nv_inference_exec_count", model="held")
    replies = stub.ModelStreamInfer(request("held", [[n]]) for n in range(8))
    assert [answer(reply.infer_response).item() for reply in replies] == list(range(8))
    assert metric(server, "nv_inference_exec_count", model="held") == before + 2


def test_a_stream_is_answered_in_order_whichever_request_ends_first(stub):
    models = ["held", "echo", "nope", "held", "echo", "held", "held"]
    widths = [1, 100_000, 1, 1, 1, 1, 1]
    requests = [request(model, np.full((1, widths[n]), n), id=str(n)) for n, model in enumerate(models)]
    replies = list(stub.ModelStreamInfer(iter(requests)))
    assert [reply.infer_response.id for reply in replies] == list("0123456")
    assert [answer(reply.infer_response)[0, -1] for reply in replies if not reply.error_message] == [0, 1, 3, 4, 5, 6]
    assert all(reply.infer_response.parameters["triton_final_response"].bool_param for reply in replies)


def test_a_stream_carries_on_after_each_kind_of_bad_request(stub):
    short = request("echo", ROW, id="short")
    short.raw_input_contents[0] = b""
    messages = [
        request("nope", ROW, id="unknown"),
        short,
        request("echo", [1], id="rank"),
        request("echo", ROW, "good"),
    ]
    call = stub.channel.stream_stream(
        f"{SERVICE}/ModelStreamInfer", response_deserializer=service_pb2.ModelStreamInferResponse.FromString
    )
    replies = list(call(iter([b"\xff\xff", *(message.SerializeToString() for message in messages)])))
    assert [(reply.infer_response.id, bool(reply.error_message)) for reply in replies] == [
        ("", True), ("unknown", True), ("short", True), ("rank", True), ("good", False),
    ]  # fmt: skip


def test_with_triton_grpc_error_an_error_ends_the_stream(stub):
    with open_stream(stub, metadata=[("triton_grpc_error", "true")]) as (send, replies):
        for model in ("echo", "nope", "echo"):
            send(request(model, ROW))
        assert answer(next(replies).infer_response).tolist() == ROW
        assert failure(next, replies)[0] == "NOT_FOUND"


def test_a_stream_is_read_only_so_far_ahead_of_its_replies(server, stub):
    def answered():
        return metric(server, "nv_inference_count", model="echo")

    before = answered()
    with open_stream(stub) as (send, replies):
        for n in range(1500):
            send(request("echo" if n else "held", [[n]]))
        server.wait_until(lambda: answered() >= before + 255)
        others = [stub.ModelInfer.future(request("held", [[0]])) for _ in range(2)]
        server.wait_until(lambda: pending(server) == 3)
        assert answered() == before + 255
        others.append(stub.ModelInfer.future(request("held", [[0]])))
        assert [answer(next(replies).infer_response).item() for _ in range(1500)] == list(range(1500))


def test_a_cancelled_stream_takes_its_requests_out_of_the_queue(server, stub):
    before = cancelled(server)
    with open_stream(stub) as (send, _):
        for _ in range(3):
            send(request("held", ROW))
        server.wait_until(lambda: pending(server) == 3)
    server.wait_until(lambda: pending(server) == 0)
    assert cancelled(server) == before + 3


def test_callers_that_leave_in_the_middle_of_replies_are_not_logged_as_faults(server):
    for width in [1, 200_000] * 5:
        with connect(server) as stub, open_stream(stub) as (send, replies):
            calls = [stub.ModelInfer.future(request("echo", np.ones((1, width)))) for _ in range(5)]
            for _ in range(30):
                send(request("echo", np.ones((1, width))))
            next(replies)
            del calls
    with connect(server) as stub:
        assert answer(stub.ModelInfer(request("echo", ROW))).tolist() == ROW
    assert "ERROR" not in server.log
