"""What an operator sees of an update, and what a restart makes of one that failed."""

import hashlib
import json
import re
import shutil
import signal
import socket
from pathlib import Path

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from edge.catalog.differences import breaking_differences
from edge.catalog.last_served import LastServed
from edge.core.tensors import Signature, TensorSpec
from edge.tools.client import Client
from edge.tools.status import show_status
from tests.support import graphs, text_models
from tests.support.control import ask, children, control, index, pids, put_model, scale_of
from tests.support.model_folders import write
from tests.support.puppets import Puppet, add_model
from tests.support.scrape import metric, samples
from tests.support.server import Server

POLL = ("--model-control-mode", "poll", "--repository-poll-secs", "0.1", "--no-allow-grpc")
READS_OUTSIDE = """
from edge.handler import Handler
import numpy as np

class Greeter(Handler):
    def __init__(self, context):
        self._text = open(context.options["file"]).read()

    def preprocess(self, data):
        return {"x": np.zeros((1, 4), np.float32)}

    def postprocess(self, outputs):
        return self._text
"""


def updates(server, state):
    return {each["name"]: each for each in server.client.get("/status").json()["updates"] if each["state"] == state}


def hash_of(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def cut_short(file):
    file.write_bytes(file.read_bytes()[:50])


def arrive(folder, scale, spoil=None, **options):
    """Moves a model's or a version's folder into place whole, so that no poll sees it sound."""
    file = put_model(folder.with_name(".arriving"), scale, **options)
    if spoil:
        spoil(file)
    file.parent.rename(folder)


def test_failed_updates_show_and_a_restart_serves_what_was_served(tmp_path, capsys, monkeypatch):
    store, flags = tmp_path / "store", (*POLL, "--state-dir", tmp_path / "state")
    kept = ("cut", "empty", "lazy", "triton")
    for name in (*kept, "typo", "spoilt"):
        put_model(store / name, 2, "minWorkers: 0" if name == "lazy" else None, version="1")
    write(store / "triton/config.pbtxt", "max_batch_size: 0")

    with Server(store, *flags, wait="loaded") as server:
        arrive(store / "spoilt/2", 3)
        for name in kept:
            arrive(store / name / "2", 3, (lambda file: file.write_bytes(b"")) if name == "empty" else cut_short)
        arrive(store / "new", 3, cut_short)
        write(store / "typo/model-config.yaml", "minWorkerz: 1")
        server.wait_until(lambda: len(updates(server, "failed")) == 6 and scale_of(server, "spoilt") == 3)
        failed = updates(server, "failed")
        assert {name: each["served_versions"] for name, each in failed.items()} == {
            name: [] if name == "new" else ["1"] for name in (*kept, "typo", "new")
        }
        assert failed["cut"]["reason"].startswith("version 2: ") and "'2/model.onnx'" in failed["empty"]["reason"]
        assert "did you mean minWorkers" in failed["typo"]["reason"]
        assert {each["model"] for each, value in samples(server, "edge_model_update_failed") if value} == set(failed)
        monkeypatch.setenv("COLUMNS", "300")
        show_status(Client(60, server.url), watch=False, as_json=False)
        shown = capsys.readouterr().out
        assert "is ready, but an update failed" in shown
        assert re.search(r"typo: an update failed \S+ ago \(still served: version 1\): .*minWorkerz", shown)

        (store / "typo/model-config.yaml").unlink()
        server.wait_until(lambda: metric(server, "edge_model_update_failed", model="typo") == 0)
        server.wait_until(lambda: last_served(tmp_path)["spoilt"] == ["1", "2"])

    cut_short(store / "spoilt/2/model.onnx")
    with Server(store, *flags, wait="loaded") as server:
        assert [scale_of(server, name) for name in kept] == [2] * 4
        failed = updates(server, "failed")
        served = {name: each["served_versions"] for name, each in failed.items()}
        assert served == {name: ["1"] for name in kept} | {"new": []}
        # That version had been served, so an older one must not answer in its place.
        assert ask(server, "spoilt").status_code == 503
        assert server.client.get("/ping").json()["message"] == "unhealthy: spoilt/2: 0 of 1 workers are active"
        shutil.rmtree(store / "spoilt")
        server.wait_until(lambda: server.is_ready() and server.client.get("/ping").status_code == 200)
        put_model(store / "triton", 3, version="2")
        server.wait_until(lambda: scale_of(server, "triton") == 3 and "triton" not in updates(server, "failed"))


def last_served(folder):
    return json.loads((folder / "state/served.json").read_text())["models"]


def test_the_first_format_of_what_was_last_served_is_read(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "fixtures/state/served-1.json", tmp_path / "served.json")
    record = LastServed(str(tmp_path))
    record.restore(["ranker", "new", "other"])
    assert [record.versions(name) for name in ("ranker", "new", "other")] == [("1", "2"), (), None]


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff", b'{"format": 1, "models": 3}', b'{"format": 2, "m": ["1"]}'])
def test_a_start_does_without_a_record_that_it_cannot_read(tmp_path, content):
    write(tmp_path / "served.json", content)
    record = LastServed(str(tmp_path))
    record.restore(["m"])
    assert record.versions("m") is None


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def server(store):
    with Server(store, "--model-control-mode", "explicit") as server:
        yield server


def load(server, model, **parameters):
    reply = control(server, "load", model, **parameters)
    assert reply.status_code == 200, reply.text


def test_a_reload_and_a_rollback_name_both_versions_and_hashes(server, store):
    one = hash_of(put_model(store / "m", 2, version="1"))
    load(server, "m")
    two = hash_of(put_model(store / "m", 3, version="2"))
    load(server, "m")
    only, both = (
        f"version 1 (hash {one[:12]})",
        f"version 1 (hash {one[:12]}) and version 2 (hash {two[:12]}, the default)",
    )
    models = [each for each in server.client.get("/status").json()["models"] if each["name"] == "m"]
    assert [each["content_hash"] for each in models] == [one, two]
    assert metric(server, "edge_model_info", model="m", version="2", content_hash=two) == 1
    shutil.rmtree(store / "m/2")
    load(server, "m")
    server.wait_for_log(re.escape(f"m now serves {only}; before, {both}"))
    assert f"m now serves {both}; before, {only}" in server.log
    assert "m/2 may break" not in server.log


def test_a_file_with_other_inputs_gets_a_warning_with_the_difference(server, store):
    file = put_model(store / "swapped", 2)
    load(server, "swapped")
    inputs, outputs = [graphs.value("ids", ["n"], "INT64")], [graphs.value("y", ["n"], "INT64")]
    graphs.save(graphs.build([graphs.node("Identity", ["ids"], ["y"])], inputs, outputs), file)
    load(server, "swapped")
    assert server.wait_for_log(r"WARNING +swapped/1 may break the callers of what it replaces: (.*)")[1] == (
        "input 'x' (FP32 [-1, 4]) is gone; output 'y' was FP32 [-1, 4] and is INT64 [-1]; "
        "input 'ids' (INT64 [-1]) is now required"
    )


def test_an_update_that_loses_the_models_task_gets_a_warning(server, store):
    text_models.write_model(store / "words", text_models.embedder(), text_models.EMBEDDER_FILES)
    load(server, "words")
    write(store / "words/tokenizer.json", "{cut sh")
    load(server, "words")
    server.wait_for_log(r"WARNING +words/1 may break .*: it no longer works as text_embedder \(tokenizer.json")


def test_an_update_does_not_give_up_the_task_in_order_to_fit(server, store):
    text_models.write_model(store / "grown", text_models.embedder(), text_models.EMBEDDER_FILES)
    load(server, "grown")
    text_models.write_files(store / "grown", text_models.too_large_files())
    assert "over memoryLimitMB" in control(server, "load", "grown").json()["error"]
    assert server.client.post("/embed?model=grown", json={"inputs": "a"}).status_code == 200
    control(server, "unload", "grown")


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ((1, 4), (-1, 4), False),
        ((-1, 4), None, False),
        ((-1, 4), (1, 4), True),
        ((4,), (4, 1), True),
        (None, (4,), True),
    ],
)
def test_only_a_narrower_shape_breaks_callers(old, new, breaks):
    extra = TensorSpec("extra", "FP32", (1,), optional=True)
    before, after = (
        Signature((TensorSpec("x", "FP32", old),), ()),
        Signature((TensorSpec("x", "FP32", new), extra), (extra,)),
    )
    assert len(list(breaking_differences(before, after))) == breaks


