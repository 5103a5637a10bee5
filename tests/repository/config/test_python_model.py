import json

import pytest

from edge.core.errors import LoadError
from edge.repository.sources.layout import ModelSource, discover, read_model
from tests.support.model_folders import GRAPH
from tests.support.python_models import X, Y, write_python_model


def read(path, override=None, origin="m"):
    config_json = None if override is None else json.dumps(override)
    return read_model(ModelSource("m", str(path), origin), unpack_dir="", config_json=config_json)


@pytest.fixture
def root(tmp_path):
    return write_python_model(tmp_path, "m", "pass")


@pytest.mark.parametrize("config", [None, "", X + Y, 'backend: "python"', 'default_model_filename: "model.py"'])
def test_a_model_py_makes_a_python_model(root, config):
    (root / "config.pbtxt").unlink()
    if config is not None:
        (root / "config.pbtxt").write_text(config)
    assert [source.path for source in discover(str(root))] == [str(root)]
    assert [source.path for source in discover(str(root.parent))] == [str(root)]
    (spec,) = read(root)
    assert (spec.backend, spec.path) == ("python", str(root / "1/model.py"))


def test_a_graph_comes_before_a_model_py_that_no_config_names(root):
    (root / "1/model.onnx").write_bytes(GRAPH)
    assert read(root)[0].backend == "python"
    (root / "config.pbtxt").unlink()
    assert read(root)[0].backend == "onnxruntime"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('parameters { key: "EXECUTION_ENV_PATH" value { string_value: "env.tar.gz" } }', "EXECUTION_ENV_PATH is not"),
        ('platform: "onnxruntime_onnx"', "do not go together"),
        ('default_model_filename: "other.py"', "'1/other.py' is missing"),
        ('batch_input { kind: BATCH_ELEMENT_COUNT target_name: "n" }', "batch_input is not supported"),
    ],
)
def test_what_cannot_work_fails_by_name(root, config, cause):
    (root / "config.pbtxt").write_text(f'backend: "python"\n{config}')
    with pytest.raises(LoadError, match=cause):
        read(root)


def test_a_load_call_cannot_name_code(root):
    (root / "1/other.py").write_text("")
    assert read(root, {"backend": "python", "max_batch_size": 2})[0].backend == "python"
    with pytest.raises(LoadError, match="only the model's own"):
        read(root, {"backend": "python", "default_model_filename": "other.py"})
    (root / "config.pbtxt").unlink()
    (root / "1/model.onnx").write_bytes(GRAPH)
    with pytest.raises(LoadError, match="only the model's own"):
        read(root, {"backend": "python"})


def test_a_hub_model_never_runs_the_code_beside_it(root):
    (root / "model.onnx").write_bytes(GRAPH)
    assert read(root / "model.onnx", origin="hf://owner/m")[0].backend == "onnxruntime"
    with pytest.raises(LoadError, match="served from its folder"):
        read(root / "model.onnx", {"backend": "python"}, origin="hf://owner/m")
