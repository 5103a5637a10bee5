"""What a restart serves of a model that has several versions. Version N scales x by N + 1, so answers tell."""

import json
import shutil

from tests.support.control import EXPLICIT, ask, control, put_model, scale_of
from tests.support.ensembles import add_ensemble, chain
from tests.support.model_folders import write
from tests.support.python_models import write_python_model
from tests.support.scrape import samples
from tests.support.server import Server

ALL = "version_policy { all {} }"
PYTHON_CONFIG = f"""max_batch_size: 8 {ALL}
input {{ name: "x" data_type: TYPE_FP32 dims: 4 }}
output {{ name: "y" data_type: TYPE_FP32 dims: 4 }}
"""
DOUBLES = "def execute(self, requests):\n    return [answer(given(each) * 2, dtype=np.float32) for each in requests]\n"


def register(server, url):
    response = server.client.post("/models", params={"url": url})
    assert response.status_code == 200, response.text


def test_a_version_that_cannot_be_read_spoils_only_itself(tmp_path):
    store, flags = tmp_path / "store", (*EXPLICIT, "--load-model", "*", "--state-dir", tmp_path / "state")
    configs = {
        "shadowed": "defaultVersion: 1\nshadow: 2",
        "typo": "defaultVersion: 1\ntraffic: {1: 90, 2: 10}",
        "split": "traffic: {1: 90, 2: 10}",
        "oldest": "",
        "newest": "",
        "undecided": "",
        "overruled": "defaultVersion: 1",
    }
    for name, config in configs.items():
        put_model(store / name, 2, config, version="1")
        put_model(store / name, 3, version="2")
    write(store / "undecided/1/model-config.yaml", "defaultVersion: 1")
    write(store / "overruled/2/model-config.yaml", "defaultVersion: 2")
    write(store / "oldest/1/model-config.yaml", "minWorkers: 1")
    put_model(store / "joined", 2, version="1")
    put_model(store / "second", 3, version="2")
    with Server(store, *flags, wait="loaded") as server:
        assert server.client.post("/models", params={"url": "second", "model_name": "joined"}).status_code == 200
    for spoilt in ("shadowed/2", "split/2", "oldest/1", "newest/2", "undecided/1", "overruled/2", "joined/1"):
        write(store / spoilt / "model.onnx", "")
    write(store / "typo/2/model-config.yaml", "minWorkerz: 1")

    with Server(store, *flags, wait="loaded") as server:
        kept = ("shadowed", "typo", "split")
        assert {scale_of(server, name) for name in kept for _ in range(20)} == {2}
        updates = {each["name"]: each["served_versions"] for each in server.client.get("/status").json()["updates"]}
        assert updates == {name: ["1"] for name in kept} | {"oldest": ["2"]}
        assert (scale_of(server, "oldest"), ask(server, "oldest/versions/1").status_code) == (3, 503)
        reasons = server.client.get("/v2/health/ready").json()["error"].split("; ")
        down = ("newest", "undecided", "overruled", "joined")
        assert {reason.partition(":")[0] for reason in reasons} == {"oldest/1", *down}
        ready = {each["version"]: up for each, up in samples(server, "edge_model_ready") if each["model"] == "oldest"}
        assert ready == {"1": 0, "2": 1}
        # Neither an older version nor an untried one answers in place of the default.
        assert [ask(server, name).status_code for name in down] == [503] * 4
        assert server.client.put("/models/split/traffic", json={}).status_code == 409 and scale_of(server, "split") == 2
        assert server.client.put("/models/typo/traffic", json={"defaultVersion": "1"}).status_code == 200
        put_model(store / "split", 3, version="2")
        server.wait_until(lambda: scale_of(server, "split") == 3, "the mended version")
    assert json.loads((tmp_path / "state/served.json").read_text())["models"]["oldest"] == ["1", "2"]


