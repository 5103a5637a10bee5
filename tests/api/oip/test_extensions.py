import time

import numpy as np
import pytest

from tests.support import graphs
from tests.support.server import Server, outputs_of, tensor

ROWS = np.ones((3, 4), np.float32)
UNBATCHED = """
max_batch_size: 0
input { name: "x" data_type: TYPE_FP32 dims: [-1, -1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1, -1] label_filename: "labels.txt" }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for path in ("affine/1", "affine/2", "stats/1"):
        graphs.save(graphs.affine(), root / path / "model.onnx")
    graphs.save(graphs.identity(), root / "unbatched/1/model.onnx")
    (root / "unbatched/config.pbtxt").write_text(UNBATCHED)
    (root / "unbatched/labels.txt").write_text("a\nb\n")
    with Server(root) as running:
        yield running


def versions_in(response):
    return [(each["name"], each["version"]) for each in response.json()["model_stats"]]


def test_only_extensions_that_work_are_advertised(server):
    assert set(server.client.get("/v2").json()["extensions"]) == {
        "binary_tensor_data", "classification", "sequence", "model_configuration", "model_repository",
        "model_repository(unload_dependents)", "parameters",
        "schedule_policy", "statistics", "trace",
    }  # fmt: skip


def test_the_config_has_numbers_and_leaves_out_what_is_unset(server):
    config = server.client.get("/v2/models/affine/versions/1/config").json()
    assert (config["name"], config["max_batch_size"], config["input"][0]["dims"]) == ("affine", 32, [4])
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 0
    assert not {"sequence_batching", "response_cache", "model_transaction_policy"} & config.keys()


def test_statistics_cover_a_version_a_model_or_the_server(server):
    assert versions_in(server.client.get("/v2/models/affine/versions/1/stats")) == [("affine", "1")]
    assert versions_in(server.client.get("/v2/models/affine/stats")) == [("affine", "1"), ("affine", "2")]
    everything = [("affine", "1"), ("affine", "2"), ("stats", "1"), ("unbatched", "1")]
    assert versions_in(server.client.get("/v2/models/stats")) == everything
    assert server.client.get("/v2/models/affine/versions/9/stats").status_code == 404


def test_with_max_batch_size_0_classification_ranks_the_whole_tensor(server):
    wanted = [{"name": "y", "parameters": {"classification": 2}}]
    body = {"inputs": [tensor("x", np.float32([[1, 5], [9, 2]]))], "outputs": wanted}
    top = outputs_of(server.client.post("/v2/models/unbatched/infer", json=body))["y"]
    assert top.tolist() == ["9.000000:2", "5.000000:1:b"]


def test_a_model_named_stats_is_served(server):
    assert outputs_of(server.infer("stats", x=ROWS))["y"].tolist() == (ROWS * 3).tolist()
    assert versions_in(server.client.get("/v2/models/stats/stats")) == [("stats", "1")]


def test_statistics_hold_every_field_that_perf_analyzer_reads(server):
    started_ms = time.time() * 1000
    for rows in (3, 3, 1):
        outputs_of(server.infer("affine/versions/1", x=ROWS[:rows]))
    assert server.infer("affine/versions/1", x=ROWS[:, :2]).status_code == 400
    (found,) = server.client.get("/v2/models/affine/versions/1/stats").json()["model_stats"]
    assert (found["inference_count"], found["execution_count"]) == (7, 3)
    assert started_ms - 1000 <= found["last_inference"] <= time.time() * 1000 + 1000
    durations = found["inference_stats"]
    assert {name: each["count"] for name, each in durations.items()} == {
        "success": 3, "fail": 1, "queue": 3, "compute_input": 3, "compute_infer": 3, "compute_output": 3,
        "cache_hit": 0, "cache_miss": 0,
    }  # fmt: skip
    assert all(type(each["ns"]) is int for each in durations.values())
    assert durations["success"]["ns"] >= durations["queue"]["ns"] + durations["compute_infer"]["ns"] > 0
    assert [(each["batch_size"], each["compute_infer"]["count"]) for each in found["batch_stats"]] == [(1, 1), (3, 2)]
    assert found["memory_usage"][0]["byte_size"] > 10_000_000


def test_a_raw_binary_request_is_one_row_and_is_answered_in_binary(server):
    headers = {"Inference-Header-Content-Length": "0"}
    response = server.client.post("/v2/models/affine/infer", content=ROWS[0].tobytes(), headers=headers)
    json_bytes = int(response.headers["Inference-Header-Content-Length"])
    assert b'"shape":[1,4]' in response.content[:json_bytes]
    assert np.frombuffer(response.content[json_bytes:], np.float32).tolist() == [3] * 4
    assert server.client.post("/v2/models/affine/infer", content=b"abc", headers=headers).status_code == 400


@pytest.mark.parametrize(
    ("method", "path", "name"),
    [
        ("POST", "cudasharedmemory/region/a/register", "cuda_shared_memory"),
        ("POST", "logging", "logging"),
        ("POST", "models/affine/generate", "generate"),
        ("POST", "models/affine/versions/1/generate_stream", "generate"),
    ],
)
def test_other_extensions_are_refused_by_name(server, method, path, name):
    response = server.client.request(method, f"/v2/{path}")
    assert response.status_code == 501
    assert f"the {name} extension is not supported" in response.json()["error"]
