"""Finds the outputs whose first axis counts something other than the request's rows, such as detections."""

from typing import Any

#: Operators for which the values of an input decide the size of the output.
_COUNTING = ("Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique")


def outputs_without_rows(graph: Any) -> tuple[str, ...]:
    """For a `GraphProto`. Exporters name axes carelessly, so a name of its own is no proof against an axis."""
    weights = {tensor.name for tensor in graph.initializer}
    shapes = [value.type.tensor_type.shape.dim for value in graph.input if value.name not in weights]
    batch_names = {axis.dim_param for shape in shapes for axis in shape[:1]} - {""}
    inner_names = {axis.dim_param for shape in shapes for axis in shape[1:]} - {""}
    doubtful = {}
    for value in graph.output:
        axes = value.type.tensor_type.shape.dim
        if not axes or (axes[0].dim_value <= 0 and axes[0].dim_param not in batch_names):
            doubtful[value.name] = axes[0].dim_param if axes else ""
    counted = _counted_values(graph, set()) if doubtful else set()
    return tuple(name for name, axis in doubtful.items() if name in counted or axis in inner_names)


def _counted_values(graph: Any, counted: set[str]) -> set[str]:
    """Adds the values that come from a counting operator. ONNX keeps nodes in the order in which they run."""
    for node in graph.node:
        branches = [each.g for each in node.attribute if each.name.endswith("_branch")] if node.op_type == "If" else []
        from_branch = any(_counted_values(each, counted) & {value.name for value in each.output} for each in branches)
        if from_branch or node.op_type in _COUNTING or "NMS" in node.op_type or not counted.isdisjoint(node.input):
            counted.update(filter(None, node.output))
    return counted
