"""Finds the outputs whose first axis counts something other than the request's rows, such as detections.

It follows the shapes of one request that runs alone, so it holds for a graph that mixes rows too. What an output
declares is no evidence: exporters write down whatever their sample input gave.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from edge.runtime.load.row_analysis.sizes import unknown
from edge.runtime.load.row_analysis.values import Rows, Value, tensor
from edge.runtime.load.row_analysis.walk import Walk

#: Operators for which the values of an input decide the size of the output.
_COUNTING = ("Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique")


def outputs_without_rows(model: Any, inputs: Mapping[str, Value], *, has_shaping_node: bool) -> tuple[str, ...]:
    """`has_shaping_node` says that the values of an input decide some shape in the graph."""
    rows = unknown()
    alone = {
        name: tensor(rows if isinstance(axis, Rows) else axis for axis in value.shape) if value.shape else value
        for name, value in inputs.items()
    }
    inner_axes = {axis for value in alone.values() for axis in (value.shape or ())[1:]}
    counted = _counted_values(model.graph.node, set(), {(each.domain, each.name): each for each in model.functions})
    rowless = []
    for name, value in Walk(model).outputs(alone).items():
        if not isinstance(value, Value) or value.shape is None:
            is_rowless = name in counted
        elif not value.shape or value.shape[0] == rows or isinstance(value.shape[0], int):
            is_rowless = False
        else:
            is_rowless = has_shaping_node or name in counted or value.shape[0] in inner_axes
        if is_rowless:
            rowless.append(name)
    return tuple(rowless)


def _counted_values(nodes: Iterable[Any], counted: set[str], functions: Mapping[tuple[str, str], Any]) -> set[str]:
    """Adds the values that come from a counting operator. ONNX keeps nodes in the order in which they run."""
    for node in nodes:
        # TensorRT's own NMS fills its lists up to a fixed length for each row.
        counts = node.op_type in _COUNTING or ("NMS" in node.op_type and not node.op_type.endswith("_TRT"))
        for branch in (each.g for each in node.attribute if each.name.endswith("_branch")):
            counts |= not _counted_values(branch.node, counted, functions).isdisjoint(out.name for out in branch.output)
        if function := functions.get((node.domain, node.op_type)):
            others = {key: each for key, each in functions.items() if each is not function}
            counts |= not _counted_values(function.node, set(), others).isdisjoint(function.output)
        if counts or not counted.isdisjoint(node.input):
            counted.update(filter(None, node.output))
    return counted