def test_a_version_that_was_registered_does_not_displace_those_in_the_store(tmp_path):
    store, flags = tmp_path / "store", (*EXPLICIT, "--load-model", "whole", "--state-dir", tmp_path / "state")
    names = ("member", "loaded", "latest", "split", "promoted")
    for name in names:
        put_model(store / name, 2, version="1")
    write(store / "promoted/model-config.yaml", "defaultVersion: 1")
    write(store / "latest/config.pbtxt", "max_batch_size: 0")
    write(store / "split/model-config.yaml", "traffic: {1: 100}")
    write_python_model(store, "python", DOUBLES, PYTHON_CONFIG)
    add_ensemble(store, "whole", chain("member", "python"), more=ALL)
    (store / "whole/1").mkdir()

    with Server(store, *flags, wait="loaded") as server:
        for name in names:
            assert control(server, "load", name).status_code == 200
            put_model(store / name, 3, version="2")
            register(server, f"{name}/2")
        shutil.copytree(store / "python/1", store / "python/2")
        (store / "whole/2").mkdir()
        register(server, "python/2")
        register(server, "whole/2")
        for name in ("python", "split", "promoted"):
            assert server.client.put(f"/models/{name}/2/set-default").status_code == 200
        # The saved default wins, so the file's need not exist any more.
        assert server.client.delete("/models/promoted/1").status_code == 200
        shutil.rmtree(store / "promoted/1")
        put_model(store / "promoted", 4, version="3")
        assert control(server, "load", "promoted").status_code == 200

    with Server(store, *flags, wait="loaded") as server:
        assert [scale_of(server, name) for name in names] == [2, 2, 2, 2, 3]
        assert [scale_of(server, name) for name in ("python/versions/1", "whole", "whole/versions/2")] == [2, 4, 4]
        assert server.client.get("/status").json()["updates"] == []


def test_saved_choices_outlast_a_policy_and_a_damaged_folder(tmp_path):
    store, flags = tmp_path / "store", (*EXPLICIT, "--load-model", "*", "--state-dir", tmp_path / "state")
    edited = ("grown", "shrunk")
    for name in (*edited, "split", "undone"):
        put_model(store / name, 2, version="1")
    write(store / "split/config.pbtxt", "max_batch_size: 0")
    put_model(store / "undone", 3, version="2")
    write(store / "undone/2/model-config.yaml", "defaultVersion: 2")
    put_model(store / "second", 3, version="2")
    put_model(store / "third", 4, version="3")
    with Server(store, *flags, wait="loaded") as server:
        for name in edited:
            assert server.client.post("/models", params={"url": "second", "model_name": name}).status_code == 200
        put_model(store / "split", 3, version="2")
        register(server, "split/2")
        traffic = {"defaultVersion": "2", "weights": {"1": 50, "2": 50}}
        assert server.client.put("/models/split/traffic", json=traffic).status_code == 200
        assert server.client.put("/models/undone/1/set-default").status_code == 200
    for spoilt in ("grown/1", "shrunk/1", "undone/2"):
        write(store / spoilt / "model.onnx", "")

    with Server(store, *flags, wait="loaded") as server:
        assert {scale_of(server, "split") for _ in range(40)} == {2, 3}
        assert scale_of(server, "undone") == 2
        assert server.client.post("/models", params={"url": "third", "model_name": "grown"}).status_code == 200
        assert server.client.delete("/models/shrunk/2").status_code == 200
        assert [ask(server, name).status_code for name in edited] == [503, 503]
        for name in edited:
            put_model(store / name, 2, version="1")
        server.wait_until(lambda: all(ask(server, name).is_success for name in edited), "the mended versions")
        assert [scale_of(server, name) for name in edited] == [2, 2]

    with Server(store, *flags, wait="loaded") as server:
        assert [scale_of(server, name) for name in (*edited, "grown/versions/3")] == [2, 2, 4]
        assert ask(server, "shrunk/versions/2").status_code in (400, 404)


