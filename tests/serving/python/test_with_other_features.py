"""Python models and ensembles where they meet /predictions, classification, sequences, replay and `edge bench`."""

import json
import shutil

import numpy as np
import pytest

from edge.tools.tune.inputs import accepted
from edge.tools.tune.server import Subject, serving
from tests.payloads.watching import captured
from tests.support import grpc_calls
from tests.support import python_models as models
from tests.support.ensembles import add_ensemble, chain
from tests.support.model_folders import read
from tests.support.python_models import X, Y, infer, message, write_python_model
from tests.support.server import Server, outputs_of, run_edge, tensor

ONE = "data_type: TYPE_INT32 dims: 1"
ANY = {"x": "data_type: TYPE_INT32 dims: -1"}, {"y": "data_type: TYPE_INT32 dims: -1"}
ROWS = f'input {{ name: "x" {ONE} }} output {{ name: "y" {ONE} }} max_batch_size: 2\n'
SCALE = """
def initialize(self, args):
    import argparse
    from c_python_backend_utils import InferenceResponse
    argparse.ArgumentParser().parse_args()
    time.sleep(0.2)

def execute(self, requests):
    (request,) = requests
    if given(request)[0] == 404:
        return [failure("no such voice", pb_utils.TritonError.NOT_FOUND)]
    return [answer(given(request) * json.loads(request.parameters()).get("by", 1) + len(request.request_id()))]
"""
CALLER = """
def initialize(self, args):
    pb_utils.load_model("scale")

def execute(self, requests):
    x = pb_utils.Tensor(np.str_("x"), given(requests[0]))
    return [pb_utils.InferenceRequest(model_name="scale", inputs=[x], parameters={"by": np.float64(3)}).exec()]
"""
# By the value of x, it gives only z, nothing, or text where it has declared numbers.
LOOSE = """
def execute(self, requests):
    responses = [answer([[7]], "z"), pb_utils.InferenceResponse([]), answer([["a"]], "y", object)]
    return [responses[given(requests[0]).item()]]
"""
TOTAL = """
def execute(self, requests):
    for request in requests:
        self.total = given(request) + (0 if request.flags() & 1 else self.total)
    return [answer(self.total)]
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("features")
    write_python_model(root, "scale", SCALE)
    write_python_model(root, "caller", CALLER)
    write_python_model(root, "loose", LOOSE, f'{ROWS} output {{ name: "z" {ONE} }}')
    write_python_model(root, "total", TOTAL, X + Y + "sequence_batching { max_sequence_idle_microseconds: 60000000 }")
    write_python_model(root, "count", models.COUNT, X + Y + models.DECOUPLED)
    files = {"model-config.yaml": 'shadow: "1"\nresponseTimeout: 5'}
    itself = "def execute(self, requests): return [call('narcissus', [1]).exec()]"
    folder = write_python_model(root, "narcissus", itself, X + Y + "version_policy { all {} }", files)
    shutil.copytree(folder / "1", folder / "2")
    add_ensemble(root, "a_pipeline", chain("scale", "scale"), *ANY, rows=0)
    return root


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    return tmp_path_factory.mktemp("captures")


@pytest.fixture(scope="module")
def server(repository, captures):
    with Server(repository, f"--payload-processor=file://{captures}", "--payload-interval-secs=0.05") as server:
        yield server


def y_of(response):
    return outputs_of(response)["y"].tolist()


def test_a_replay_repeats_ids_and_parameters_and_leaves_sequences_and_streams_alone(server, captures):
    body = {"id": "ab", "inputs": [tensor("x", np.int32([1]))], "parameters": {"by": 5, "priority": 1}}
    assert y_of(server.client.post("/v2/models/a_pipeline/infer", json=body)) == [37]
    assert y_of(infer(server, "total", [1], sequence_id="live", sequence_start=True)) == [1]
    assert y_of(infer(server, "total", [2], sequence_id="live")) == [3]
    assert y_of(infer(server, "scale", [2], sequence_id=2**70)) == [2]
    with grpc_calls.connect(server) as stub:
        assert len(list(stub.ModelStreamInfer(iter([message("count", [2, 1, models.FLAG_ON_LAST])])))) == 2
    pipeline, start, *_ = server.wait_until(lambda: len(calls := captured(captures)) == 5 and calls)
    assert pipeline["request"]["parameters"] == {"by": 5}
    assert start["request"]["sequence"] == {"id": "live", "start": True}
    assert y_of(infer(server, "total", [4], sequence_id="live")) == [7]

    replay = run_edge("replay", captures, "--url", server.url)
    assert replay.returncode == 0, replay.stdout + replay.stderr
    assert "a_pipeline/1 -> a_pipeline" in replay.stdout
    assert "Left out: 1 calls with no recorded outputs and" in replay.stdout and "steps of sequences" in replay.stdout
    assert y_of(infer(server, "total", [0], sequence_id="live", sequence_end=True)) == [7]


def test_load_model_waits_for_a_model_that_is_loading(server):
    assert server.is_ready("caller") and "cannot load" not in server.log


def test_a_members_own_not_found_keeps_its_status(server):
    response = infer(server, "a_pipeline", [404])
    assert (response.status_code, response.json()) == (404, {"error": "in ensemble 'a_pipeline', no such voice"})


def test_a_call_takes_numpy_values_for_names_and_parameters(server):
    assert y_of(infer(server, "caller", [2])) == [6]


def test_a_call_cycle_is_found_under_a_shadow_too(server):
    assert "call cycle" in infer(server, "narcissus/versions/2", [1]).text


@pytest.mark.parametrize(
    ("body", "content_type", "answer"),
    [
        ("[[0]]", "application/json", '{"z":[[7]]}'),
        ("[[1]]", "application/json", "{}"),
        ('{"instances":[[1]]}', "application/json", '{"predictions":[{}]}'),
        ('[{"x":0}]', "application/json", '[{"z":[7]}]'),
        ('[{"x":1}]', "application/json", "[{}]"),
        ("x\n0\n", "text/csv", "z\r\n7\r\n"),
        ("x\n1\n", "text/csv", "\r\n\r\n"),
    ],
)
def test_predictions_has_the_outputs_that_the_model_gave(server, body, content_type, answer):
    response = server.client.post("/predictions/loose", content=body, headers={"content-type": content_type})
    assert (response.status_code, response.text) == (200, answer)


def test_text_in_place_of_the_declared_numbers_has_no_classes(server):
    body = {"inputs": [tensor("x", np.int32([[2]]))], "outputs": [{"name": "y", "parameters": {"classification": 1}}]}
    response = server.client.post("/v2/models/loose/infer", content=json.dumps(body))
    assert (response.status_code, "gave BYTES for output 'y'" in response.text) == (500, True)


@pytest.mark.parametrize("name", ["a_pipeline", "caller"])
def test_bench_serves_a_model_with_those_that_it_calls(tmp_path, name):
    root = tmp_path / "store"
    write_python_model(root, "scale", SCALE)
    folder = (
        write_python_model(root, name, CALLER)
        if name == "caller"
        else add_ensemble(root, name, chain("scale"), *ANY, rows=0)
    )
    (spec,) = read(folder)
    with serving(Subject(str(root), spec, (), str(tmp_path)), {}) as running:
        assert running.status().name == name
        assert accepted(running, spec, [])[0].path == f"/v2/models/{name}/infer"
