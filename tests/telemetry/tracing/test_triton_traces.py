"""Triton's trace files and its routes for trace settings, on one real server."""

import json

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from edge.telemetry.stages import Stages
from edge.telemetry.tracing.messages import ModelCall, Trace
from edge.telemetry.tracing.triton_file import TraceFiles
from tests.support import graphs
from tests.support.ensembles import add_ensemble, chain
from tests.support.scrape import metric
from tests.support.server import Server

X = np.float32([[0.5, 1, 2, 3]])
OFF = {"trace_level": ["OFF"], "trace_rate": "1", "trace_count": "-1", "log_frequency": "0"}
ADMIN = "Bearer admin"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    made = tmp_path_factory.mktemp("traces") / "trace.json"
    made.write_text('["of an earlier run"]')
    return made


@pytest.fixture(scope="module")
def server(tmp_path_factory, path):
    root = tmp_path_factory.mktemp("models")
    graphs.save(graphs.affine(), root / "affine" / "1" / "model.onnx")
    add_ensemble(root, "twice", chain("affine", "affine"))
    flags = ("--trace-config", f"triton,file={path}", "--trace-config", "rate=1", "--admin-key=admin")
    with Server(root, *flags, headers={"authorization": ADMIN}) as running:
        yield running


def change(server, model="", **settings):
    return server.client.post(f"/v2{f'/models/{model}' * bool(model)}/trace/setting", json=settings)


def wait_for_file(server, path, number):
    numbered = path.with_name(f"{path.name}.{number}")
    server.wait_until(numbered.exists, numbered.name)
    return json.loads(numbered.read_text())


def test_both_clients_read_and_change_the_settings(server, path):
    headers, fixed = {"authorization": ADMIN}, {"trace_file": str(path), "trace_mode": "triton"}
    assert "trace" in server.client.get("/v2").json()["extensions"]
    with (
        tritonclient.http.InferenceServerClient(server.address) as http,
        tritonclient.grpc.InferenceServerClient(server.grpc_address) as grpc,
    ):
        assert http.get_trace_settings() == OFF | fixed
        http.update_trace_settings("affine", {"trace_rate": "7"}, headers=dict(headers))
        grpc.update_trace_settings(settings={"trace_rate": "5", "log_frequency": "9"}, headers=headers)
        shown = grpc.get_trace_settings("affine", headers=headers).settings
        assert (shown["trace_rate"].value, shown["log_frequency"].value) == (["7"], ["9"])
        cleared = grpc.update_trace_settings("affine", {"trace_rate": None}, headers=headers)
        assert cleared.settings["trace_rate"].value == ["5"]
        for client in (http, grpc):
            with pytest.raises(InferenceServerException, match="admin key"):
                client.update_trace_settings(settings={"trace_level": ["TENSORS"]})
        assert http.update_trace_settings(settings=OFF, headers=dict(headers)) == OFF | fixed


@pytest.mark.parametrize(
    ("settings", "status", "fragment"),
    [
        ({"trace_file": "other"}, 501, "trace file location can not be updated through network protocol"),
        ({"trace_level": ["OFF", "TENSORS"]}, 400, "Expect only one trace level 'OFF'"),
        ({"trace_level": ["ALL"]}, 400, "invalid trace level 'ALL'"),
        ({"trace_count": "3", "trace_rate": "x"}, 400, "Unable to parse 'trace_rate'"),
        ({"trace_count": "-2"}, 400, "Unable to parse 'trace_count'"),
        ({"trace_level": ["TIMESTAMPS"], "trace_rate": "0"}, 400, "sample rate must be non-zero"),
        ({"rate": "1"}, 400, "unknown trace setting 'rate'"),
        ({"trace_rate": {}}, 400, "not a valid trace setting"),
        ({"model": "absent"}, 404, "Request for unknown model"),
    ],
)
def test_a_bad_setting_changes_nothing(server, settings, status, fragment):
    response = change(server, **settings)
    assert (response.status_code, fragment in response.json()["error"]) == (status, True), response.text
    assert change(server).json().items() >= OFF.items()


def test_files_hold_an_ensembles_steps_and_tensors_and_roll_over(server, path):
    change(server, "twice", trace_level=["TIMESTAMPS", "TENSORS"], trace_count="1")
    for model in ("affine", "twice", "twice"):
        server.infer(model, x=X)
    records = wait_for_file(server, path, 1)
    assert wait_for_file(server, path, 0) == ["of an earlier run"]
    assert change(server, "twice").json()["trace_count"] == "0"
    assert [each for each in records if "model_name" in each] == [
        {"id": number, "model_name": name, "model_version": 1, "request_id": records[0]["request_id"], **parent}
        for number, name, parent in [(1, "twice", {}), (2, "affine", {"parent_id": 1}), (3, "affine", {"parent_id": 1})]
    ]
    tensors = {(each["id"], each["activity"]): each["tensor"] for each in records if "tensor" in each}
    assert tensors[1, "TENSOR_QUEUE_INPUT"] == {"name": "x", "data": "0.5,1.0,2.0,3.0", "shape": "1,4", "dtype": "FP32"}
    assert tensors[2, "TENSOR_BACKEND_OUTPUT"]["data"] == tensors[3, "TENSOR_QUEUE_INPUT"]["data"] == "2.0,3.0,5.0,7.0"
    times = {(each["id"], it["name"]): it["ns"] for each in records for it in each.get("timestamps", ())}
    step = ("REQUEST_START", "QUEUE_START", "COMPUTE_START", "COMPUTE_INPUT_END", "COMPUTE_OUTPUT_START", "COMPUTE_END")
    order = [(1, "HTTP_RECV_START"), (1, "REQUEST_START"), *((number, name) for number in (2, 3) for name in step)]
    moments = [times[key] for key in (*order, (1, "REQUEST_END"), (1, "HTTP_SEND_END"))]
    assert moments == sorted(moments)

    change(server, trace_level=["TIMESTAMPS"], log_frequency="2")
    for _ in range(3):
        server.infer("affine", x=X)
    server.wait_until(lambda: metric(server, "edge_traces_total", outcome="exported") == 4, "the last trace")
    assert server.stop() == 0
    for number, ids in ((2, {4, 5}), (3, {6})):
        records = wait_for_file(server, path, number)
        assert ({each["id"] for each in records}, any("tensor" in each for each in records)) == (ids, False)


def test_a_refused_tensor_of_a_shape_that_no_array_has_is_written_too(tmp_path):
    tensors = [(True, "x", "FP32", (0, 2**40, 2**40), b""), (True, "y", "UINT8", (1,) * 70, b"\7")]
    call = ModelCall(0, -1, "affine", "1", 0, 0, Stages(), False, 0, 0, -1, "unexpected shape", tensors)
    trace = Trace("", "", "", "affine", "", "", "INVALID_ARGUMENT", "", 0, 0, 0, 0, [call], 0, 0, True, False)
    TraceFiles(str(tmp_path / "trace.json")).add([trace])
    records = json.loads((tmp_path / "trace.json.0").read_text())
    assert [each["tensor"]["data"] for each in records[1:]] == ["", "7"]