def test_backups_are_not_models_and_a_readme_is_not_a_change(server, store):
    put_model(store / "plain", 2, version="1")
    load(server, "plain")
    workers = pids(server, "plain")
    for name in ("README.md", "1/readme.txt", "LICENSE", "1/model.onnx.orig"):
        write(store / "plain" / name, "Trained on Tuesday.")
    for name in ("plain.old", "plain.OLD", "plain.bak2", "plain.backup-2026-03-02", "plain.older"):
        shutil.copytree(store / "plain", store / name)
    load(server, "plain")
    assert pids(server, "plain") == workers
    assert [each["name"] for each in index(server) if each["name"].startswith("plain")] == ["plain", "plain.older"]


def test_a_load_can_be_forced_when_data_outside_the_folder_changes(server, store, tmp_path):
    data = write(tmp_path / "greeting.txt", "one")
    add_model(store, "greeter", handler="handler.py", handlerOptions={"file": str(data)})
    write(store / "greeter/handler.py", READS_OUTSIDE)

    def greeting():
        return server.client.post("/predictions/greeter", content=b"?").text

    load(server, "greeter")
    write(data, "two")
    load(server, "greeter", force=False)
    assert greeting() == "one"
    load(server, "greeter", force=True)
    assert greeting() == "two"
    write(data, "three")
    with grpc.insecure_channel(server.grpc_address) as channel:
        request = service_pb2.RepositoryModelLoadRequest(
            model_name="greeter", parameters={"force": {"bool_param": True}}
        )
        service_pb2_grpc.GRPCInferenceServiceStub(channel).RepositoryModelLoad(request, timeout=60)
    assert greeting() == "three"
    assert control(server, "load", "greeter", force="yes").json()["error"] == "parameters.force: expected true or false"


