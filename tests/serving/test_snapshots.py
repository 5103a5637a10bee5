"""Every worker of a version runs the same files, from a copy that goes when the version does."""

import os
import re
import shutil
import signal

import numpy as np
import psutil
import pytest

from tests.support import graphs
from tests.support.control import EXPLICIT, control
from tests.support.puppets import Call, add_model, worker_of
from tests.support.server import Server, outputs_of, tensor, wait_until

ONES = np.ones((1, 4), np.float32)
HANDLER = """
import numpy as np
from edge.handler import Handler
from words import WORD

class Labelled(Handler):
    def preprocess(self, data):
        return {"x": np.ones((1, 4), np.float32)}

    def postprocess(self, outputs):
        (self.context.folder / "records").mkdir(exist_ok=True)
        for name in ("audit.csv", "records/new.csv"):
            with (self.context.folder / name).open("a") as audit:
                audit.write("call\\n")
        files = (self.context.folder / name for name in ("data/label.txt", "../outside.txt"))
        return " ".join(["old", WORD, *(file.read_text() for file in files)])
"""
LINKED_HANDLER = """
import os, pathlib, numpy
from edge.handler import Handler

class Linked(Handler):
    def preprocess(self, data):
        return {"x": numpy.ones((1, 4), numpy.float32)}

    def postprocess(self, outputs):
        folders = pathlib.Path(__file__).resolve().parent, self.context.folder / ".."
        return [*((each / "word.txt").read_text() for each in folders), len(os.listdir(self.context.folder / "items"))]
"""
HARMS = {
    "gone": lambda path: shutil.rmtree(path.parent),
    "corrupt": lambda path: path.write_bytes(b"no model"),
    "other weights": lambda path: graphs.save(graphs.affine(scale=10), path),
    "another signature": lambda path: graphs.save(graphs.affine(shape=("n", 2)), path),
}


def add_labelled(repository):
    folder = add_model(repository, "labelled", handler="handler.py").parent
    (folder / "data").mkdir()
    files = {"handler.py": HANDLER, "words.py": "WORD = 'old'", "data/label.txt": "old", "../outside.txt": "outside"}
    files["audit.csv"] = "header\n"
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def replace_worker(server, model):
    os.kill(old := worker_of(server, model), signal.SIGKILL)
    wait_until(lambda: old not in server.worker_pids(model))


def copies_in(state):
    return sorted(path.name for path in state.glob(".snapshots/*/*/files/**/*.onnx"))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(repository):
    for number in range(len(HARMS)):
        add_model(repository, f"plain{number}")
    add_labelled(repository)
    graphs.save(graphs.mlp(), add_model(repository, "linked"), external=True)
    # As the hub's cache and container mounts have it: each file is a link into a folder of its own.
    for name in ("model.onnx", "weights.bin"):
        blob = repository / ".blobs" / name / "blob"
        blob.parent.mkdir(parents=True)
        (repository / "linked" / name).rename(blob)
        (repository / "linked" / name).symlink_to(blob)
    with Server(repository, "--no-allow-grpc") as server:
        yield server


@pytest.mark.parametrize("harm", HARMS)
def test_a_replacement_runs_what_the_first_worker_did(repository, server, harm):
    model = f"plain{list(HARMS).index(harm)}"
    worker = worker_of(server, model)
    HARMS[harm](repository / model / "model.onnx")
    os.kill(worker, signal.SIGSTOP)
    in_flight = Call(server, model, [tensor("x", ONES)])
    os.kill(worker, signal.SIGKILL)
    assert in_flight.reply()[:2] == (200, [3] * 4)


def test_so_it_does_with_a_handler_its_modules_and_its_labels(repository, server):
    for name in ("handler.py", "words.py", "data/label.txt"):
        path = repository / "labelled" / name
        path.write_text(re.sub(r"\bold\b", "new", path.read_text()))
    replace_worker(server, "labelled")
    assert server.client.post("/predictions/labelled", content=b"?").text == "old old old outside"


def test_what_a_handler_writes_beside_itself_reaches_the_models_own_folder(repository, server):
    before = (repository / "labelled/audit.csv").read_text()
    for _ in range(2):
        assert server.client.post("/predictions/labelled", content=b"?").status_code == 200
    assert (repository / "labelled/audit.csv").read_text() == before + "call\n" * 2
    assert (repository / "labelled/records/new.csv").read_text().endswith("call\n" * 2)


