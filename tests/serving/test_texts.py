"""Long lists of texts while callers leave, queues fill and models are replaced; and a task without its extra."""

import json
import os
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import detectors
from tests.support import text_models as models
from tests.support.control import EXPLICIT, control
from tests.support.scrape import metric
from tests.support.server import Server

TEXTS = ["a b", "c"] * 100
EXPECTED = pytest.approx(np.array([models.embedding(text) for text in TEXTS]), abs=1e-5)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("texts")
    for name, config in [("m", "jobQueueSize: 2"), ("cached", "responseCache: true\nminWorkers: 2")]:
        models.write_model(store / name, models.embedder(), models.EMBEDDER_FILES | {"model-config.yaml": config})
    config = {"architectures": ["ViTForImageClassification"], "id2label": {0: "cat", 1: "dog"}}
    files = {"config.json": config, "model-config.yaml": "responseCache: true"}
    models.write_model(store / "photos", detectors.classifier(), files)
    with Server(store, *EXPLICIT, "--load-model", "*", "--cache-config", "local,size=1000000") as server:
        server.store = store
        yield server


def embed(server, model="m"):
    return server.client.post(f"/embed?model={model}", json={"inputs": TEXTS})


def queued(server):
    return next(each for each in server.client.get("/status").json()["models"] if each["name"] == "m")[
        "queued_requests"
    ]


def test_a_full_queue_refuses_a_list_and_one_whose_caller_left_is_not_run(server):
    pid, body = server.worker_pids("m")[-1], json.dumps({"inputs": TEXTS}).encode()
    rows = metric(server, "nv_inference_count", model="m")
    os.kill(pid, signal.SIGSTOP)
    with server.connect() as first, server.connect() as second:
        for connection in (first, second):
            head = b"POST /embed?model=m HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
            connection.sendall(head + body)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        server.wait_until(lambda: queued(server) == 1)
        refused = embed(server)
    assert (refused.status_code, refused.json()["error_type"]) == (503, "Overloaded")
    server.wait_until(lambda: metric(server, "nv_inference_request_failure", model="m", reason="CANCELED") == 2)
    os.kill(pid, signal.SIGCONT)
    assert embed(server).json() == EXPECTED
    assert metric(server, "nv_inference_count", model="m") - rows <= len(TEXTS) + 2 * 32


def test_lists_that_were_accepted_are_finished_by_the_version_that_is_replaced(server):
    old = server.worker_pids("m")[-1]
    os.kill(old, signal.SIGSTOP)
    with ThreadPoolExecutor(3) as threads:
        replies = [threads.submit(embed, server) for _ in range(2)]
        server.wait_until(lambda: queued(server) == 1)
        (server.store / "m/1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
        loading = threads.submit(control, server, "load", "m")
        server.wait_until(lambda: queued(server) == 0)
        os.kill(old, signal.SIGCONT)
        assert [reply.result().json() for reply in replies] == [EXPECTED] * 2
        assert loading.result().status_code == 200
    assert embed(server).json() != EXPECTED
    (server.store / "m/1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    assert control(server, "load", "m").status_code == 200


def test_a_list_is_shared_among_workers_and_cached_whole(server):
    assert embed(server, "cached").json() == EXPECTED
    runs = metric(server, "nv_inference_exec_count", model="cached")
    assert embed(server, "cached").json() == EXPECTED
    assert metric(server, "nv_inference_exec_count", model="cached") == runs


def test_a_cached_answer_of_a_found_task_keeps_its_form(server):
    photo = detectors.photo((128, 64), (80, 8, 120, 40))
    first, second = (server.client.post("/predictions/photos", content=photo).json() for _ in range(2))
    assert first.keys() == {"cat", "dog"}
    assert (second, metric(server, "nv_inference_exec_count", model="photos")) == (first, 1)


def test_without_the_extra_a_model_serves_tensors_and_names_the_extra(tmp_path):
    models.write_model(tmp_path / "m", models.embedder(), models.EMBEDDER_FILES)
    models.write_files(tmp_path, {"lib/tokenizers.py": "raise ModuleNotFoundError(name='tokenizers')"})
    with Server(tmp_path / "m", "--no-allow-grpc", env={"PYTHONPATH": str(tmp_path / "lib")}) as server:
        assert server.infer("m", input_ids=[[2, 3]], attention_mask=[[1, 1]]).status_code == 200
        reply = server.client.post("/v1/embeddings", json={"input": "a"})
    assert (reply.status_code, "edge-infer[text]" in reply.json()["error"]["message"]) == (400, True)