def sent(server, path):
    """A POST that the server has read by the time this returns. Its result gives the status."""
    connection = server.connect()
    connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n".encode())
    for _ in range(2):
        server.client.get("/v2/health/live")

    def status():
        with connection, connection.makefile("rb") as reply:
            return int(reply.readline().split()[1])

    return status


def test_unload_cancels_the_loads_that_wait_on_a_blocked_handler(server, store):
    puppet, processes = Puppet(store, "blocked"), len(children(server))
    puppet.set("hold-load")
    loads = [sent(server, "/v2/repository/models/blocked/load") for _ in range(3)]
    pending = server.wait_until(lambda: updates(server, "loading"))["blocked"]
    assert (pending["versions"], pending["served_versions"]) == (["1"], [])
    assert control(server, "unload", "blocked").status_code == 200
    assert [status() for status in loads] == [409] * 3
    assert server.client.get("/status").json()["updates"] == []
    server.wait_until(lambda: len(children(server)) == processes)
    puppet.clear("hold-load")
    load(server, "blocked")


def test_unregister_cancels_a_registration_that_is_loading_and_one_that_fails_shows(server, store):
    Puppet(store, "slow").set("hold-load")
    cut_short(put_model(store / "corrupt", 2))
    for name in ("slow", "corrupt"):
        assert server.client.post("/models", params={"url": name, "synchronous": "false"}).status_code == 200
    server.wait_until(lambda: "slow" in updates(server, "loading") and "corrupt" in updates(server, "failed"))
    assert server.client.delete("/models/slow").status_code == 200
    assert server.client.get("/models/slow").status_code == 404
    control(server, "unload", "corrupt")
    assert server.client.get("/status").json()["updates"] == []


def test_sigterm_gives_503_to_calls_that_load_or_download(tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    for name in ("a", "b"):
        Puppet(store, name).set("hold-load")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/net.mar"
        with Server(store, "--enable-model-api", "--no-allow-grpc", "--allowed-urls", re.escape(url)) as server:
            paths = ("/models?url=a", "/v2/repository/models/b/load", f"/models?url={url}")
            calls = [sent(server, path) for path in paths]
            server.wait_until(lambda: len(updates(server, "loading")) == 2)
            silent.settimeout(60)
            with silent.accept()[0]:
                assert server.stop(signal.SIGTERM) == 0
            assert [status() for status in calls] == [503] * 3
