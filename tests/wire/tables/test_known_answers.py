"""A warmup.json of records."""

import json
import re

import pytest

from edge.core.errors import BadRequest
from edge.core.tensors import Signature, TensorSpec, to_array
from edge.wire.warmup import load_warmup

MODEL = Signature(
    (TensorSpec("X", "FP32", (-1, 2)),),
    (TensorSpec("label", "INT64", (-1,)), TensorSpec("p", "FP32", (-1, 2), classes=(3, 4))),
)
RECORDS = [{"a": 1, "b c": 2}, {"b c": 4, "a": 3, "id": "x"}]


def load(value):
    return load_warmup(b"\xef\xbb\xbf" + json.dumps(value).encode(), MODEL, ("a", "b c"))


def test_records_become_the_inputs_and_their_answers_the_outputs():
    assert to_array(load(RECORDS).inputs[0]).tolist() == [[1, 2], [3, 4]]
    expected = [{"label": 4, "p": {"4": 0.75, "3": 0.25}}, {"label": 3, "p": [1, 0]}]
    file = load({"records": RECORDS, "expected": expected, "tolerance": 0.5})
    values = {tensor.name: to_array(tensor).tolist() for tensor in file.expected}
    assert (values, file.tolerance) == ({"label": [4, 3], "p": [[0.25, 0.75], [1, 0]]}, 0.5)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"records": [{"a": "x"}]}, "row 1, column 'a'"),
        ({"records": []}, "no rows"),
        ({"expect": []}, "unknown field `expect`"),
        ({"expected": [{"label": 3}]}, "2 records, but 1 expected"),
        ({"expected": [{"label": 3}, {}]}, "answer 2 lacks 'label'"),
        ({"expected": [{"lable": 3}] * 2}, "whose outputs are 'label', 'p'"),
        ({"expected": [{"label": "x"}] * 2}, "expected output 'label': expected an integer"),
        ({"expected": [{"p": {"3": 1}}] * 2}, "the classes of 'p' are '3', '4'"),
    ],
)
def test_a_mistake_is_named(keys, words):
    with pytest.raises(BadRequest, match=re.escape(words)):
        load({"records": RECORDS} | keys)
