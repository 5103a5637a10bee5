"""Which outputs have the request's rows along their first axis."""

import pytest

from edge.runtime.output_rows import outputs_without_rows
from tests.support import graphs
from tests.support.graphs import node, value


@pytest.mark.parametrize(
    ("operator", "shape", "has_rows"),
    [
        ("Relu", ["n", 4], True),
        ("Relu", ["Relu_dim_0", 4], True),
        ("Relu", None, True),
        ("Transpose", ["time", "n"], False),
        ("NonZero", ["found", 4], False),
        ("NonZero", [None, 4], False),
        ("NonZero", None, False),
        ("NonZero", ["n", "found"], True),
        ("NonZero", [1, "found"], True),
    ],
)
def test_an_axis_is_the_batch_unless_the_graph_shows_otherwise(operator, shape, has_rows):
    nodes = [node(operator, ["x"], ["inner"]), node("Identity", ["inner"], ["y"])]
    model = graphs.build(nodes, [value("x", ["n", "time"])], [value("y", shape)])
    assert outputs_without_rows(model.graph) == (() if has_rows else ("y",))
