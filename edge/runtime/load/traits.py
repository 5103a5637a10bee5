"""Follows a graph's inputs through its operators, to find index bounds and shapes that depend on values."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from edge.core.inference import GraphTraits
from edge.runtime.model_file import BF16, FP16, INDEX_TYPES, names_read, subgraphs

#: By `TensorProto.DataType`.
_INTEGER_TYPES, _HALF_TYPES = (2, 3, 4, 5, 6, 7, 12, 13), {BF16: "bf16", FP16: "fp16"}
#: Before this IR version every weight is listed as an input, and none can be overridden.
OVERRIDABLE_IR_VERSION = 4

#: These give every value of their first input, and no other.
_REARRANGING = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"})
#: These give a tensor of their first input's shape.
_SAME_SHAPE = frozenset({"Identity", "Cast", "DequantizeLinear"})
#: The fused operator's inputs that are ids, each with the input that is its table.
_EMBEDDING_LOOKUPS = {0: 2, 1: 4, 8: 3}

_KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_EVERY = range(32)
#: The inputs of each operator whose values, and not only shapes, decide the shape of what it gives.
_SHAPING_INPUTS: dict[str, Iterable[int]] = {
    **dict.fromkeys(("NonZero", "Unique", "ConstantOfShape", "If", "ImageDecoder", "Tokenizer", "StringSplit",
                     "StringNormalizer", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "ExpandDims", "Tile", "TopK", "Compress", "Squeeze", "Unsqueeze", "Split",
                     "OneHot", "Upsample", "CenterCropPad", "AffineGrid", "RemovePadding", "SplitToSequence",
                     "SequenceAt", "SequenceErase", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp",
                     "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"), (1,)),
    **dict.fromkeys(("Range", "NonMaxSuppression", "MelWeightMatrix", "BeamSearch", "GreedySearch", "Sampling",
                     "WhisperBeamSearch", "BifurcationDetector"), _EVERY),
    "Slice": (1, 2, 3, 4), "Resize": (1, 2, 3), "Pad": (1, 3), "Col2Im": (1, 2), "DFT": (1, 2), "STFT": (1, 3),
    "MaxUnpool": (2,), "SequenceInsert": (2,), "ConvTransposeWithDynamicPads": (2,), "CropAndResize": (3,),
}  # fmt: skip
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def read_traits(model: Any) -> GraphTraits:
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    overridable = model.ir_version >= OVERRIDABLE_IR_VERSION
    inputs = [value for value in graph.input if overridable or value.name not in weights]
    functions = {(function.domain, function.name): function for function in model.functions}
    types = {tensor.data_type for tensor in graph.initializer}
    return GraphTraits(
        index_ranges=_index_ranges(graph, inputs),
        shaping_node=next(_shaping_nodes(graph.node, {value.name for value in inputs}, functions), ""),
        precision=next((name for code, name in _HALF_TYPES.items() if code in types), "fp32"),
    )


def _shaping_nodes(nodes: Iterable[Any], varying: set[str], functions: dict[tuple[str, str], Any]) -> Iterator[str]:
    """`varying` names the tensors whose values can differ between two requests of one shape. It grows on the way."""
    for node in nodes:
        varies = [name in varying for name in node.input]
        if function := functions.get((node.domain, node.op_type)):
            inner = {name for name, is_varying in zip(function.input, varies, strict=False) if is_varying}
            others = {key: each for key, each in functions.items() if each is not function}
            yield from _shaping_nodes(function.node, inner, others)
            varying.update(name for name, own in zip(node.output, function.output, strict=False) if own in inner)
            continue
        if node.op_type == "Loop" or node.domain not in _KNOWN_DOMAINS:
            yield node.op_type
        if any(varies[index] for index in _SHAPING_INPUTS.get(node.op_type, ()) if index < len(varies)):
            yield node.op_type
        for body in subgraphs([node]):
            varying.update(value.name for value in body.input)
            yield from _shaping_nodes(body.node, varying, functions)
            varies += [value.name in varying for value in body.output]
        if node.op_type.startswith(_RANDOM) or (any(varies) and node.op_type not in ("Shape", "Size")):
            varying.update(filter(None, node.output))


def _index_ranges(graph: Any, inputs: list[Any]) -> dict[str, tuple[int, int]]:
    """Only the main graph's nodes count, since a branch may be there to keep a bad index from its table."""
    overridable = {value.name for value in inputs}
    tables = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer if tensor.name not in overridable}
    #: For each tensor, the inputs whose every value it holds.
    carried: defaultdict[str, set[str]] = defaultdict(set)
    carried |= {value.name: {value.name} for value in inputs if value.type.tensor_type.elem_type in _INTEGER_TYPES}
    ranges: dict[str, tuple[int, int]] = {}
    for node in needed_nodes(graph) if carried else ():
        kind, attributes = node.op_type, {attribute.name: attribute for attribute in node.attribute}
        if node.domain not in _KNOWN_DOMAINS:
            continue
        if kind == "Constant" and "value" in attributes:
            tables[node.output[0]] = tuple(attributes["value"].t.dims)
        elif kind in _SAME_SHAPE and node.input[0] in tables:
            tables[node.output[0]] = tables[node.input[0]]
        elif kind in _REARRANGING or (kind == "Cast" and attributes["to"].i in INDEX_TYPES):
            carried[node.output[0]] = carried[node.input[0]]
        elif kind == "Concat":
            carried[node.output[0]] = set().union(*(carried[name] for name in node.input))
        for indices, least, greatest in _lookups(node, attributes, tables):
            for name in carried[indices]:
                known = ranges.get(name, (least, greatest))
                ranges[name] = (max(least, known[0]), min(greatest, known[1]))
    return ranges


def _lookups(node: Any, attributes: dict[str, Any], tables: dict[str, Any]) -> Iterator[tuple[str, int, int]]:
    """The tensors that a node uses as indices into a constant, each with its least and greatest legal value."""
    if node.op_type in ("Gather", "GatherElements", "GatherBlockQuantized") and (shape := tables.get(node.input[0])):
        axis = next((attributes[key].i for key in ("axis", "gather_axis") if key in attributes), 0)
        if -len(shape) <= axis < len(shape):
            yield node.input[1], -shape[axis], shape[axis] - 1
    elif node.op_type == "EmbedLayerNormalization":
        for ids, table in _EMBEDDING_LOOKUPS.items():
            if max(ids, table) < len(node.input) and (shape := tables.get(node.input[table])):
                yield node.input[ids], 0, shape[0] - 1


def needed_nodes(graph: Any) -> list[Any]:
    """Those that an output depends on, in order."""
    wanted, needed = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            needed.append(node)
            wanted.update(names_read(node))
    return needed[::-1]
