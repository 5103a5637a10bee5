"""Proves from an ONNX graph that a request's answer is the same in a batch as alone.

It follows the batch axis and the batch size from the inputs to the outputs, with one rule for each operator. `values`
says what is tracked, `operators` holds the table of rules, and `walk` applies them. A graph that cannot be followed
counts as one that mixes rows. The proof covers runs that succeed: the requests of a batch that fails are run apart.
"""

from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from edge.core.errors import quoted
from edge.core.tensors import Signature, TensorSpec
from edge.runtime.load.row_analysis.first_axes import outputs_without_rows
from edge.runtime.load.row_analysis.kernels import Repair
from edge.runtime.load.row_analysis.operators import complaint
from edge.runtime.load.row_analysis.sizes import unknown
from edge.runtime.load.row_analysis.values import ROWS, Axis, Items, Rows, Value, tensor
from edge.runtime.load.row_analysis.walk import Blamed, Walk


class Findings(Struct, frozen=True):
    #: Why an answer may depend on the other requests of a batch. Empty when it is proved that none can.
    row_mixing: str
    #: The signature's, with the shapes that they really have. Converters declare wrong ones, and runtimes let them.
    outputs: tuple[TensorSpec, ...]
    #: What must be changed in the graph for the proof to hold. Empty when there is no proof.
    repairs: tuple[Repair, ...] = ()


def analyse_rows(model: Any, signature: Signature) -> Findings:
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
        elif spec and not spec.optional:
            return Findings(f"input {quoted(spec.name)} has no dynamic first axis in the graph", signature.outputs)
    reason, found, repairs = _follow(model, signature, required)
    # A config can require an optional input, which is then batched like the others.
    if defaulted and not reason:
        reason, _, more = _follow(model, signature, required | defaulted)
        repairs += more
    repairs = () if reason else repairs
    # An optional input may change the shapes.
    if any(spec.optional for spec in signature.inputs):
        return Findings(reason, signature.outputs, repairs)
    varying = {axis for value in required.values() for axis in value.shape or () if not isinstance(axis, int)}
    return Findings(reason, tuple(_corrected(spec, found[spec.name], varying) for spec in signature.outputs), repairs)


def rowless_outputs(model: Any, signature: Signature, *, has_shaping_node: bool) -> tuple[str, ...]:
    """The outputs whose first axis is not the request's rows. A graph that is proved has none."""
    specs = {spec.name: spec for spec in signature.inputs}
    inputs: dict[str, Value] = {}
    for declared in model.graph.input:
        spec = specs.get(declared.name)
        if declared.type.HasField("optional_type"):
            inputs[declared.name] = Value(None)
        elif spec and not spec.optional and spec.shape:
            first, *inner = _rows(declared.type.tensor_type.shape.dim).axes
            inputs[spec.name] = tensor([first if spec.shape[0] == -1 else spec.shape[0], *inner])
        elif spec and not spec.optional:
            inputs[spec.name] = Value(spec.shape)
    return outputs_without_rows(model, inputs, has_shaping_node=has_shaping_node)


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


def _follow(
    model: Any, signature: Signature, inputs: dict[str, Value]
) -> tuple[str, dict[str, Value | Blamed], tuple[Repair, ...]]:
    walk = Walk(model)
    found = walk.outputs(inputs)
    return str(walk.first_failure or _first_reason(signature, found)), found, tuple(walk.repairs)


def _first_reason(signature: Signature, found: dict[str, Value | Blamed]) -> str:
    for spec in signature.outputs:
        value = found[spec.name]
        if isinstance(value, Blamed):
            return str(value)
        if value.mark is not None:
            return f"output {quoted(spec.name)} {complaint(value)}"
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
