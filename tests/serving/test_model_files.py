"""Models that are described, laid out or named in the less usual ways, on a real server."""

import hashlib
import json
import os

import numpy as np
import pytest

from tests.support import graphs
from tests.support.control import EXPLICIT, ask, control, describe, index, put_model, scale_of
from tests.support.model_folders import write
from tests.support.server import Server, outputs_of, tensor

X_AND_Y = 'input {name: "x" data_type: TYPE_FP32 dims: 4} output {name: "y" data_type: TYPE_FP32 dims: 4}'
ONES = np.ones((1, 4), np.float32)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def server(store):
    with Server(store, *EXPLICIT) as server:
        yield server


@pytest.fixture
def load(server, store):
    def load(name, config=None):
        if config is not None:
            write(store / name / "config.pbtxt", config)
        reply = control(server, "load", name)
        assert reply.status_code == 200, reply.text

    return load


def gain_and_total():
    """The scalar `total` is the sum of `x` times the scalar `gain`, and `rank` is the rank that `gain` arrived with."""
    nodes = [
        graphs.node("Mul", ["x", "gain"], ["scaled"]),
        graphs.node("ReduceSum", ["scaled"], ["total"], keepdims=0),
        graphs.node("Shape", ["gain"], ["shape"]),
        graphs.node("Size", ["shape"], ["rank"]),
    ]
    outputs = [graphs.value("total", []), graphs.value("rank", [], "INT64")]
    return graphs.build(nodes, [graphs.value("x"), graphs.value("gain", [])], outputs)


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_scalar_may_be_declared_or_sent_with_the_shape_1(server, store, load, is_declared):
    name, shape = ("declared", [1]) if is_declared else ("scalar", [])
    graphs.save(gain_and_total(), store / name / "1/model.onnx")
    config = """optimization {graph {level: 2}} instance_group {count: 2}
        input [{name: "x" data_type: TYPE_FP32 dims: [-1, 4]}, {name: "gain" data_type: TYPE_FP32 dims: 1}]
        output [{name: "total" data_type: TYPE_FP32 dims: 1}, {name: "rank" data_type: TYPE_INT64 dims: 1}]"""
    load(name, config if is_declared else None)
    assert server.client.get(f"/v2/models/{name}").json()["inputs"][1]["shape"] == shape
    for gain in (np.float32(3), np.float32([3])):
        outputs = outputs_of(server.infer(name, x=ONES, gain=gain))
        assert (list(outputs["total"].shape), outputs["total"].item(), outputs["rank"].item()) == (shape, 12, 0)
    assert "unexpected shape" in server.infer(name, x=ONES, gain=np.float32([3, 3])).text
    shown = server.client.get(f"/v2/models/{name}/config").text
    assert control(server, "load", name, config=shown).status_code == 200
    assert list(outputs_of(server.infer(name, x=ONES, gain=np.float32([3])))["total"].shape) == shape


def test_a_model_is_served_only_while_its_checksum_holds(server, store, load):
    digest = hashlib.md5(put_model(store / "summed", 2, version="1").read_bytes()).hexdigest()
    agent = f'name: "checksum" parameters {{key: "MD5:1/model.onnx" value: "{digest}"}}'
    load("summed", f"model_repository_agents {{agents {{{agent}}}}}")
    put_model(store / "summed", 3, version="1")
    assert "'MD5:1/model.onnx' does not match" in control(server, "load", "summed").json()["error"]
    assert scale_of(server, "summed") == 2


def test_a_checksum_holds_for_the_files_that_an_on_demand_model_loads_later(tmp_path):
    files = {"graph": tmp_path / "graph/1/model.onnx", "weights": tmp_path / "weights/1/weights.bin"}
    for name, path in files.items():
        graphs.save(graphs.affine(2, 0), path.with_name("model.onnx"), external=True)
        digest = hashlib.md5(path.read_bytes()).hexdigest()
        agent = f'name: "checksum" parameters {{key: "MD5:1/{path.name}" value: "{digest}"}}'
        write(tmp_path / name / "config.pbtxt", f"model_repository_agents {{agents {{{agent}}}}}")
        write(tmp_path / name / "model-config.yaml", "minWorkers: 0")
    good = files["weights"].read_bytes()
    with Server(tmp_path, "--no-allow-grpc", wait="loaded") as server:
        put_model(tmp_path / "graph", 3, version="1")
        write(files["weights"], good[::-1])
        for name, path in files.items():
            assert f"'MD5:1/{path.name}' does not match" in ask(server, name).text
        write(files["weights"], good)
        server.wait_until(lambda: ask(server, "weights").status_code == 200)
        assert scale_of(server, "weights") == 2


def text_model(**attributes):
    nodes = [graphs.node("StringNormalizer", ["x"], ["y"], case_change_action="LOWER", **attributes)]
    return graphs.build(nodes, [graphs.value("x", ["n"], "BYTES")], [graphs.value("y", ["n"], "BYTES")])


@pytest.mark.parametrize(("name", "attributes"), [("usual", {}), ("absent", {"locale": "xx_XX.UTF-8"})])
def test_text_is_lowered_whichever_locales_the_machine_has(server, store, load, name, attributes):
    graphs.save(text_model(**attributes), store / name / "model.onnx")
    load(name)
    reply = server.infer(name, x=np.array(["Good PUMP", "ÉTÉ Größe ЖУК"], object))
    assert outputs_of(reply)["y"].tolist() == ["good pump", "été größe жук"]


