import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from edge.core.errors import LoadError, StartupError
from edge.repository.sources.layout import ModelSource, discover, examples_path, read_model, resolve, stamp
from tests.support.model_folders import GRAPH, lay_out, read, write


def names(path):
    return [source.name for source in discover(str(path))]


@pytest.mark.parametrize(
    ("graphs", "served"),
    [
        (["model.onnx"], {"1": "model.onnx"}),
        (["net.onnx"], {"1": "net.onnx"}),
        (["model.onnx", "model_quantized.onnx"], {"1": "model.onnx"}),
        (["onnx/model.onnx", "onnx/model_fp16.onnx"], {"1": "onnx/model.onnx"}),
        (["3/model.onnx/model.onnx"], {"3": "3/model.onnx/model.onnx"}),
        (["10/model.onnx", "9/net.onnx", "01/model.onnx"], {"9": "9/net.onnx", "10": "10/model.onnx"}),
        (["1.10/model.onnx", "1.9/model.onnx"], {"1.9": "1.9/model.onnx", "1.10": "1.10/model.onnx"}),
        (["model.onnx", "2/model.onnx"], {"1": "model.onnx", "2": "2/model.onnx"}),
        (["net.ort", "net.with_runtime_opt.ort"], {"1": "net.ort"}),
        (["model.ort", "onnx/net.onnx"], {"1": "onnx/net.onnx"}),
        (["model.ort", "other.ort", "2/model.ort"], {"1": "model.ort", "2": "2/model.ort"}),
        (["net.onnx", "._net.onnx", ".old/model.onnx"], {"1": "net.onnx"}),
    ],
)
def test_a_model_folder_gives_its_versions_highest_last(tmp_path, graphs, served):
    root = lay_out(tmp_path / "m", *graphs)
    specs = read(tmp_path)
    assert [(spec.version, spec.path) for spec in specs] == [(v, str(root / file)) for v, file in served.items()]
    assert all(spec.name == "m" and spec.folders[-1] == str(root) for spec in specs)


@pytest.mark.parametrize(
    "graph", ["model.onnx", "2/model.onnx", "1/onnx/model.onnx", "onnx/model.onnx", "model.onnx/model.onnx"]
)
def test_one_models_folder_is_not_taken_for_a_repository(tmp_path, graph):
    assert names(lay_out(tmp_path / "m", graph)) == ["m"]


def test_a_repository_holds_folders_and_files_among_strays(tmp_path):
    lay_out(tmp_path, "a/1/model.onnx", "b.onnx", "2024/model.onnx", "onnx/1/model.onnx", ".git/model.onnx")
    lay_out(tmp_path, "c.onnx/1/model.onnx")
    write(tmp_path / "README.md", "notes")
    write(tmp_path / "logs/2024/out.txt", "")
    assert names(tmp_path) == ["2024", "a", "b", "c.onnx", "onnx"]


def test_an_empty_repository_has_no_models(tmp_path):
    assert discover(str(tmp_path)) == []


@pytest.mark.parametrize(("path", "cause"), [("gone", "no such file"), ("a.txt", "expected a"), ("s3://b/m", "hf://")])
def test_a_bad_path_is_a_startup_error(tmp_path, monkeypatch, path, cause):
    monkeypatch.chdir(write(tmp_path / "a.txt", "").parent)
    with pytest.raises(StartupError, match=cause):
        resolve(path)


def test_unsafe_names_are_mapped_or_refused(tmp_path):
    lay_out(tmp_path, "caf\u00e9 net (1).onnx", 'a"\nb/model.onnx')
    assert names(tmp_path) == ["a_b", "cafe_net_1"]
    with pytest.raises(LoadError, match="not allowed"):
        read_model(ModelSource("a/b", str(tmp_path), ""), unpack_dir="")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"m/a.onnx": GRAPH, "m/b.onnx": GRAPH}, "several model files .'a.onnx', 'b.onnx'"),
        ({"m/model.onnx": GRAPH, "m/1/model.onnx": GRAPH}, "would be version 1"),
        ({"m/model.onnx": GRAPH, "m.onnx": GRAPH}, "'m' and 'm.onnx' are all named m"),
        ({"m/v1/model.onnx": GRAPH}, "'v1' holds a model but is not a version"),
        ({"m/1/model.onnx": GRAPH, "m/2/notes.txt": ""}, "no .onnx or .ort file in '2'"),
        ({"m/1/model.pt": "x"}, "torch.onnx.export"),
        ({"m/model.onnx": ""}, "is empty"),
        ({"m/model.onnx": "version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
    ],
)
def test_a_faulty_layout_is_explained_without_server_paths(tmp_path, files, cause):
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(LoadError, match=cause) as error:
        read(tmp_path)
    assert str(tmp_path) not in str(error.value)


