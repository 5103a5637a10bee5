"""Payloads, statistics and metrics hold what each caller really got, in both lanes and on every protocol."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tests.payloads.watching import captured
from tests.support import graphs, grpc_calls, raw_http
from tests.support.puppets import add_model
from tests.support.scrape import metric
from tests.support.server import Server, tensor

KEY = {"authorization": "Bearer key"}
METADATA = list(KEY.items())
BODY = {"inputs": [tensor("x", np.float32([[1]]))]}
BYTES_HANDLER = """
import numpy as np
from edge.handler import Handler

class Blob(Handler):
    def preprocess(self, data):
        return {"x": np.ones((1, 4), np.float32)}

    def postprocess(self, outputs):
        return b"\\xff" * 10
"""


@pytest.fixture(scope="module", params=["--express", "--no-express"])
def server(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    add_model(home / "models", "echo", graphs.identity())
    blob = add_model(home / "models", "blob", handler="handler.py")
    blob.with_name("handler.py").write_text(BYTES_HANDLER)
    # It answers two requests at a time, with more than the server may hold for encoding.
    widen = graphs.node("Add", ["x", "zeros"], ["y"])
    inputs, outputs = [graphs.value("x", ("n", 1))], [graphs.value("y", ("n", 20_000))]
    wide = graphs.build([widen], inputs, outputs, zeros=np.zeros(20_000, np.float32))
    add_model(home / "models", "wide", wide, batchSize=2, maxBatchDelay=50_000)
    flags = ["--payload-processor", f"file://{home}/capture", "--payload-interval-secs", 0.02, "--torchserve"]
    flags += ["--api-key", "key", "--max-body-bytes", 100_000, request.param]
    with Server(home / "models", *flags, headers=KEY) as server:
        server.capture = home / "capture"
        yield server


@pytest.fixture
def stub(server):
    with grpc_calls.connect(server) as connected:
        yield connected


@pytest.fixture
def new_calls(server):
    """Gives all that was captured since it was last asked. A call of its own marks the end."""
    marks = []

    def read():
        marks.append(mark := f"mark-{len(captured(server.capture))}")
        server.client.post("/v2/models/mark/infer", json={"id": mark, "inputs": []})
        server.wait_until(lambda: mark in [call["request"].get("id") for call in captured(server.capture)])
        calls = captured(server.capture)
        ids = [call["request"].get("id") for call in calls]
        return calls[ids.index(marks[-2]) + 1 : ids.index(mark)] if len(marks) > 1 else []

    read()
    return read


def counts(server, model):
    """Successes and failures, as each of the places that show them has it."""
    (found,) = server.client.get(f"/v2/models/{model}/stats").json()["model_stats"]
    shown = [found["inference_stats"][kind]["count"] for kind in ("success", "fail")]
    assert shown == [metric(server, f"nv_inference_request_{kind}", model=model) for kind in ("success", "failure")]
    assert shown[0] == metric(server, "edge_request_duration_seconds_count", model=model)
    return np.array(shown)


def test_a_reply_that_cannot_be_written_as_json_is_a_failure(server, new_calls):
    before, good = counts(server, "blob"), metric(server, "Requests2XX")
    with server.connect() as connection, connection.makefile("rb") as replies:
        for _ in range(4):
            body = json.dumps({"inputs": [tensor("data", ["a"])]}).encode()
            connection.sendall(raw_http.request("/v2/models/blob/infer", body, **KEY))
            status, _, reply = raw_http.read_reply(replies)
    assert status == 400 and "cannot be written as JSON" in reply["error"]
    assert list(counts(server, "blob") - before) == [0, 4]
    assert metric(server, "Requests2XX") == good
    told = [(call["status"], call["response"]["error"], call["response"]["outputs"]) for call in new_calls()]
    assert told == [("INVALID_ARGUMENT", reply["error"], [])] * 4


@pytest.mark.parametrize("protocol", ["infer", "predictions", "grpc"])
def test_a_reply_that_finds_no_room_to_be_encoded_is_a_failure(server, stub, new_calls, protocol):
    def call(_):
        if protocol == "grpc":
            try:
                stub.ModelInfer(grpc_calls.request("wide", [[1]]), metadata=METADATA)
            except grpc.RpcError as error:
                return error.code().name
            return "OK"
        path, body = ("/v2/models/wide/infer", BODY) if protocol == "infer" else ("/predictions/wide", [[1]])
        return {200: "OK", 503: "UNAVAILABLE"}[server.client.post(path, json=body).status_code]

    before = counts(server, "wide")
    with ThreadPoolExecutor(2) as threads:
        assert sorted(threads.map(call, range(2))) == ["OK", "UNAVAILABLE"]
    assert sorted(each["status"] for each in new_calls()) == ["OK", "UNAVAILABLE"]
    assert list(counts(server, "wide") - before) == [1, 1]


def test_an_answer_that_a_stream_never_took_is_cancelled(server, stub, new_calls):
    before, runs = counts(server, "echo"), metric(server, "nv_inference_exec_count", model="echo")
    with grpc_calls.open_stream(stub, metadata=METADATA) as (send, _):
        send(grpc_calls.request("wide", [[1]]))
        send(grpc_calls.request("echo", [[1]]))
        server.wait_until(lambda: metric(server, "nv_inference_exec_count", model="echo") > runs)
    server.wait_until(lambda: metric(server, "nv_inference_request_failure", model="echo", reason="CANCELED"))
    assert list(counts(server, "echo") - before) == [0, 1]
    assert [call["status"] for call in new_calls()] == ["CANCELLED"] * 2


def test_the_request_id_falls_back_to_the_callers_header(server, stub, new_calls):
    header = {"x-request-id": "from-header"}
    server.client.post("/v2/models/echo/infer", json=BODY | {"id": "from-body"}, headers=header)
    server.client.post("/v2/models/echo/infer", json=BODY, headers=header)
    server.client.post("/v2/models/echo/infer", content=b"{", headers=header)
    server.client.post("/predictions/echo", json=[[1]], headers=header)
    stub.ModelInfer(grpc_calls.request("echo", [[1]]), metadata=list((KEY | header).items()))
    assert [call["request"]["id"] for call in new_calls()] == ["from-body"] + ["from-header"] * 4


@pytest.mark.parametrize("given", [[None] * 6, list("abcdef"), ["not valid"] * 3 + list("def")], ids=str)
def test_a_repeated_request_keeps_its_own_id_and_never_gets_a_made_up_one(server, new_calls, given):
    with server.connect() as connection, connection.makefile("rb") as replies:
        for each in given:
            body = json.dumps(BODY).encode()
            connection.sendall(raw_http.request("/v2/models/echo/infer", body, x_request_id=each, **KEY))
            assert raw_http.read_reply(replies)[0] == 200
    expected = [None if each == "not valid" else each for each in given]
    assert [call["request"].get("id") for call in new_calls()] == expected


def test_a_strangers_calls_are_counted_and_never_stored(server, stub, new_calls):
    before, wrong = metric(server, "edge_denied_requests_total", reason="key"), {"authorization": "Bearer wrong"}
    for path in ("/v2/models/echo/infer", "/v2/models/absent/infer", "/predictions/echo"):
        assert server.client.post(path, json=BODY, headers=wrong).status_code == 401
    request = grpc_calls.request("echo", [[1]])
    assert grpc_calls.failure(stub.ModelInfer, request)[0] == "UNAUTHENTICATED"
    assert grpc_calls.failure(next, stub.ModelStreamInfer(iter([request])))[0] == "UNAUTHENTICATED"
    # Another fault in the same call does not get it stored either.
    with server.connect() as connection, connection.makefile("rb") as replies:
        broken = raw_http.request("/predictions/echo", b"zz\r\n", content_length=None, transfer_encoding="chunked")
        connection.sendall(broken)
        assert raw_http.read_reply(replies)[0] == 401
    elsewhere = f"http://127.0.0.1:{server.ports['metrics']}/v2/models/echo/infer"
    assert server.client.post(elsewhere, json=BODY, headers=wrong).status_code == 404
    assert new_calls() == []
    assert metric(server, "edge_denied_requests_total", reason="key") == before + 6
