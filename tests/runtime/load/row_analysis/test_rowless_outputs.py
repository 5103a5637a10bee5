"""Which outputs have the request's rows along their first axis."""

import pytest
from onnx import parser

from edge.runtime.load.graph import read_graph
from tests.support import graphs

FOUND = "best = ReduceMax <keepdims = 0> (x, second) keep = Greater (best, zero) "
BOXES = "b = Reshape (x, boxes) s = Reshape (x, scores) n = NonMaxSuppression (b, s, second) f = Cast <to = 1> (n) "
CONSTANTS = """
    int64[1] first = {0}, int64[1] second = {1}, float zero = {0}, int64[3] boxes = {1, -1, 4},
    int64[3] scores = {1, 1, -1}
"""


@pytest.mark.parametrize("rows", ["batch", "1"])
@pytest.mark.parametrize("declared", ["[batch, 1]", "[1, 1]", "[found, 1]", "[]"])
@pytest.mark.parametrize(
    ("body", "has_rows"),
    [
        ("y = Softmax <axis = 0> (x)", True),
        ("y = other.Unknown (x)", True),
        ("y = Transpose (x)", False),
        (FOUND + "y = Compress <axis = 0> (x, keep)", False),
        (FOUND + "c = Compress <axis = 0> (x, keep) y = other.Unknown (c)", False),
        (FOUND + "y = Compress <axis = 1> (x, keep)", True),
        (FOUND + "c = Cast <to = 7> (keep) k = ReduceSum (c) y = Slice (x, first, k, first)", False),
        ("n = NonZero (x) t = Transpose (n) g = GatherND (x, t) y = ScatterND (x, t, g)", True),
        (BOXES + "y = Identity (f)", False),
        (BOXES + "y = Unsqueeze (f, first)", True),
    ],
)
def test_the_graph_decides_whatever_the_output_declares(tmp_path, rows, declared, body, has_rows):
    header = '<ir_version: 10, opset_import: ["": 18, "other": 1]>'
    model = parser.parse_model(f"{header} g (float[{rows}, time] x) => (float{declared} y) <{CONSTANTS}> {{{body}}}")
    signature = read_graph(graphs.save(model, tmp_path / "model.onnx")).signature
    assert signature.rowless_outputs == (() if has_rows else ("y",))
