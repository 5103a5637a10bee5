"""Reads from a model file what a session cannot tell: exact shapes, weight files, and whether rows are independent."""

import json
import sys
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from msgspec import Struct
from msgspec.structs import replace

from edge.core.errors import LoadError, quoted
from edge.core.inference import GraphTraits
from edge.core.spec import ModelSpec
from edge.core.tensors import Datatype, Signature, TensorSpec
from edge.runtime.load.rewrites import rewrite
from edge.runtime.load.traits import OVERRIDABLE_IR_VERSION, read_traits
from edge.runtime.model_file import onnx_schema, read_model_file, weight_locations

#: By `TensorProto.DataType`.
_DATATYPES: dict[int, Datatype] = {
    1: "FP32", 2: "UINT8", 3: "INT8", 4: "UINT16", 5: "INT16", 6: "INT32", 7: "INT64", 8: "BYTES", 9: "BOOL",
    10: "FP16", 11: "FP64", 12: "UINT32", 13: "UINT64", 16: "BF16",
}  # fmt: skip


class Graph(Struct, frozen=True):
    signature: Signature
    #: Outputs that no protocol can carry, each with the reason. A config may leave them out.
    unservable: dict[str, str]
    #: Relative to the model file's folder.
    weight_files: tuple[str, ...]
    #: Why a row's answer may depend on its batch-mates. Empty when the graph proves that it cannot.
    row_mixing: str
    #: The model to run in place of the file, where it had to be rewritten.
    rewritten: bytes | None
    traits: GraphTraits


def read_graph(path: Path, spec: ModelSpec | None = None) -> Graph:
    """With a `spec`, it is the graph as that model runs it."""
    # Here, because a worker that is told its model's facts seldom reads the graph.
    from edge.runtime.load.repairs import apply_repairs
    from edge.runtime.load.row_analysis import analyse_rows, rowless_outputs

    model = read_model_file(path)
    graph = model.graph
    features, classes, is_changed = rewrite(model)
    if spec and (moved_axes := spec.settings.moved_axes):
        from edge.runtime.load.batch_axes import put_batch_axes_first

        put_batch_axes_first(model, moved_axes)
        is_changed = True

    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    inputs, first_axes = [], set()
    for value in graph.input:
        if value.name in weights and model.ir_version < OVERRIDABLE_IR_VERSION:
            continue
        optional = value.name in weights or value.type.HasField("optional_type")
        value_type = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
        if not (problem := _unservable(value_type)):
            inputs.append(_tensor_spec(value.name, value_type, features.get(value.name), optional=optional))
        elif not optional:
            raise LoadError(f"input {quoted(value.name)} {problem}")
        if not optional:
            axes = value_type.tensor_type.shape.dim
            first_axes.add((axes[0].dim_param or (value.name,)) if axes and axes[0].dim_value <= 0 else None)

    problems = {value.name: _unservable(value.type) for value in graph.output}
    servable = {value.name: value.type for value in graph.output if not problems[value.name]}
    outputs = tuple(_tensor_spec(name, value_type, classes.get(name)) for name, value_type in servable.items())
    declared = Signature(tuple(inputs), outputs, len(first_axes) == 1 and None not in first_axes)
    findings = analyse_rows(model, declared, bool(spec and spec.shares_scalars))
    traits = read_traits(model)
    rowless = (
        rowless_outputs(model, declared, has_shaping_node=bool(traits.shaping_node)) if findings.row_mixing else ()
    )
    is_repaired = apply_repairs(model, findings.repairs)
    return Graph(
        replace(declared, outputs=findings.outputs, rowless_outputs=rowless),
        unservable={name: problem for name, problem in problems.items() if problem},
        weight_files=_weight_files(model),
        row_mixing=findings.row_mixing,
        rewritten=model.SerializeToString() if is_changed or is_repaired else None,
        traits=traits,
    )


def print_weight_files(graph: str) -> NoReturn:
    """A child process of the front, which parses no graph itself. Prints `weight_files` as a JSON list."""
    try:
        names = read_graph(Path(graph)).weight_files
    except LoadError:
        names = ()  # Its worker will report the same fault.
    print(json.dumps(names))
    sys.exit(0)


def _unservable(value_type: Any) -> str:
    kind = value_type.WhichOneof("value")
    if kind != "tensor_type":
        return f"is of type {(kind or 'unknown').removesuffix('_type')}, and only tensors can be served"
    code = value_type.tensor_type.elem_type
    if code not in _DATATYPES:
        known = onnx_schema().TensorProto.DataType
        return f"has the datatype {known.Name(code) if code in known.values() else code}, which cannot be served"
    return ""


def _tensor_spec(
    name: str, value_type: Any, classes: tuple[str | int, ...] | None, *, optional: bool = False
) -> TensorSpec:
    tensor = value_type.tensor_type
    shape = tuple(max(axis.dim_value, -1) if axis.HasField("dim_value") else -1 for axis in tensor.shape.dim)
    datatype = _DATATYPES[tensor.elem_type]
    return TensorSpec(name, datatype, shape if tensor.HasField("shape") else None, optional, classes)


def _weight_files(model: Any) -> tuple[str, ...]:
    locations = {PurePosixPath(entry.value) for entry in weight_locations(model)}
    for location in locations:
        if location.is_absolute() or ".." in location.parts:
            raise LoadError(f"the weight file {quoted(location.name)} lies outside the model's folder")
    return tuple(sorted(map(str, locations)))
