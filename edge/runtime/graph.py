"""Reads from an ONNX file what a session cannot tell: exact shapes, weight files, and whether rows are independent.

It also rewrites the maps and sequences of scikit-learn's converter as tensors, which are all that the protocols carry.
"""

import importlib
import importlib.machinery
import importlib.util
from collections.abc import Iterable, Iterator
from copy import copy
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from edge.errors import LoadError, quoted
from edge.inference import GraphTraits
from edge.runtime.output_rows import outputs_without_rows
from edge.runtime.traits import OVERRIDABLE_IR_VERSION, read_traits
from edge.tensors import Datatype, Signature, TensorSpec

#: By `TensorProto.DataType`.
_DATATYPES: dict[int, Datatype] = {
    1: "FP32", 2: "UINT8", 3: "INT8", 4: "UINT16", 5: "INT16", 6: "INT32", 7: "INT64", 8: "BYTES", 9: "BOOL",
    10: "FP16", 11: "FP64", 12: "UINT32", 13: "UINT64", 16: "BF16",
}  # fmt: skip
_INT64 = 7
_REWRITE_OPSET = 13


class Graph(Struct, frozen=True):
    signature: Signature
    #: Outputs that no protocol can carry, each with the reason. A config may leave them out.
    unservable: dict[str, str]
    #: Relative to the model file's folder.
    weight_files: tuple[str, ...]
    #: Why a row's answer may depend on its batch-mates. Empty when the graph proves that it cannot.
    row_mixing: str
    #: The model to run in place of the file, where a map or a sequence was made tensors.
    rewritten: bytes | None
    traits: GraphTraits


def read_graph(path: Path) -> Graph:
    from google.protobuf.message import DecodeError

    # Here, because a worker that is told its model's facts seldom reads the graph.
    from edge.runtime.row_analysis import analyse_rows

    schema = _import_schema()
    try:
        model = schema.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        model = None
    if model is None or not model.graph.output:
        raise LoadError(f"{path.name} is not a whole ONNX model: it is cut short, corrupt or in another format")
    graph = model.graph
    features, classes, unpacked = _undo_dict_vectorizers(graph), _undo_zipmaps(graph), _unpack_sequences(graph)
    is_rewritten = bool(features or classes or unpacked)
    # A converter leaves out the default domain where it used none of its operators, but the rewrites do use them.
    if is_rewritten and not any(each.domain in ("", "ai.onnx") for each in model.opset_import):
        model.opset_import.add(domain="", version=_REWRITE_OPSET)

    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    inputs, first_axes = [], set()
    for value in graph.input:
        if value.name in weights and model.ir_version < OVERRIDABLE_IR_VERSION:
            continue
        optional = value.name in weights or value.type.HasField("optional_type")
        value_type = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
        if not (problem := _unservable(schema, value_type)):
            inputs.append(_tensor_spec(value.name, value_type, optional=optional, classes=features.get(value.name)))
        elif not optional:
            raise LoadError(f"input {quoted(value.name)} {problem}")
        if not optional:
            axes = value_type.tensor_type.shape.dim
            first_axes.add((axes[0].dim_param or (value.name,)) if axes and axes[0].dim_value <= 0 else None)

    problems = {value.name: _unservable(schema, value.type) for value in graph.output}
    outputs = {
        value.name: _tensor_spec(value.name, value.type, classes=classes.get(value.name))
        for value in graph.output
        if not problems[value.name]
    }
    nodes = list(_all_nodes([*graph.node, *(node for function in model.functions for node in function.node)]))
    declared = Signature(tuple(inputs), tuple(outputs.values()), len(first_axes) == 1 and None not in first_axes)
    findings = analyse_rows(model, declared)
    return Graph(
        replace(declared, outputs=findings.outputs, rowless_outputs=outputs_without_rows(graph)),
        unservable={name: problem for name, problem in problems.items() if problem},
        weight_files=_weight_files(graph, nodes),
        row_mixing=findings.row_mixing,
        rewritten=model.SerializeToString() if is_rewritten else None,
        traits=read_traits(model),
    )


