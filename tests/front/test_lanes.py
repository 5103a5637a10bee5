"""Which way an inference call takes through the front."""

import json

import pytest

from tests.support import graphs
from tests.support.counted_server import COMMAND, interpreted_calls
from tests.support.raw_http import read_reply, request
from tests.support.server import Server

REQUESTS = 100
# What hands a call to the app. A coroutine would count once for each time that it is resumed.
APP = "edge.front.server.start_task"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = graphs.save(graphs.identity(), tmp_path_factory.mktemp("models") / "echo.onnx")
    with (
        Server(model, "--no-allow-grpc", command=COMMAND) as express,
        Server(model, "--no-allow-grpc", "--no-express", command=COMMAND) as app,
    ):
        yield {"express": express, "app": app}


def infer(number):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, number + 1], "data": [number] * (number + 1)}
    body = json.dumps({"id": str(number), "inputs": [tensor]}).encode()
    return request("/v2/models/echo/infer", body, traceparent=f"00-{number:032x}-{number:016x}-01")


def predict(number):
    return request("/predictions/echo", b"[[%d]]" % number)


def calls_for(server, make_request):
    def send_all():
        with server.connect() as connection, connection.makefile("rb") as replies:
            for number in range(REQUESTS):
                connection.sendall(make_request(number))
                assert read_reply(replies)[0] == 200

    return interpreted_calls(server, send_all)


@pytest.mark.parametrize("make_request", [infer, predict])
def test_inference_reaches_litestar_only_without_the_express_lane(servers, make_request):
    assert calls_for(servers["express"], make_request)[APP] == 0
    assert calls_for(servers["app"], make_request)[APP] == REQUESTS


def test_requests_that_differ_in_headers_id_and_shape_are_compiled_up_to_their_batch(servers):
    calls = calls_for(servers["express"], infer)
    modules = {name.rpartition(".")[0] for name, count in calls.items() if count >= REQUESTS}
    # These run once for each batch, and here each request is one.
    assert modules == {"edge.serving.worker", "edge.processes.supervisor", "edge.processes.states", "edge.ipc.polling"}
