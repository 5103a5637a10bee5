"""Padding to length buckets, its check at load, and filling batches to fixed sizes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.core.errors import LoadError
from edge.core.padding import pad, trim
from edge.core.spec import PaddedInput, PaddedOutput, Padding
from edge.core.tensors import from_array, numpy_dtype, to_array
from tests.support import graphs
from tests.support.graphs import build, node, value
from tests.support.worker import load_here

BOTH = {"ids": PaddedInput(), "mask": PaddedInput()}
TOKENS = {"tokens": PaddedOutput()}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.data(), st.sampled_from([name for name in graphs.ELEMENT_TYPES if name != "BYTES"]))
def test_padding_equals_numpys_and_trimming_undoes_it(data, datatype):
    shape = data.draw(st.lists(st.integers(0, 5), min_size=2, max_size=4))
    axis = data.draw(st.integers(1, len(shape) - 1))
    shape[axis] = length = data.draw(st.integers(1, 8))
    array = np.arange(np.prod(shape)).reshape(shape).astype(numpy_dtype(datatype))
    tensor = from_array("x", datatype, array)
    padding = Padding((8, 4), {"x": PaddedInput(axis, 3.0)}, {"x": PaddedOutput(axis)})
    padded, true_length = pad([tensor], padding)
    widths = [(0, -length % 4 if each == axis else 0) for each in range(len(shape))]
    np.testing.assert_array_equal(to_array(padded[0]), np.pad(array, widths, constant_values=3), strict=True)
    assert trim(padded, padding, true_length) == [tensor]


@pytest.mark.parametrize("lengths", [(9, 9), (2, 3), (0, 0)])
def test_inputs_that_fit_no_bucket_are_left_alone(lengths):
    inputs = [from_array(name, "INT64", np.ones((1, size), np.int64)) for name, size in zip(BOTH, lengths, strict=True)]
    padding = Padding((8,), BOTH, {"ids": PaddedOutput()})
    assert pad(inputs, padding) == (inputs, -1)
    assert trim(inputs, padding, -1) == inputs


@pytest.mark.parametrize("buckets", [(4,), (16,), (8, 32, 128)])
def test_padding_that_keeps_answers_is_turned_on(tmp_path, buckets):
    ready = load_here(graphs.text_encoder(), tmp_path, settings={"padding": Padding(buckets, BOTH, TOKENS)})
    assert ready.report.facts.batching.pads


@pytest.mark.parametrize(
    ("masked", "inputs", "outputs", "message"),
    [
        (False, BOTH, TOKENS, "changes answers: output 'pooled' moves by"),
        (True, BOTH | {"mask": PaddedInput(value=1)}, TOKENS, "changes answers: output 'pooled' moves by"),
        (True, BOTH, {}, "output 'tokens' changes shape.*name it under padding.outputs"),
        (True, {"ids": PaddedInput()}, TOKENS, "fails on input padded to 32"),
        (True, BOTH | {"ids": PaddedInput(value=50)}, TOKENS, "fails on input padded to 32"),
        (True, {"words": PaddedInput()}, TOKENS, "'words' is not in the model, whose inputs are 'ids', 'mask'"),
        (True, BOTH, {"pooled": PaddedOutput()}, "axis 1 is not one of any size"),
        (True, {"ids": PaddedInput(axis=2)}, TOKENS, "axis 2 is not one of any size"),
        (True, {"ids": PaddedInput(value=0.5)}, TOKENS, "INT64 cannot hold 0.5"),
    ],
)
def test_wrong_padding_fails_the_load(tmp_path, masked, inputs, outputs, message):
    with pytest.raises(LoadError, match=f"^padding.*{message}"):
        load_here(graphs.text_encoder(masked), tmp_path, settings={"padding": Padding((8, 32), inputs, outputs)})


def reports_its_rows():
    nodes = [node("Shape", ["x"], ["rows"], end=1), node("Cast", ["rows"], ["n"], to=1), node("Add", ["x", "n"], ["y"])]
    return build(nodes, [value("x")], [value("y")])


@pytest.mark.parametrize(("rows", "filled"), [(0, 0), (1, 2), (2, 2), (3, 8), (9, 9)])
def test_a_batch_is_filled_to_the_next_size_and_cut_back(tmp_path, rows, filled):
    model = load_here(reports_its_rows(), tmp_path, settings={"batch_size": 8, "pad_batch_to": (8, 2)}).model
    x = np.arange(4 * rows, dtype=np.float32).reshape(rows, 4)
    np.testing.assert_array_equal(model.run({"x": x})["y"], x + filled, strict=True)


def test_filler_rows_never_reach_a_caller(tmp_path):
    model = load_here(graphs.drops_triggered_rows(), tmp_path, settings={"batch_size": 8, "pad_batch_to": (8,)}).model
    x = np.array([[graphs.TRIGGER] * 4, [1, 2, 3, 4]], np.float32)
    assert model.run({"x": x})["y"].tolist() == [[1, 2, 3, 4]]


def test_an_unbatched_model_is_never_filled(tmp_path):
    ready = load_here(reports_its_rows(), tmp_path, settings={"pad_batch_to": (8,)})
    assert ready.report.warnings == ("padBatchTo is ignored, because batching is off",)
    assert ready.model.run({"x": np.zeros((1, 4), np.float32)})["y"].tolist() == [[1] * 4]
