"""Operator libraries on a real server: where they may come from, and that every worker has the same ones."""

import json
import os
import shutil
import signal
import zipfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from edge.core.errors import LoadError
from edge.repository.sources.layout import ModelSource, read_model
from tests.support import graphs
from tests.support.control import EXPLICIT, control
from tests.support.model_folders import GRAPH, read, write
from tests.support.server import Server, outputs_of

#: A real operator library, which these tests also pass off as a model's own.
# Its package is not imported here, because that switches every later server to protobuf's pure-Python form.
(LIBRARY,) = Path(find_spec("onnxruntime_extensions").origin).parent.glob("_extensions_pydll*.so")


def upper(width=4):
    """`loud` is `text` in upper case, by a custom operator, and `y` is 3 * `x`, by `width` squared weights."""
    nodes = [
        graphs.node("StringUpper", ["text"], ["loud"], domain="ai.onnx.contrib"),
        graphs.node("MatMul", ["x", "w"], ["y"]),
    ]
    inputs = [graphs.value("text", ["n"], "BYTES"), graphs.value("x", ["n", width])]
    outputs = [graphs.value("loud", ["n"], "BYTES"), graphs.value("y", ["n", width])]
    model = graphs.build(nodes, inputs, outputs, w=np.eye(width, dtype=np.float32) * 3)
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    return model


def answer(server, name, width=4):
    outputs = outputs_of(server.infer(name, text=np.array(["pump"], object), x=np.ones((1, width), np.float32)))
    return outputs["loud"].item(), outputs["y"].max()


def operations(*names):
    return json.dumps({"model_operations": {"op_library_filename": list(map(str, names))}})


def put_archive(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"model": {"modelName": path.stem, "modelVersion": "1"}}))
        for name, content in {"model.onnx": upper().SerializeToString(), **files}.items():
            archive.writestr(name, content)
    return path


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def server(store):
    with Server(store, *EXPLICIT) as server:
        yield server


def load(server, name, **parameters):
    """The error, or None."""
    reply = control(server, "load", name, **parameters)
    return None if reply.status_code == 200 else reply.json()["error"]


def test_an_operator_of_the_extensions_is_served_once_they_are_named(server, store):
    graphs.save(upper(), store / "packaged/model.onnx")
    assert "set customOps: [extensions]" in load(server, "packaged")
    write(store / "packaged/model-config.yaml", "customOps: [extensions]")
    assert load(server, "packaged") is None
    assert answer(server, "packaged") == ("PUMP", 3)


def test_every_worker_runs_the_library_that_was_loaded_whatever_becomes_of_it(server, store):
    graphs.save(upper(1536), store / "own/1/model.onnx")
    library = write(store / "own/lib/libops.so", LIBRARY.read_bytes())
    needed = write(store / "own/lib/libneeded.so.1", "old")
    write(store / "own/model-config.yaml", "{customOps: [lib/libops.so], minWorkers: 2, deviceType: cpu}")
    assert load(server, "own") is None
    server.wait_until(lambda: len(server.worker_pids("own")) == 2)
    for path in (library, needed):
        write(path, "no library")
    os.kill(first := server.worker_pids("own")[0], signal.SIGKILL)
    server.wait_until(lambda: len(set(server.worker_pids("own")) - {first}) == 2)
    for pid in server.worker_pids("own"):
        mapped = {Path(line.split()[-1]) for line in Path(f"/proc/{pid}/maps").read_text().splitlines()}
        (copy,) = (path for path in mapped if path.name == library.name)
        assert copy != library and copy.with_name(needed.name).read_text() == "old"
        assert any(path.match("shared/weights.bin") for path in mapped)
    assert answer(server, "own", 1536) == ("PUMP", 3)
    assert "the operator library 'libops.so' cannot be used" in load(server, "own")
    assert answer(server, "own", 1536) == ("PUMP", 3)


def test_a_triton_config_may_name_any_path_and_a_call_only_repeat_it(server, store, tmp_path):
    graphs.save(upper(), store / "triton/1/model.onnx")
    named, other = (shutil.copy(LIBRARY, tmp_path / name) for name in ("libnamed.so", "libother.so"))
    write(store / "triton/config.pbtxt", f'model_operations {{ op_library_filename: "{named}" }}')
    assert load(server, "triton") is None
    assert load(server, "triton", config=server.client.get("/v2/models/triton/config").text) is None
    assert answer(server, "triton") == ("PUMP", 3)
    assert "only libraries inside the model's folder" in load(server, "triton", config=operations(other))
    for name in (os.path.relpath(other, store / "triton"), "model.onnx"):
        assert "a .so file beside the model" in load(server, "triton", config=operations(name))


def test_an_archive_brings_its_library_as_it_brings_a_handler(server, store):
    put_archive(
        store / "packed.mar", {"libops.so": LIBRARY.read_bytes(), "model-config.yaml": "customOps: [libops.so]"}
    )
    assert load(server, "packed") is None
    assert answer(server, "packed") == ("PUMP", 3)


@pytest.mark.parametrize(
    "files",
    [
        {"model-config.yaml": f"customOps: ['{LIBRARY}']"},
        {"config.pbtxt": f'model_operations {{ op_library_filename: "{LIBRARY}" }}'},
    ],
)
def test_an_archive_names_no_library_outside_itself(tmp_path, files):
    with pytest.raises(LoadError, match="an archive may name only libraries inside"):
        read(put_archive(tmp_path / "net.mar", files))


def test_no_library_in_the_hubs_cache_is_used(tmp_path):
    source = ModelSource("net", str(write(tmp_path / "model.onnx", GRAPH)), "hf://owner/net")
    write(tmp_path / "libops.so", "code")
    write(tmp_path / "model-config.yaml", "customOps: [libops.so]")
    assert read_model(source, unpack_dir="")[0].op_libraries == ()
    with pytest.raises(LoadError, match="from the hub may use no operator library but extensions"):
        read_model(source, unpack_dir="", config_json=operations("libops.so"))
    (spec,) = read_model(source, unpack_dir="", config_json=operations("extensions"))
    assert spec.settings.custom_ops == ("extensions",)


@pytest.mark.parametrize(
    ("value", "cause"), [("[libx.so]", "'libx.so' is not in the folder"), ("extensions", "expected a list of names")]
)
def test_a_bad_value_names_its_cause(tmp_path, value, cause):
    write(tmp_path / "net/model.onnx", GRAPH)
    write(tmp_path / "net/model-config.yaml", f"customOps: {value}")
    with pytest.raises(LoadError, match=f"model-config.yaml: customOps: {cause}"):
        read(tmp_path / "net")