def test_a_locale_with_case_rules_of_its_own_is_never_replaced(server, store):
    graphs.save(text_model(locale="tr_XX.UTF-8"), store / "turkish/model.onnx")
    assert "tr_XX.UTF-8" in control(server, "load", "turkish").json()["error"]


def test_tf_idf_answers_as_scikit_learn_does(server, store, load):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer().fit(["good pump", "bad valve", "good valve"])
    model = to_onnx(vectorizer, initial_types=[("x", StringTensorType([None, 1]))], target_opset=17)
    graphs.save(model, store / "tfidf/model.onnx")
    load("tfidf")
    texts = ["Good PUMP", "BAD pump Valve"]
    (scores,) = outputs_of(server.infer("tfidf", x=np.array(texts, object)[:, None])).values()
    np.testing.assert_allclose(scores, vectorizer.transform(texts).toarray(), rtol=1e-5)


def test_rows_past_the_largest_preferred_size_run_at_once(server, store, load):
    put_model(store / "preferring", 2, version="1")
    batching = "preferred_batch_size: [2, 6] max_queue_delay_microseconds: 600000000"
    load("preferring", f"max_batch_size: 8 dynamic_batching {{{batching}}}")
    assert outputs_of(server.infer("preferring", x=ONES.repeat(7, 0)))["y"].tolist() == [[2] * 4] * 7


def test_an_empty_config_shows_the_version_policy_in_force(server, store, load):
    for version in "12":
        put_model(store / "empty", int(version), version=version)
    load("empty", "")
    assert server.client.get("/v2/models/empty/config").json()["version_policy"] == {"latest": {"num_versions": 1}}
    assert [entry["version"] for entry in index(server, "empty", ready=True)] == ["2"]


def test_tuning_stops_no_load_and_the_log_names_what_was_not_used(server, store, load):
    write(put_model(store / "tuned", 2, version="1").with_name("Warmup.json"), "{}")
    config = """max_batch_size: 8
        parameters {key: "intra_op_thread_count" value {string_value: "auto"}}
        parameters {key: "memory.enable_memory_arena_shrinkage" value {string_value: "cpu:0;gpu:7"}}"""
    load("tuned", config + X_AND_Y)
    assert scale_of(server, "tuned") == 2
    server.wait_for_log("tuned/1: batching is off: .*max_batch_size 8 but no dynamic_batching")
    assert "'intra_op_thread_count', set to 'auto', is ignored" in server.log
    assert "'1/Warmup.json' is not read" in server.log


def test_known_answers_are_checked_however_the_file_was_saved(server, store):
    warmup = {"inputs": [tensor("x", ONES)], "expected": [tensor("y", ONES * 3)]}
    saved = ("\n" + json.dumps(warmup, indent="\t") + "\n\n").replace("\n", "\r\n").encode("utf-8-sig")
    write(put_model(store / "known", 2).with_name("warmup.json"), saved)
    assert "has 2 at element 0, but 3 is expected" in control(server, "load", "known").json()["error"]


def test_a_version_folder_is_registered_as_that_version_of_its_model(tmp_path):
    for version in "123":
        put_model(tmp_path / "store/ranker", int(version), "minWorkers: 0\nresponseTimeout: 45", version)
    put_model(tmp_path / "store/2024", 9, "minWorkers: 0")
    arguments = (tmp_path / "store", *EXPLICIT, "--state-dir", tmp_path / "state")
    with Server(*arguments) as server:
        replies = [server.client.post("/models", params={"url": url}).text for url in ("ranker/1", "ranker/2/", "2024")]
        assert all("registered" in reply for reply in replies), replies
    with Server(*arguments) as server:
        assert [model["modelName"] for model in server.client.get("/models").json()["models"]] == ["2024", "ranker"]
        assert (scale_of(server, "ranker/versions/2"), ask(server, "ranker/versions/3").status_code) == (2, 404)
        assert [describe(server, "ranker")[key] for key in ("modelVersion", "responseTimeout")] == ["1", 45]


def test_a_repository_behind_links_is_served_and_followed(tmp_path):
    """As Kubernetes mounts a volume: each name is a link through `..data`, which is swapped in one step."""
    volume = tmp_path / "volume"

    def publish(scale):
        weights = np.eye(4, dtype=np.float32) * scale
        nodes = [graphs.node("MatMul", ["x", "w"], ["y"])]
        model = graphs.build(nodes, [graphs.value("x")], [graphs.value("y")], w=weights)
        graphs.save(model, volume / f"..release_{scale}/net/1/model.onnx", external=True)
        (volume / "..next").symlink_to(f"..release_{scale}")
        os.replace(volume / "..next", volume / "..data")

    publish(2)
    (volume / "net").symlink_to("..data/net")
    (tmp_path / "models").symlink_to(volume)
    flags = ("--model-control-mode", "poll", "--repository-poll-secs", 0.05, "--no-allow-grpc")
    with Server(tmp_path / "models", *flags) as server:
        assert ([entry["name"] for entry in index(server)], scale_of(server, "net")) == (["net"], 2)
        publish(3)
        assert server.wait_until(lambda: scale_of(server, "net") == 3)
