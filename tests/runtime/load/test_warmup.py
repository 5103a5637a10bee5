"""Input that comes with a model gates its load."""

import numpy as np
import pytest

from edge.core.errors import LoadError
from edge.core.spec import Warmup, WarmupInput
from tests.support import graphs
from tests.support.worker import load_here, write_warmup

ROW = np.array([[1, 2, 3, 4]], np.float32)


def test_known_answers_gate_every_start(tmp_path):
    write_warmup(tmp_path, {"x": ROW})
    assert not load_here(graphs.affine(), tmp_path).report.known_answers_held
    write_warmup(tmp_path, {"x": ROW}, {"y": 2 * ROW + 1.01}, tolerance=0.02)
    report = load_here(graphs.affine(), tmp_path).report
    assert report.known_answers_held
    assert load_here(graphs.affine(), tmp_path, facts=report.facts).report.known_answers_held
    write_warmup(tmp_path, {"x": ROW}, {"y": 2 * ROW + 1.01})
    with pytest.raises(LoadError, match=r"output 'y' has 3 at element 0, but 3\.01 is expected within 0\.0001"):
        load_here(graphs.affine(), tmp_path)


@pytest.mark.parametrize(
    ("inputs", "expected", "message"),
    [
        ({"z": np.array([1])}, None, "'z'"),
        ({"x": ROW}, None, "FP32"),
        ({"x": np.array([99])}, None, "idx=99"),
        ({"x": np.array([1])}, {"z": ROW}, "'z' is not in the model"),
        ({"x": np.array([1])}, {"y": ROW[0]}, r"is FP32 \[1, 4\], but FP32 \[4\] is expected"),
        ({"x": np.array([1])}, {"y": ROW * np.nan}, "nan is expected"),
    ],
)
def test_a_file_that_does_not_fit_the_model_fails_the_load(tmp_path, inputs, expected, message):
    write_warmup(tmp_path, inputs, expected)
    with pytest.raises(LoadError, match=rf"^warmup\.json: .*{message}"):
        load_here(graphs.gather(), tmp_path)


def test_a_malformed_file_fails_the_load(tmp_path):
    (tmp_path / "warmup.json").write_text('{"inputs": [')
    with pytest.raises(LoadError, match=r"^warmup\.json: "):
        load_here(graphs.affine(), tmp_path)


def warmed(model, folder, source, datatype="INT64", shape=(3,)):
    return load_here(model, folder, warmups=(Warmup("first", (WarmupInput("x", datatype, shape, source),), count=2),))


@pytest.mark.parametrize("source", ["zeros", "random"])
def test_a_declared_warmup_must_succeed(tmp_path, source):
    assert warmed(graphs.gather(), tmp_path, source).model.batching.size == 32
    assert warmed(graphs.identity("BYTES"), tmp_path, source, "BYTES", (2, 2)).model.batching.size == 32
    with pytest.raises(LoadError, match="model_warmup 'first': Gather"):
        warmed(graphs.picky(), tmp_path, source)


def test_a_declared_warmup_repeats_the_row_in_its_file(tmp_path):
    file = tmp_path / "row"
    file.write_bytes(np.int64(5001).tobytes())
    assert warmed(graphs.picky(), tmp_path, str(file)).report.warnings == ()
    file.write_bytes(b"short")
    with pytest.raises(LoadError, match=r"the 5 bytes of 'row' are not INT64 \[3\]"):
        warmed(graphs.picky(), tmp_path, str(file))


def test_the_report_holds_a_request_that_worked(tmp_path):
    assert load_here(graphs.picky(), tmp_path).report.sample == ()
    assert load_here(graphs.cnn((1, 3, 64, 64)), tmp_path).report.sample == (("x", (1, 3, 64, 64), None),)
    write_warmup(tmp_path, {"x": ROW})
    assert load_here(graphs.affine(), tmp_path).report.sample == (("x", (1, 4), ROW.tobytes()),)