def test_links_are_kept_and_loops_end(tmp_path):
    root = tmp_path / "m"
    root.mkdir()
    (root / "model.onnx").symlink_to(write(tmp_path / "blob", GRAPH))
    (root / "loop").symlink_to("loop")
    (root / "data").mkdir()
    (root / "data/again").symlink_to(".")
    assert read(root)[0].path == str(root / "model.onnx")


def test_stamps_follow_the_models_files_only(tmp_path):
    root = lay_out(tmp_path / "m", "1/model.onnx")
    (source,) = discover(str(root))
    first, (one,) = stamp(source), read(root)
    for clutter in ("__pycache__/handler.pyc", ".model-config.yaml.swp", "1/model.onnx.tmp"):
        write(root / clutter, "x")
    assert stamp(source) == first

    lay_out(root, "2/model.onnx")
    assert stamp(source) != first
    assert read(root)[0] == one

    for file in ("1/weights.bin", "tokenizer.json"):
        before, one = stamp(source), read(root)[0]
        write(root / file, "x")
        assert stamp(source) != before
        assert read(root)[0] != one


def test_a_lone_file_is_stamped_with_its_weights_but_not_its_neighbours(tmp_path):
    (source,) = discover(str(lay_out(tmp_path, "a.onnx")))
    first = stamp(source)
    lay_out(tmp_path, "b.onnx", "b.onnx.data", "c/model.onnx")
    assert stamp(source) == first
    write(tmp_path / "a.onnx_data", "x")
    second = stamp(source)
    os.unlink(source.path)
    assert len({first, second, stamp(source)}) == 3


@pytest.mark.parametrize(
    ("file", "is_configured", "counts"),
    [
        ("2_Dense/model.safetensors", False, True),
        ("edge_base_model/1_Pooling/config.json", False, True),
        ("libops.so.1", False, True),
        ("lib/libops.so", True, True),
        ("data/labels.txt", True, True),
        ("data/labels.txt", False, False),
        ("photos/cat.jpg", True, False),
        ("2_stage/model.onnx", True, False),
    ],
)
def test_a_lone_file_is_stamped_with_the_folders_that_it_may_read(tmp_path, file, is_configured, counts):
    graph = lay_out(tmp_path, "a.onnx") / "a.onnx"
    if is_configured:
        write(tmp_path / "model-config.yaml", "")
    write(tmp_path / file, "old")
    (source,) = discover(str(graph))
    first, (spec,) = stamp(source), read(graph)
    write(tmp_path / file, "newer")
    assert (stamp(source) != first, read(graph) != [spec]) == (counts, counts)


def test_a_plain_model_is_read_without_the_slow_imports():
    script = (
        "import sys; from edge.repository.sources.layout import *\n"
        "print(len([read_model(s, unpack_dir='') for s in discover(examples_path() + '/iris')]) > 0,"
        " {'yaml', 'google.protobuf', 'numpy', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True set()\n"


def run_example(name, file):
    folder = Path(examples_path(), name)
    request = json.loads((folder / file).read_text())
    feed = {item["name"]: np.float32(item["data"]).reshape(item["shape"]) for item in request["inputs"]}
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    return request, session.run(None, feed)


def test_the_examples_answer_their_sample_requests():
    assert run_example("half_plus_two", "request.json")[1][0].tolist() == [2.5, 3, 4.5]
    assert run_example("iris", "request.json")[1][0].tolist() == ["setosa"]
    warmup, (labels, probabilities) = run_example("iris", "warmup.json")
    assert labels.tolist() == warmup["expected"][0]["data"]
    flat = [value for row in probabilities for value in row.values()]
    assert flat == pytest.approx(warmup["expected"][1]["data"], abs=warmup["tolerance"])
