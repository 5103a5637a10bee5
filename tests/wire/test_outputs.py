"""The classification extension."""

import numpy as np
import pytest

from edge.core.errors import BadRequest
from edge.core.tensors import TensorSpec, from_array, numpy_dtype, to_array
from edge.wire.outputs import classify


def top(values, count, datatype="FP32", declared=None, classes=None):
    tensor = from_array("y", datatype, np.array(values, numpy_dtype(datatype)))
    return to_array(classify(tensor, TensorSpec("y", datatype, declared, classes=classes), count))


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
def test_each_row_gets_its_top_classes_with_labels(datatype):
    assert top([[0.5, 2, -1], [np.nan, 1, 1]], 2, datatype, (-1, 3), ("a", "b", 7)).tolist() == [
        [b"2.000000:1:b", b"0.500000:0:a"],
        [b"1.000000:1:b", b"1.000000:2:7"],
    ]


def test_integers_are_ordered_and_written_exactly():
    assert top([0, 2**64 - 1, 2**64 - 2], 2, "UINT64").tolist() == [b"%d:1" % (2**64 - 1), b"%d:2" % (2**64 - 2)]
    assert top([-128, 127, 0], 9, "INT8").tolist() == [b"127:1", b"0:2", b"-128:0"]


def test_an_output_without_a_batch_axis_is_one_list_of_classes():
    assert top([[[1], [3], [2]]], 2, "INT8", (1, 3, 1), ("a", "b")).tolist() == [b"3:1:b", b"2:2"]
    assert top(5, 2, "INT8", ()).tolist() == [b"5:0"]


@pytest.mark.parametrize(("shape", "expected"), [((0, 3), (0, 2)), ((2, 0), (2, 0))])
def test_empty_outputs_keep_their_rows(shape, expected):
    assert top(np.zeros(shape), 2).shape == expected


def test_the_result_is_bounded():
    with pytest.raises(BadRequest, match="limit is 1000000"):
        top(np.zeros((1001, 1000)), 1000, "INT8")