def test_weights_behind_links_are_served_and_may_be_overwritten(repository, server):
    x = np.ones((1, 16), np.float32)
    before = outputs_of(server.infer("linked", x=x))["y"]
    (repository / "linked" / "weights.bin").write_bytes(b"")
    np.testing.assert_array_equal(outputs_of(server.infer("linked", x=x))["y"], before)
    replace_worker(server, "linked")
    np.testing.assert_array_equal(outputs_of(server.infer("linked", x=x))["y"], before)


def test_without_a_copy_changed_files_are_refused_until_they_are_back(tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / ".snapshots").touch()
    files = {
        "plain": add_model(tmp_path / "models", "plain"),
        "labelled": add_labelled(tmp_path / "models") / "words.py",
    }
    with Server(tmp_path / "models", "--state-dir", tmp_path / "state", "--no-allow-grpc") as server:
        assert "plain/1: Edge cannot keep a copy of its files" in server.log
        # Neither a new file nor the handler's own log is a change to the model.
        (files["labelled"].parent / "notes.json").touch()
        assert server.client.post("/predictions/labelled", content=b"?").status_code == 200
        for model, path in files.items():
            old = path.read_bytes()
            path.write_bytes(graphs.affine(scale=10).SerializeToString() if model == "plain" else b"WORD = 'new'")
            replace_worker(server, model)
            server.wait_for_log(f"{model}/1 worker 0 cannot load: {path.name} has changed since the model was loaded")
            assert server.client.get(f"/v2/models/{model}/ready").status_code == 503
            path.write_bytes(old)
            worker_of(server, model)
        assert outputs_of(server.infer("plain", x=ONES))["y"].tolist() == [[3] * 4]


def test_a_copy_goes_with_its_version_with_the_server_and_after_kill_9(tmp_path):
    state, path = tmp_path / "state", add_model(tmp_path / "models", "m")
    flags = (tmp_path / "models", *EXPLICIT, "--load-model", "m", "--state-dir", state, "--no-config-snapshots")
    with Server(*flags, "--no-allow-grpc") as first:
        graphs.save(graphs.affine(scale=10), path)
        assert control(first, "load", "m").status_code == 200
        assert outputs_of(first.infer("m", x=ONES))["y"].tolist() == [[11] * 4]
        wait_until(lambda: len(copies_in(state)) == 1)
        with Server(*flags, "--no-allow-grpc") as second:
            assert len(copies_in(state)) == 2
            assert second.stop() == 0
        assert len(copies_in(state)) == 1
        first.stop(signal.SIGKILL)
    with Server(*flags, "--no-allow-grpc"):
        wait_until(lambda: len(list(state.glob(".snapshots/*"))) == 1)


def test_workers_map_one_copy_of_large_weights_and_answer_as_one_worker_does(tmp_path):
    model, weight_bytes = graphs.mlp((2048, 2048, 2048)), 32 << 20
    add_model(tmp_path, "one", model)
    add_model(tmp_path, "three", model, minWorkers=3)
    x = np.random.default_rng(0).standard_normal((2, 2048)).astype(np.float32)
    with Server(tmp_path, "--no-allow-grpc") as server:
        server.wait_until(lambda: len(server.worker_pids("three")) == 3)
        np.testing.assert_array_equal(*(outputs_of(server.infer(name, x=x))["y"] for name in ("one", "three")))
        (alone,), sharing = (
            [psutil.Process(pid).memory_full_info().uss for pid in server.worker_pids(name)]
            for name in ("one", "three")
        )
        assert max(sharing) < alone - 0.7 * weight_bytes


def test_a_handler_finds_what_lies_beside_its_links_and_every_one_of_many_files(tmp_path):
    folder = add_model(tmp_path / "store", "m", handler="handler.py").parent
    (tmp_path / "models").mkdir()
    (tmp_path / "models/m").symlink_to(folder)
    (folder / "items").mkdir()
    for number in range(10_100):
        (folder / "items" / str(number)).touch()
    (tmp_path / "code").mkdir()
    (folder / "handler.py").symlink_to("../../code/handler.py")
    (tmp_path / "code/handler.py").write_text(LINKED_HANDLER)
    (tmp_path / "code/word.txt").write_text("code")
    (tmp_path / "store/word.txt").write_text("store")
    with Server(tmp_path / "models", "--no-allow-grpc") as server:
        assert server.client.post("/predictions/m", content=b"?").json() == ["code", "store", 10_100]
