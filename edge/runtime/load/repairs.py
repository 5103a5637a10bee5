"""Rewrites the nodes that the row analysis names, so that a row's answer is the same at any place in a batch.

Answers that were right stay as they are. Every operator that is added has a CUDA kernel.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from typing import Any

from edge.runtime.load.row_analysis.kernels import Repair
from edge.runtime.load.row_analysis.nodes import read_tensor
from edge.runtime.model_file import FP16, FP32, FP64, INT64, all_nodes, onnx_schema, subgraphs

_ITEM_BYTES = {FP16: 2, FP32: 4, FP64: 8}


def apply_repairs(model: Any, repairs: Sequence[Repair]) -> bool:
    """Changes a `ModelProto` in place. False if it needed no change after all."""
    if not repairs:
        return False
    nodes = list(all_nodes(model.graph, *model.functions))
    graphs = [model.graph, *subgraphs(nodes)]
    uses = _Uses(nodes, graphs)
    wanted = {id(each.proto): each for each in repairs if not uses.starts_softmax(each.proto)}
    for graph in reversed(graphs) if wanted else ():
        for index, node in reversed(list(enumerate(graph.node))):
            if repair := wanted.get(id(node)):
                chain = _Chain(uses.names, node.output[0])
                _REWRITES[repair.kind](chain, copy(node), repair)
                chain.nodes[-1].output[0] = node.output[0]
                del graph.node[index]
                for offset, added in enumerate(chain.nodes):
                    graph.node.insert(index + offset, added)
    return bool(wanted)


class _Chain:
    """The nodes that take the place of one. The last gives its output."""

    def __init__(self, taken: set[str], stem: str) -> None:
        self.nodes: list[Any] = []
        self._taken, self._stem = taken, stem

    def new_name(self) -> str:
        name = f"{self._stem}_{len(self.nodes)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def append(self, node: Any) -> str:
        node.output[:] = [name := self.new_name()]
        self.nodes.append(node)
        return name

    def add(self, operator: str, *operands: str, **attributes: int) -> str:
        listed = [{"name": name, "type": "INT", "i": value} for name, value in attributes.items()]
        return self.append(onnx_schema().NodeProto(op_type=operator, input=operands, attribute=listed))

    def constant(self, **tensor: Any) -> str:
        name = self.add("Constant")
        self.nodes[-1].attribute.add(name="value", type="TENSOR", t=tensor)
        return name

    def integers(self, *values: int) -> str:
        return self.constant(data_type=INT64, dims=[len(values)], int64_data=values)


def _spread_nan(chain: _Chain, node: Any, repair: Repair) -> None:
    """The extreme of values with a NaN among them becomes NaN, as in numpy and PyTorch.

    A sum of magnitudes is NaN only then. Adding zero otherwise also settles a tie between 0 and -0.
    """
    total = copy(node)
    total.op_type, total.name = "ReduceL1", ""
    extreme, magnitude = chain.append(node), chain.append(total)
    zero = chain.constant(data_type=repair.datatype, raw_data=bytes(_ITEM_BYTES[repair.datatype]))
    chain.add("Add", extreme, chain.add("Where", chain.add("IsNaN", magnitude), magnitude, zero))


def _pick_extreme(chain: _Chain, node: Any, repair: Repair) -> None:
    """TopK orders INT64 rightly. It leaves the reduction one value along each axis, and so nothing to compare."""
    for axis in repair.axes:
        one, is_largest = chain.integers(1), int(node.op_type == "ReduceMax")
        node.input[0] = chain.add("TopK", node.input[0], one, axis=axis, largest=is_largest)
        chain.nodes[-1].output.append(chain.new_name())
    chain.append(node)


def _compare(chain: _Chain, node: Any, repair: Repair) -> None:
    """Max, Min and Clip of INT64 become Greater and Less, which order it rightly."""
    result, *others = node.input
    for position, other in enumerate(others):
        if other:
            is_floor = node.op_type == "Max" or (node.op_type == "Clip" and position == 0)
            result = chain.add("Where", chain.add("Greater" if is_floor else "Less", other, result), other, result)


def _resize_as_image(chain: _Chain, node: Any, repair: Repair) -> None:
    """A signal is resized as an image of height 1, whose rows and channels ONNX Runtime keeps apart."""
    has_sizes = len(node.input) > 3 and bool(node.input[3])
    one = chain.integers(1) if has_sizes else chain.constant(data_type=FP32, dims=[1], float_data=[1])
    joined = chain.add("Concat", node.input[3 if has_sizes else 2], one, axis=0)
    target, height = chain.add("Gather", joined, chain.integers(0, 1, 3, 2)), chain.integers(2)
    node.input[:] = [chain.add("Unsqueeze", node.input[0], height), "", *[""] * has_sizes, target]
    chain.add("Squeeze", chain.append(node), height)


_REWRITES = {
    "spread_nan": _spread_nan, "pick_extreme": _pick_extreme, "compare": _compare, "resize_as_image": _resize_as_image,
}  # fmt: skip


class _Uses:
    """A model's tensor names, and what reads each."""

    def __init__(self, nodes: list[Any], graphs: list[Any]) -> None:
        self.names = {name for node in nodes for name in (*node.input, *node.output)}
        self.names.update(each.name for graph in graphs for each in (*graph.input, *graph.initializer))
        self._outputs = {value.name for graph in graphs for value in graph.output}
        self._constants = {tensor.name: tensor for tensor in graphs[0].initializer}
        self._readers = defaultdict(list)
        for node in nodes:
            for name in node.input:
                self._readers[name].append(node)
        for node in graphs[0].node:
            if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
                self._constants[node.output[0]] = node.attribute[0].t

    def starts_softmax(self, node: Any) -> bool:
        """In `e = exp(x - max(x)); e / sum(e)` a NaN reaches every result anyway, and runtimes fuse the pattern."""
        shifted = self._only_readers(node, "Sub")
        if node.op_type != "ReduceMax" or not shifted or shifted[0].input != [node.input[0], node.output[0]]:
            return False
        powers = self._only_readers(shifted[0], "Exp")
        if not powers or not (readers := self._only_readers(powers[0], "Div", "ReduceSum")):
            return False
        quotient, total = readers
        axes = self._kept_axes(node)
        is_normalised = quotient.input == [powers[0].output[0], total.output[0]]
        return is_normalised and bool(axes) and axes == self._kept_axes(total)

    def _only_readers(self, node: Any, *operators: str) -> list[Any]:
        """Empty unless just these, in alphabetical order, use the node's output."""
        readers = sorted(self._readers[node.output[0]], key=lambda each: each.op_type)
        is_only = tuple(each.op_type for each in readers) == operators and node.output[0] not in self._outputs
        return readers if is_only else []

    def _kept_axes(self, node: Any) -> tuple[object, ...]:
        """Those of a reduction that keeps its rank. Empty if it does not, or if they cannot be told."""
        attributes = {each.name: each for each in node.attribute}
        if "keepdims" in attributes and not attributes["keepdims"].i:
            return ()
        if len(node.input) > 1 and node.input[1] in self._constants:
            return read_tensor(self._constants[node.input[1]]).elements or ()
        return tuple(attributes["axes"].ints) if "axes" in attributes else ()
