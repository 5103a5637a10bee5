import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.http

from tests.support.control import EXPLICIT, ask, children, control, describe, index, pids, put_model, scale_of
from tests.support.server import Server


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    put_model(store / "first", 2)
    put_model(store / "never", 3)
    return store


@pytest.fixture(scope="module")
def server(store):
    with Server(store, *EXPLICIT, "--load-model", "first") as server:
        yield server


def test_only_the_named_models_load_at_start(server):
    assert index(server, "first") == [{"name": "first", "version": "1", "state": "READY"}]
    assert index(server, "never") == [{"name": "never"}]
    assert index(server, "never", ready=True) == []
    assert ask(server, "never").status_code == 404


def test_tritonclient_loads_overrides_and_unloads_a_model_added_since_start(server, store):
    put_model(store / "later", 5)
    before = len(children(server))
    with tritonclient.http.InferenceServerClient(server.address) as client:
        client.load_model("later", config=json.dumps({"max_batch_size": 7}))
        assert (scale_of(server, "later"), describe(server, "later")["batchSize"]) == (5, 7)
        client.load_model("later")
        assert describe(server, "later")["batchSize"] == 32
        client.unload_model("later")
        assert len(children(server)) == before
        assert not client.is_model_ready("later")
        unloaded = {"name": "later", "version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}
        assert unloaded in client.get_model_repository_index()
        client.unload_model("later")
    assert ask(server, "later").status_code == server.client.get("/models/later").status_code == 404
    assert server.is_ready()


def test_loading_unchanged_files_keeps_the_workers(server):
    before = pids(server, "first")
    assert control(server, "load", "first").status_code == 200
    assert pids(server, "first") == before


def test_calls_for_one_model_take_turns(server, store):
    put_model(store / "fought", 4)
    before = len(children(server))
    actions = ["load", "load", "unload"] * 2
    with ThreadPoolExecutor(6) as threads:
        for action, reply in zip(
            actions, threads.map(lambda each: control(server, each, "fought"), actions), strict=True
        ):
            assert reply.status_code == 200 or (
                action == "load" and "cancelled, because the model was unloaded" in reply.text
            )
    assert control(server, "load", "fought").status_code == 200
    assert (scale_of(server, "fought"), len(children(server))) == (4, before + 1)


def test_a_model_that_cannot_load_says_why_and_leaves_the_server_ready(server, store):
    put_model(store / "broken", 1).write_bytes(b"not a model")
    reply = control(server, "load", "broken")
    assert (reply.status_code, reply.json()["error"][:23]) == (500, "failed to load 'broken'")
    (entry,) = index(server, "broken")
    assert entry["state"] == "UNAVAILABLE"
    assert entry["reason"] in reply.text
    assert str(store) not in reply.text
    assert server.is_ready()


@pytest.mark.parametrize(
    ("model", "body", "status", "text"),
    [
        ("absent", b"", 404, "failed to poll from model repository"),
        ("first", b"{", 400, "not a valid repository request"),
        ("first", b'{"parameters": {"config": {}}}', 400, "as a string"),
        ("first", b'{"parameters": {"config": "{nope"}}', 400, "failed to load 'first'"),
        ("first", b'{"parameters": {"confg": "{}"}}', 400, "'confg'"),
        ("first", b'{"parameters": {"config": "{}", "file:1/model.onnx": ""}}', 501, "model files"),
        pytest.param("first", b" " * 2**21, 413, "over 1048576 bytes", id="large"),
    ],
)
def test_a_bad_load_call_changes_nothing(server, model, body, status, text):
    reply = server.client.post(f"/v2/repository/models/{model}/load", content=body)
    assert reply.status_code == status
    assert text in reply.json()["error"]
    assert scale_of(server, "first") == 2