def test_a_registered_version_does_not_take_over_from_a_default_that_has_gone(tmp_path):
    store, flags = tmp_path / "store", (*EXPLICIT, "--load-model", "*", "--state-dir", tmp_path / "state")
    waiting = ("returns", "promoted", "dropped")
    for name in (*waiting, "replaced"):
        put_model(store / name, 2, version="1")
    put_model(store / "second", 3, version="2")
    with Server(store, *flags, wait="loaded") as server:
        for name in (*waiting, "replaced"):
            assert server.client.post("/models", params={"url": "second", "model_name": name}).status_code == 200
    for folder in ("returns", "promoted/1", "dropped", "replaced/1"):
        shutil.rmtree(store / folder)
    put_model(store / "replaced", 4, version="3")

    with Server(store, *flags, wait="loaded") as server:
        assert [ask(server, name).status_code for name in waiting] == [503] * 3
        assert "its default version, 1, is not in the repository" in ask(server, "returns").text
        assert not server.client.get("/v2/health/ready").is_success
        assert scale_of(server, "replaced") == 4

        assert server.client.put("/models/promoted/2/set-default").status_code == 200
        assert [each["modelVersion"] for each in server.client.get("/models/promoted/all").json()] == ["2"]
        assert server.client.delete("/models/dropped/2").status_code == 200
        assert server.client.get("/models/dropped").status_code == 404
        put_model(store / "returns", 2, version="1")
        server.wait_until(lambda: server.client.get("/v2/health/ready").is_success, "the default that came back")
        assert [scale_of(server, name) for name in ("returns", "returns/versions/2", "promoted")] == [2, 3, 3]
        assert server.client.get("/status").json()["updates"] == []

    with Server(store, *flags) as server:
        assert [scale_of(server, name) for name in ("returns", "promoted", "replaced")] == [2, 3, 4]


def test_which_version_follows_a_default_that_has_gone(tmp_path):
    store, state = tmp_path / "store", ("--state-dir", tmp_path / "state")
    in_store = {
        "shadowed": "13", "tried": "12", "weighted": "1", "dropped": "1", "latest": "1", "left": "1", "withdrawn": "5",
    }  # fmt: skip
    for name, versions in (in_store | {"second": "2", "third": "3", "whole": "12", "pair": "12", "copy": "1"}).items():
        for version in versions:
            put_model(store / name, int(version) + 1, version=version)
    for name in ("latest", "left", "copy"):
        write(store / name / "config.pbtxt", "max_batch_size: 0")
    flags = (*EXPLICIT, *state, *(word for name in in_store for word in ("--load-model", name)))

    def put_traffic(name, **body):
        assert server.client.put(f"/models/{name}/traffic", json=body).status_code == 200

    with Server(store, *flags, wait="loaded") as server:
        put_traffic("shadowed", defaultVersion="1", shadow="3")
        put_traffic("tried", defaultVersion="1")
        assert server.client.delete("/models/withdrawn/5").status_code == 200
        added = [("second", name) for name in ("shadowed", "weighted", "dropped")] + [("pair", "withdrawn")]
        for url, name in (*added, ("third", "tried"), ("third", "latest"), ("third", "withdrawn"), ("whole", "whole")):
            assert server.client.post("/models", params={"url": url, "model_name": name}).status_code == 200
        put_traffic("tried", shadow="3")
        put_traffic("weighted", weights={"2": 100})
        assert control(server, "load", "copy").status_code == 200
        for name in ("latest", "left", "copy"):
            put_model(store / name, 3, version="2")
        register(server, "left/2")
        assert server.client.delete("/models/left/2").status_code == 200
        register(server, "copy/2")
        put_traffic("copy", defaultVersion="2", shadow="1")
    for folder in ("shadowed/1", "tried/1", "weighted/1", "dropped/1", "whole/2", "pair/2"):
        shutil.rmtree(store / folder)

    with Server(store, *flags, wait="loaded") as server:
        assert [ask(server, name).status_code for name in ("shadowed", "withdrawn")] == [503, 503]
        served = ("tried", "weighted", "latest", "left", "whole", "copy/versions/1")
        assert [scale_of(server, name) for name in served] == [3, 3, 2, 2, 2, 2]
        put_traffic("tried")
        assert scale_of(server, "tried") == 3
        assert server.client.put("/models/weighted/2/set-default").status_code == 200
        assert server.client.get("/status").json()["updates"] == []

        assert server.client.delete("/models/dropped/2").status_code == 200
        for version in (1, 2):
            put_model(store / "dropped", version + 1, version=str(version))
        assert control(server, "load", "dropped").status_code == 200 and scale_of(server, "dropped") == 3
        put_model(store / "shadowed", 2, version="1")
        server.wait_until(lambda: ask(server, "shadowed").is_success, "the default that came back")
        assert (scale_of(server, "shadowed"), ask(server, "withdrawn").status_code) == (2, 503)
