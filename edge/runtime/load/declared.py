"""Checks what a model's settings say of its tensors against the graph: `config.pbtxt`, `padding`, `columns`."""

from math import prod

from msgspec.structs import replace

from edge.core.axes import moved_shape
from edge.core.errors import BadRequest, LoadError, quoted
from edge.core.padding import element_bytes
from edge.core.spec import DeclaredTensor, ModelSpec, Padding
from edge.core.tensors import Signature, TensorSpec, named_tensor
from edge.runtime.load.graph import Graph
from edge.runtime.load.stateful import with_sequence_tensors


def served_signature(graph: Graph, spec: ModelSpec) -> Signature:
    if axes := spec.settings.moved_axes:
        spec = replace(spec, inputs=_rows_first(spec.inputs, axes), outputs=_rows_first(spec.outputs, axes))
    declared_outputs = {tensor.name for tensor in spec.outputs}
    for name, problem in graph.unservable.items():
        if name in declared_outputs or not declared_outputs:
            raise LoadError(f"output {quoted(name)} {problem}")
    inputs = graph.signature.inputs
    if spec.inputs:
        declared = tuple(_overlay("input", tensor, inputs) for tensor in spec.inputs)
        names = {tensor.name for tensor in declared}
        inputs = declared + tuple(tensor for tensor in inputs if tensor.name not in names and not tensor.optional)
    outputs = tuple(_overlay("output", tensor, graph.signature.outputs) for tensor in spec.outputs)

    required = [tensor for tensor in inputs if not tensor.optional]
    dynamic = bool(required) and all(tensor.shape and tensor.shape[0] == -1 for tensor in required)
    # The graph's word covers only its own required inputs, in its own shapes.
    as_in_graph = len(required) == sum(not tensor.optional for tensor in graph.signature.inputs) and all(
        tensor.reshape is None for tensor in spec.inputs
    )
    shares_rows = dynamic and (bool(spec.declared_batch_size) or (graph.signature.shares_rows and as_in_graph))
    served = replace(graph.signature, inputs=inputs, outputs=outputs or graph.signature.outputs)
    if spec.sequencing:
        served = with_sequence_tensors(served, graph.signature, spec, spec.sequencing)
    if spec.settings.columns:
        _check_columns(inputs, spec.settings.columns)
    return replace(served, shares_rows=shares_rows, denies_batch_axis=spec.declared_batch_size == 0)


def _check_columns(inputs: tuple[TensorSpec, ...], columns: tuple[str, ...]) -> None:
    from edge.wire.tables.columns import Table

    try:
        Table(inputs, columns)
    except BadRequest as error:
        raise LoadError(str(error)) from None


def _rows_first(tensors: tuple[DeclaredTensor, ...], axes: dict[str, int]) -> tuple[DeclaredTensor, ...]:
    for tensor in tensors:
        if tensor.name in axes and (tensor.reshape is not None or len(tensor.shape) <= axes[tensor.name]):
            raise LoadError(f"batchAxis: config.pbtxt gives {quoted(tensor.name)} a reshape, or too few dims")
    return tuple(
        replace(each, shape=moved_shape(each.shape, axes[each.name], 0)) if each.name in axes else each
        for each in tensors
    )


def check_padding(padding: Padding, signature: Signature) -> None:
    for name, rule in padding.inputs.items():
        spec = _paddable("input", name, rule.axis, signature.inputs)
        try:
            element_bytes(spec.datatype, rule.value)
        except ValueError as error:
            raise LoadError(f"padding: input {quoted(name)}: {error}") from None
    for name, output_rule in padding.outputs.items():
        _paddable("output", name, output_rule.axis, signature.outputs)


def _paddable(role: str, name: str, axis: int, specs: tuple[TensorSpec, ...]) -> TensorSpec:
    subject = f"padding: {role} {quoted(name)}"
    spec = named_tensor(subject, role, name, specs)
    if spec.datatype == "BYTES":
        raise LoadError(f"{subject} is BYTES, and only numbers can be padded")
    if spec.shape is not None and spec.shape[axis : axis + 1] != (-1,):
        raise LoadError(f"{subject} has shape {list(spec.shape)}, in which axis {axis} is not one of any size")
    return spec


def _overlay(role: str, declared: DeclaredTensor, candidates: tuple[TensorSpec, ...]) -> TensorSpec:
    subject = f"config.pbtxt: {role} {quoted(declared.name)}"
    actual = named_tensor(subject, role, declared.name, candidates)
    if declared.datatype != actual.datatype:
        raise LoadError(f"{subject} is declared as {declared.datatype}, but the model has {actual.datatype}")
    if declared.optional and not actual.optional:
        raise LoadError(f"{subject} is declared optional, but the model has no default for it")

    inner = declared.shape if declared.reshape is None else declared.reshape
    wraps_scalar = actual.shape == () and set(inner) == {1}
    if actual.shape is not None and not wraps_scalar:
        pairs = list(zip(inner, actual.shape, strict=False))
        if len(inner) != len(actual.shape) or any(-1 not in pair and pair[0] != pair[1] for pair in pairs):
            raise LoadError(f"{subject} is declared with shape {list(inner)}, but the model has {list(actual.shape)}")
    shape = declared.shape
    if declared.reshape is not None:
        if shape.count(-1) == inner.count(-1) and prod(shape) != prod(inner):
            raise LoadError(f"{subject} cannot be reshaped between {list(shape)} and {list(inner)}")
    elif actual.shape:
        shape = tuple(map(max, shape, actual.shape))
    # The label file was read against `dims`, which may leave open what the graph fixes.
    is_uncounted = declared.labels and declared.shape[-1:] == (-1,) and shape[-1] != -1
    if is_uncounted and (count := len(declared.labels or ())) not in (shape[-1], abs(prod(shape))):
        raise LoadError(f"{subject} has {count} labels for the model's shape {list(shape)}; give each class one line")
    classes = declared.labels or actual.classes
    return replace(actual, shape=shape, optional=declared.optional, classes=classes, wraps_scalar=wraps_scalar)
