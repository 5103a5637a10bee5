"""Proves from an ONNX graph that a request's answer is the same in a batch as alone.

It follows the batch axis and the batch size from the inputs to the outputs, with one rule for each operator. `values`
says what is tracked, `operators` holds the table of rules, and `walk` applies them. A graph that cannot be followed
counts as one that mixes rows. The proof covers runs that succeed: the requests of a batch that fails are run apart.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from edge.core.errors import quoted
from edge.core.tensors import Signature, TensorSpec
from edge.runtime.load.row_analysis.kernels import Repair
from edge.runtime.load.row_analysis.sizes import unknown
from edge.runtime.load.row_analysis.values import ROWS, Axis, Items, Rows, Value, tensor
from edge.runtime.load.row_analysis.walk import Blamed, Walk

#: Operators for which the values of an input decide the size of the output.
_COUNTING = ("Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique")


class Findings(Struct, frozen=True):
    #: Why an answer may depend on the other requests of a batch. Empty when it is proved that none can.
    row_mixing: str
    #: The signature's, with the shapes that they really have. Converters declare wrong ones, and runtimes let them.
    outputs: tuple[TensorSpec, ...]
    #: What must be changed in the graph for the proof to hold. Empty when there is no proof.
    repairs: Sequence[Repair] = ()


def analyse_rows(model: Any, signature: Signature, shares_scalars: bool = False) -> Findings:
    """`model` is a `ModelProto`. An optional input counts as left out, since a request that gives one runs alone."""
    specs = {spec.name: spec for spec in signature.inputs}
    required: dict[str, Value] = {}
    defaulted: dict[str, Value] = {}
    for declared in model.graph.input:
        value_type, spec = declared.type, specs.get(declared.name)
        if value_type.HasField("optional_type"):
            value_type = value_type.optional_type.elem_type
            required[declared.name] = Value(None, mark=Items(()))
        if spec and spec.shape and spec.shape[0] == -1:
            (defaulted if spec.optional else required)[spec.name] = _rows(value_type.tensor_type.shape.dim)
        elif spec and not spec.optional and spec.shape == () and shares_scalars:
            required[spec.name] = Value(())
        elif spec and not spec.optional:
            return Findings(f"input {quoted(spec.name)} has no dynamic first axis in the graph", signature.outputs)
    walk = Walk(model)
    found = walk.outputs(required)
    reason, repairs = _first_reason(signature, walk, found), walk.repairs
    # A config can require an optional input, which is then batched like the others.
    if defaulted and not reason:
        walk = Walk(model)
        reason = _first_reason(signature, walk, walk.outputs(required | defaulted))
        repairs += walk.repairs
    repairs = [] if reason else repairs
    # An optional input may change the shapes.
    if any(spec.optional for spec in signature.inputs):
        return Findings(reason, signature.outputs, repairs)
    varying = {axis for value in required.values() for axis in value.shape or () if not isinstance(axis, int)}
    return Findings(reason, tuple(_corrected(spec, found[spec.name], varying) for spec in signature.outputs), repairs)


def rowless_outputs(model: Any, signature: Signature, *, has_shaping_node: bool) -> tuple[str, ...]:
    """The outputs whose first axis counts something other than the request's rows, such as detections.

    It follows the shapes of one request that runs alone, so it holds for a graph that mixes rows too. What an output
    declares is no evidence: exporters write down whatever their sample input gave. `has_shaping_node` says that the
    values of an input decide some shape in the graph.
    """
    specs = {spec.name: spec for spec in signature.inputs}
    alone: dict[str, Value] = {}
    rows = unknown()
    for declared in model.graph.input:
        spec = specs.get(declared.name)
        if declared.type.HasField("optional_type"):
            alone[declared.name] = Value(None)
        elif spec and not spec.optional and spec.shape:
            _, *inner = _rows(declared.type.tensor_type.shape.dim).axes
            alone[spec.name] = tensor([rows if spec.shape[0] == -1 else spec.shape[0], *inner])
        elif spec and not spec.optional:
            alone[spec.name] = Value(spec.shape)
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


def _rows(declared: Iterable[Any]) -> Value:
    """An input. Axes of different inputs are equal where they have the same name."""
    seen: Counter[str] = Counter()
    shape: list[Axis] = [ROWS]
    for axis in list(declared)[1:]:
        # Some exporters give every dynamic axis one name.
        seen[name := str(axis.dim_param)] += 1
        if axis.HasField("dim_value") and axis.dim_value >= 0:
            shape.append(axis.dim_value)
        else:
            shape.append(unknown(name, seen[name]) if name.isidentifier() else unknown())
    return tensor(shape)


def _first_reason(signature: Signature, walk: Walk, found: dict[str, Value | Blamed]) -> str:
    if walk.first_failure:
        return str(walk.first_failure)
    for spec in signature.outputs:
        value = found[spec.name]
        if isinstance(value, Blamed):
            return str(value)
        if value.mark is not None:
            return f"output {quoted(spec.name)} {value.complaint}"
        if value.shape is None or value.shape[:1] != (ROWS,):
            return f"output {quoted(spec.name)} does not have one row for each input row"
    return ""


def _corrected(spec: TensorSpec, value: Value | Blamed, varying: Container[Axis]) -> TensorSpec:
    """Changes only what is left out or contradicted. `varying` holds the axes whose lengths a request chooses."""
    if isinstance(value, Blamed) or value.shape is None:
        return spec
    if spec.shape is None or len(value.shape) != len(spec.shape):
        return replace(spec, shape=tuple(axis if isinstance(axis, int) else -1 for axis in value.shape))
    shape = list(spec.shape)
    for index, axis in enumerate(value.shape):
        if isinstance(axis, Rows) or axis in varying:
            shape[index] = -1
        elif isinstance(axis, int) and shape[index] != -1:
            shape[index] = axis
    return replace(spec, shape=tuple(shape))
