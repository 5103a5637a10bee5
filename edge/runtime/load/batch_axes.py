"""Rewrites a graph so that the tensors in `batchAxis` cross its boundary with their batch axis first.

All that follows, from the row analysis to the slots, then knows only one kind of batch.
"""

from collections.abc import Mapping
from copy import copy
from typing import Any

from edge.core.axes import moved_shape
from edge.core.errors import LoadError, quoted
from edge.runtime.model_file import all_nodes, sort_nodes, subgraphs


def put_batch_axes_first(model: Any, axes: Mapping[str, int]) -> None:
    """Changes a `ModelProto` in place. Raises LoadError."""
    graph = model.graph
    inputs, outputs = ({value.name: value for value in values} for values in (graph.input, graph.output))
    weights = {tensor.name for tensor in graph.initializer}
    for name, axis in axes.items():
        subject = f"batchAxis: {quoted(name)}"
        if (value := inputs.get(name, outputs.get(name))) is None:
            known = ", ".join(map(quoted, [*inputs, *outputs][:20]))
            raise LoadError(f"{subject} is not in the model, whose inputs and outputs are {known}")
        if name in weights or (name in inputs and name in outputs):
            raise LoadError(f"{subject} is a weight, or both an input and an output, so its axes cannot be moved")
        dims = value.type.tensor_type.shape.dim
        if axis >= len(dims):
            raise LoadError(f"{subject} has {len(dims)} declared axes, so no axis {axis}; they count from 0")
        if name in inputs and dims[axis].dim_value > 0:
            raise LoadError(f"{subject} has the fixed size {dims[axis].dim_value} on axis {axis}; axes count from 0")
        own_order, inner = tuple(range(len(dims))), _rename(graph, name)
        rows_first = moved_shape(own_order, axis, 0)
        moved_dims = [copy(dims[index]) for index in rows_first]
        del dims[:]
        dims.extend(moved_dims)
        node = graph.node.add(op_type="Transpose")
        node.input.append(name if name in inputs else inner)
        node.output.append(inner if name in inputs else name)
        node.attribute.add(
            name="perm", type="INTS", ints=moved_shape(own_order, 0, axis) if name in inputs else rows_first
        )
    sort_nodes(graph)


def _rename(graph: Any, name: str) -> str:
    """Gives a tensor a new name everywhere but among the graph's own inputs and outputs."""
    nodes = list(all_nodes(graph))
    taken, inner = {output for node in nodes for output in node.output}, f"{name}_as_exported"
    while inner in taken:
        inner += "_"
    for node in nodes:
        for names in (node.input, node.output):
            if name in names:
                names[:] = [inner if each == name else each for each in names]
    bodies = subgraphs(nodes)
    for values in (graph.value_info, *(each for body in bodies for each in (body.input, body.output, body.value_info))):
        for value in values:
            if value.name == name:
                value.name = inner
    return inner