def _import_schema() -> Any:
    """ONNX's protobuf classes alone. The rest of that package would add a quarter to a worker's start."""
    package = importlib.util.find_spec("onnx")
    folders = package and package.submodule_search_locations
    spec = importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", folders) if folders else None
    if spec is None or spec.loader is None:
        return importlib.import_module("onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _unservable(schema: Any, value_type: Any) -> str:
    kind = value_type.WhichOneof("value")
    if kind != "tensor_type":
        return f"is of type {(kind or 'unknown').removesuffix('_type')}, and only tensors can be served"
    code = value_type.tensor_type.elem_type
    if code not in _DATATYPES:
        known = schema.TensorProto.DataType
        return f"has the datatype {known.Name(code) if code in known.values() else code}, which cannot be served"
    return ""


def _tensor_spec(
    name: str, value_type: Any, *, optional: bool = False, classes: tuple[str | int, ...] | None = None
) -> TensorSpec:
    tensor = value_type.tensor_type
    shape = tuple(max(axis.dim_value, -1) if axis.HasField("dim_value") else -1 for axis in tensor.shape.dim)
    return TensorSpec(
        name, _DATATYPES[tensor.elem_type], shape if tensor.HasField("shape") else None, optional, classes
    )


def _undo_zipmaps(graph: Any) -> dict[str, tuple[str | int, ...]]:
    """Makes each list of {class: probability} maps the tensor that it was built from, and gives the classes."""
    classes: dict[str, tuple[str | int, ...]] = {}
    for output in graph.output:
        if not output.type.sequence_type.elem_type.HasField("map_type"):
            continue
        node, chain = _origin(graph, output.name)
        if node is None or node.op_type != "ZipMap":
            continue
        classes[output.name] = labels = _labels(node)
        element = output.type.sequence_type.elem_type.map_type.value_type.tensor_type.elem_type or 1
        node.op_type, node.domain = "Cast", ""
        del node.attribute[:]
        node.attribute.add(name="to", i=element, type="INT")
        for value in [value for value in graph.value_info if value.name in chain]:
            graph.value_info.remove(value)
        output.type.tensor_type.elem_type = element
        output.type.tensor_type.shape.dim.add()
        output.type.tensor_type.shape.dim.add(dim_value=len(labels))
    return classes


def _undo_dict_vectorizers(graph: Any) -> dict[str, tuple[str | int, ...]]:
    """Makes each {feature: value} input a tensor with a column for each feature, and gives the features."""
    features: dict[str, tuple[str | int, ...]] = {}
    for value in graph.input:
        readers = [node for node in graph.node if value.name in node.input] if value.type.HasField("map_type") else []
        if not readers or any(node.op_type != "DictVectorizer" for node in readers):
            continue
        features[value.name] = columns = tuple(dict.fromkeys(label for node in readers for label in _labels(node)))
        places = {label: place for place, label in enumerate(columns)}
        for node in readers:
            wanted = [places[label] for label in _labels(node)]
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
            if wanted != list(range(len(columns))):
                name = _unused_name(graph, f"{node.output[0]}_columns")
                graph.initializer.add(name=name, data_type=_INT64, dims=[len(wanted)], int64_data=wanted)
                node.op_type = "Gather"
                node.input.append(name)
                node.attribute.add(name="axis", i=1, type="INT")
        element = value.type.map_type.value_type.tensor_type.elem_type
        value.type.tensor_type.elem_type = element
        value.type.tensor_type.shape.dim.add()
        value.type.tensor_type.shape.dim.add(dim_value=len(columns))
        # These describe the one row that a map made.
        del graph.value_info[:]
    return features


def _unpack_sequences(graph: Any) -> bool:
    """Makes each list of tensors with a fixed length into outputs `name_0`, `name_1` and so on."""
    outputs, unpacked = [], False
    for output in graph.output:
        element = output.type.sequence_type.elem_type.tensor_type.elem_type
        node = _origin(graph, output.name)[0] if element else None
        # A name that is not UTF-8 comes as bytes, and cannot be written back.
        if node is None or node.op_type != "SequenceConstruct" or bytes in map(type, node.input):
            outputs.append(copy(output))
            continue
        unpacked = True
        for index, item in enumerate(node.input):
            outputs.append(part := type(output)(name=_unused_name(graph, f"{output.name}_{index}")))
            part.type.tensor_type.elem_type = element
            graph.node.add(op_type="Identity", input=[item], output=[part.name])
    if unpacked:
        del graph.output[:]
        graph.output.extend(outputs)
    return unpacked


def _origin(graph: Any, name: str) -> tuple[Any, list[str]]:
    """The node that makes a value, seen through any Identity nodes, and the names that the value has on its way."""
    producers = {output: node for node in graph.node for output in node.output}
    chain = [name]
    while (node := producers.pop(chain[-1], None)) is not None and node.op_type == "Identity" and node.input:
        chain.append(node.input[0])
    return node, chain


def _labels(node: Any) -> tuple[str | int, ...]:
    labels = [label for each in node.attribute for label in (*each.strings, *each.ints)]
    return tuple(label.decode(errors="replace") if isinstance(label, bytes) else label for label in labels)


def _unused_name(graph: Any, wanted: str) -> str:
    taken = {name for node in graph.node for name in node.output}
    taken.update(each.name for each in (*graph.input, *graph.initializer))
    while wanted in taken:
        wanted += "_"
    return wanted


def _all_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_nodes(attribute.g.node)


def _weight_files(graph: Any, nodes: list[Any]) -> tuple[str, ...]:
    attributes = [attribute for node in nodes for attribute in node.attribute]
    tensors = [attribute.t for attribute in attributes if attribute.HasField("t")]
    for each in (graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))):
        tensors += each.initializer
        tensors += [part for sparse in each.sparse_initializer for part in (sparse.values, sparse.indices)]
    locations = {
        PurePosixPath(entry.value)
        for tensor in tensors
        if tensor.data_location == tensor.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    }
    for location in locations:
        if location.is_absolute() or ".." in location.parts:
            raise LoadError(f"the weight file {quoted(location.name)} lies outside the model's folder")
    return tuple(sorted(map(str, locations)))
