"""Python models as Triton's clients and model authors see them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support import grpc_calls
from tests.support.python_models import infer, message, write_python_model
from tests.support.server import outputs_of

MODELS = ("describe", "batched")


def facts_of(response):
    return json.loads(outputs_of(response)["text"].item())


def together(server, *rows):
    """`batched` runs only full batches of three."""
    with ThreadPoolExecutor(len(rows)) as pool:
        return list(pool.map(lambda row: infer(server, "batched", [row]), rows))


def test_a_model_is_given_its_arguments_files_and_warm_up(server):
    facts = facts_of(infer(server, "describe", [[1, 2]]))
    args, config = facts["args"], json.loads(facts["args"].pop("model_config"))
    assert args.pop("model_repository").endswith("/describe")
    assert args == {
        "model_name": "describe",
        "model_version": "1",
        "model_instance_name": "describe_0",
        "model_instance_kind": "CPU",
        "model_instance_device_id": "0",
    }
    assert config["parameters"] == {"greeting": {"string_value": " hello "}}
    assert [(each["name"], each["data_type"], each["dims"]) for each in config["output"]] == [
        ("y", "TYPE_INT32", [-1]),
        ("text", "TYPE_STRING", [-1]),
    ]
    assert facts["files"] == [1, 2, "three"]
    assert facts["runs"] > 3
    assert "describe/1 worker 0: warning: described" in server.log
    assert "ignored" not in server.log


def test_the_views_show_the_completed_python_model(server):
    config = server.client.get("/v2/models/describe/config").json()
    assert (config["platform"], config["backend"], config["default_model_filename"]) == ("", "python", "model.py")
    assert config["max_batch_size"] == 4
    assert "dynamic_batching" in config
    metadata = server.client.get("/v2/models/describe").json()
    assert metadata["platform"] == "python"
    assert [(each["name"], each["shape"]) for each in metadata["inputs"]] == [("x", [-1, -1]), ("words", [-1, -1])]
    assert server.client.get("/v2/models/batched/config").json()["input"][0]["allow_ragged_batch"]


def test_a_request_brings_its_id_sequence_and_own_parameters(server):
    given = {"sequence_id": 7, "sequence_end": True, "timeout": 5000000, "voice": "low", "beams": 3, "greedy": False}
    over_http = facts_of(infer(server, "describe", [[1]], outputs=["text"], nested=[1], huge=2**70, **given))
    with grpc_calls.connect(server) as stub:
        over_grpc = json.loads(stub.ModelInfer(message("describe", [[1]], "a", **given)).raw_output_contents[1][4:])
    for facts in (over_http, over_grpc):
        assert facts["parameters"] == {"voice": "low", "beams": 3, "greedy": False}
        assert (facts["sequence"], facts["timeout"]) == ([7, 2], 5000000)
    assert (over_http["outputs"], over_grpc["outputs"], over_grpc["id"]) == (["text"], ["text", "y"], "a")


def test_strings_are_bytes_and_an_output_may_be_left_out(server):
    inputs = [
        {"name": "words", "datatype": "BYTES", "shape": [1, 2], "data": ["é", ""]},
        {"name": "x", "datatype": "INT32", "shape": [1, 1], "data": [1]},
    ]
    outputs = [{"name": "y", "parameters": {"binary_data": True}}, {"name": "text"}]
    response = server.client.post("/v2/models/describe/infer", json={"inputs": inputs, "outputs": outputs})
    assert list(outputs_of(response)) == ["text"]
    assert facts_of(response)["words"] == [r"b'\xc3\xa9'", "b''"]


@pytest.mark.parametrize("length", [0, 3, 32768, 3_000_001])
def test_tensors_of_any_size_go_there_and_back_through_dlpack(server, length):
    x = np.arange(2 * length, dtype=np.int32).reshape(2, length)
    with grpc_calls.connect(server) as stub:
        response = stub.ModelInfer(message("describe", x))
    assert list(response.outputs[0].shape) == [2, length]
    assert response.raw_output_contents[0] == x.tobytes()


def test_more_rows_than_the_model_was_promised_are_refused(server):
    response = infer(server, "describe", [[1]] * 5)
    assert response.status_code == 400
    assert "batch-size must be <= 4 for 'describe'" in response.text


def test_ragged_requests_share_a_batch_and_each_has_its_own_outcome(server):
    short, refused, long = together(server, [1], [-4, 3], [1, 2, 3])
    assert outputs_of(short)["y"].tolist() == [[3, 1]]
    assert outputs_of(long)["y"].tolist() == [[3, 1, 2, 3]]
    assert (refused.status_code, refused.json()) == (400, {"error": "refused"})


def test_error_codes_become_statuses(server):
    statuses = [infer(server, "batched", [[-4, code]] * 3).status_code for code in range(8)]
    assert statuses == [400, 500, 404, 400, 503, 501, 400, 400]
    with grpc_calls.connect(server) as stub:
        codes = [grpc_calls.failure(stub.ModelInfer, message("batched", [[-4, code]] * 3))[0] for code in range(8)]
    assert " ".join(codes) == (
        "UNKNOWN INTERNAL NOT_FOUND INVALID_ARGUMENT UNAVAILABLE UNIMPLEMENTED ALREADY_EXISTS CANCELLED"
    )


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        (-1, 500, "message: ValueError: minus one (at 1/model.py, line"),
        (-5, 500, "Expected an 'InferenceResponse' object"),
        (-6, 500, "message: SystemExit: 6"),
        (-2, 500, "this request crashes the model"),
        (-3, 504, "did not answer within responseTimeout"),
    ],
)
def test_a_fault_fails_only_its_own_request(server, fault, status, cause):
    first, faulty, last = together(server, [1], [fault], [2])
    assert faulty.status_code == status
    assert cause in faulty.json()["error"]
    assert [outputs_of(each)["y"][0, 1] for each in (first, last)] == [1, 2]


def test_a_reload_finalizes_the_old_model_and_a_broken_one_does_not_replace_it(server, repository):
    (repository / "describe/1/sibling.py").write_text("VALUE = 1 +")
    refusal = server.client.post("/v2/repository/models/describe/load")
    assert "SyntaxError" in refusal.json()["error"]
    assert str(repository) not in refusal.text
    assert facts_of(infer(server, "describe", [[1]]))["files"][0] == 1
    assert "finalized" not in server.log

    (repository / "describe/1/sibling.py").write_text("VALUE = 2 - 1")
    config = server.client.get("/v2/models/describe/config").text
    response = server.client.post("/v2/repository/models/describe/load", json={"parameters": {"config": config}})
    assert response.status_code == 200, response.text
    server.wait_for_log("describe/1 worker 0: finalized")


def test_a_model_may_have_no_config_file_but_must_then_declare_itself(server, repository):
    write_python_model(repository, "bare", "def execute(self, requests): pass", None)
    assert "declare them in config.pbtxt or in auto_complete_config" in (
        server.client.post("/v2/repository/models/bare/load").text
    )


def test_the_example_in_the_manual_runs(server, repository):
    page = (Path(__file__).parents[3] / "docs/python-models.md").read_text()
    code, config, commands = re.findall(r"(?ms)^```\w+\n(.*?)^```", page)[:3]
    (repository / "shout/1").mkdir(parents=True)
    (repository / "shout/1/model.py").write_text(code)
    (repository / "shout/config.pbtxt").write_text(config)
    assert server.client.post("/v2/repository/models/shout/load").status_code == 200
    response = server.client.post("/v2/models/shout/infer", content=commands.split("'")[1])
    assert outputs_of(response)["loud"].tolist() == ["HI"]
