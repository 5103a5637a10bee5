"""Lays the inputs and outputs that `config.pbtxt` declares over the graph's own."""

from math import prod

from msgspec.structs import replace

from edge.core.errors import LoadError, quoted
from edge.core.spec import DeclaredTensor, ModelSpec
from edge.core.tensors import Signature, TensorSpec
from edge.runtime.load.graph import Graph


def served_signature(graph: Graph, spec: ModelSpec) -> Signature:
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
    outputs = outputs or graph.signature.outputs
    return Signature(
        inputs,
        outputs,
        shares_rows,
        denies_batch_axis=spec.declared_batch_size == 0,
        rowless_outputs=graph.signature.rowless_outputs,
    )


def _overlay(role: str, declared: DeclaredTensor, candidates: tuple[TensorSpec, ...]) -> TensorSpec:
    subject = f"config.pbtxt: {role} {quoted(declared.name)}"
    actual = next((tensor for tensor in candidates if tensor.name == declared.name), None)
    if actual is None:
        names = ", ".join(quoted(tensor.name) for tensor in candidates[:20])
        raise LoadError(f"{subject} is not in the model, whose {role}s are {names}")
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
