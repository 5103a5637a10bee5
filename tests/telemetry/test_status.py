"""The status route, read from a real server while things happen to it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.support import graphs
from tests.support.model_folders import write
from tests.support.server import Server

ROWS = np.ones((3, 4), np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for folder in ("affine/2", "affine/10", "held", "lazy"):
        graphs.save(graphs.affine(), root / folder / "model.onnx")
    write(root / "affine/config.pbtxt", "version_policy: { all {} }")
    write(root / "held/model-config.yaml", "batchSize: 3\njobQueueSize: 7")
    write(root / "lazy/model-config.yaml", "minWorkers: 0")
    write(root / "corrupt/model.onnx", "not a graph")
    graphs.save(graphs.affine(), root / "misspelt/model.onnx")
    write(root / "misspelt/model-config.yaml", "minWorkers: many")
    with Server(
        root, "--api-key", "key", "--no-allow-grpc", wait="loaded", headers={"authorization": "Bearer key"}
    ) as s:
        yield s


def read(server, name, version="1"):
    models = server.client.get("/status").json()["models"]
    return next(model for model in models if (model["name"], model["version"]) == (name, version))


def test_it_needs_the_key_and_is_not_on_the_metrics_port(server):
    assert server.client.get("/status", headers={"authorization": ""}).status_code == 401
    assert server.client.get(f"http://127.0.0.1:{server.ports['metrics']}/status").status_code == 404


def test_it_answers_while_the_server_is_not_ready_and_says_why(server):
    status = server.client.get("/status").json()
    assert (status["ready"], status["pid"]) == (False, server.process.pid)
    assert "corrupt/1" in status["reason"]
    corrupt, misspelt = read(server, "corrupt"), read(server, "misspelt", "")
    assert (corrupt["state"], misspelt["state"]) == ("failed", "failed")
    assert "model.onnx" in corrupt["reason"] and "minWorkers" in misspelt["reason"]


def test_each_version_is_listed_with_its_real_process(server):
    old, new = read(server, "affine", "2"), read(server, "affine", "10")
    assert (old["is_default"], new["is_default"]) == (False, True)
    assert {model["workers"][0]["pid"] for model in (old, new)} == set(server.worker_pids("affine"))
    assert new["sample_inputs"] == [{"name": "x", "datatype": "FP32", "shape": [1, 4]}]

    def memory_is_the_systems():
        (worker,) = read(server, "affine", "10")["workers"]
        return worker["memory_bytes"] == pytest.approx(psutil.Process(worker["pid"]).memory_info().rss, rel=0.1)

    server.wait_until(memory_is_the_systems)


def test_totals_count_the_requests_of_their_own_version(server):
    for _ in range(2):
        assert server.infer("affine/versions/2", x=ROWS).status_code == 200
    assert server.infer("affine/versions/2", wrong=ROWS).status_code == 400
    totals = read(server, "affine", "2")["totals"]
    assert [totals[name] for name in ("successes", "failures", "runs", "rows")] == [2, 1, 2, 6]
    bounds = server.client.get("/status").json()["latency_bounds_s"]
    assert (sum(totals["latency_counts"]), len(totals["latency_counts"])) == (2, len(bounds) + 1)
    assert read(server, "affine", "10")["totals"]["successes"] == 0


def test_reading_it_does_not_load_an_on_demand_model(server):
    for _ in range(2):
        lazy = read(server, "lazy")
        assert (lazy["state"], lazy["workers"], lazy["sample_inputs"]) == ("on_demand", [], None)
    assert server.infer("lazy", x=ROWS).status_code == 200
    assert read(server, "lazy")["state"] == "ready"


def test_a_frozen_worker_shows_with_its_queue_and_then_as_a_restart(server):
    (pid,) = server.worker_pids("held")
    os.kill(pid, signal.SIGSTOP)

    def frozen():
        model = read(server, "held")
        return model["workers"][0]["state"] == "frozen" and model["queued_requests"] == 2 and model

    with ThreadPoolExecutor(3) as threads:
        replies = threads.map(lambda _: server.infer("held", x=ROWS), range(3))
        model = server.wait_until(frozen)
        assert (model["state"], model["queue_limit"], model["restarts"]) == ("recovering", 7, {})
        os.kill(pid, signal.SIGKILL)
        assert [reply.status_code for reply in replies] == [200] * 3
    model = read(server, "held")
    assert (model["state"], model["restarts"], model["queued_requests"]) == ("ready", {"crash": 1}, 0)
    assert "SIGKILL" in model["last_restart"]
