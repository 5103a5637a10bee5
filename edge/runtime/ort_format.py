"""Reads the graph in a `.ort` file, ONNX Runtime's own format, into the ONNX messages that it was made from.

The file is a flatbuffer, and ONNX Runtime's package has the classes that read it. It holds the graph after
optimisation, so the operators may be fused ones.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import struct
import sys
from collections.abc import Iterator
from typing import Any

from edge.core.errors import LoadError

_PACKAGE = "ort_flatbuffers_py"
_IDENTIFIER = b"ORTM"
#: By `TypeInfoValue` and `DimensionValueType`.
_TENSOR, _SEQUENCE, _MAP = 1, 2, 3
_FIXED, _NAMED = 1, 2


def read_ort(content: bytes, model: Any) -> None:
    """Fills an empty `ModelProto`. Raises ValueError unless all of the graph can be read."""
    if content[4:8] != _IDENTIFIER:
        raise ValueError("no ORT file")
    try:
        stored = _reader("InferenceSession").GetRootAs(content, 0).Model()
        model.ir_version = stored.IrVersion()
        for each in _items(stored, "OpsetImport"):
            model.opset_import.add(domain=each.Domain(), version=each.Version())
        _graph(stored.Graph(), model.graph)
    # The readers check nothing, so a damaged offset ends in any of these.
    except (struct.error, AttributeError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError("a damaged ORT file") from error


def _reader(name: str) -> Any:
    """The class for a table. The package is loaded by its path, since those above it import PyTorch if they can."""
    if _PACKAGE not in sys.modules:
        runtime = importlib.util.find_spec("onnxruntime")
        roots = (runtime and runtime.submodule_search_locations) or ()
        folders = [os.path.join(root, "tools", "ort_format_model") for root in roots]
        if (spec := importlib.machinery.PathFinder.find_spec(_PACKAGE, folders)) is None:
            raise LoadError("this build of ONNX Runtime has no reader for .ort files; serve the .onnx file")
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return getattr(importlib.import_module(f"{_PACKAGE}.fbs.{name}"), name)


def _items(table: Any, field: str) -> Iterator[Any]:
    return map(getattr(table, field), range(getattr(table, f"{field}Length")()))


def _graph(stored: Any, graph: Any) -> None:
    graph.name = "graph"
    types = {each.Name(): each.Type() for each in _items(stored, "NodeArgs")}
    for field, values in (("Inputs", graph.input), ("Outputs", graph.output)):
        for name in _items(stored, field):
            value = values.add(name=name)
            if types[name] is not None:
                _type(types[name], value.type)
    for each in _items(stored, "Initializers"):
        _tensor(each, graph.initializer.add())
    for each in _items(stored, "SparseInitializers"):
        sparse = graph.sparse_initializer.add(dims=_items(each, "Dims"))
        _tensor(each.Values(), sparse.values)
        _tensor(each.Indices(), sparse.indices)
    for each in _items(stored, "Nodes"):
        node = graph.node.add(name=each.Name(), op_type=each.OpType(), domain=each.Domain())
        node.input.extend(_items(each, "Inputs"))
        node.output.extend(_items(each, "Outputs"))
        for attribute in _items(each, "Attributes"):
            _attribute(attribute, node.attribute.add(name=attribute.Name(), type=attribute.Type()))


def _attribute(stored: Any, attribute: Any) -> None:
    match attribute.type:
        case attribute.FLOAT:
            attribute.f = stored.F()
        case attribute.INT:
            attribute.i = stored.I()
        case attribute.STRING:
            attribute.s = stored.S()
        case attribute.TENSOR:
            _tensor(stored.T(), attribute.t)
        case attribute.GRAPH:
            _graph(stored.G(), attribute.g)
        case attribute.FLOATS:
            attribute.floats.extend(stored.FloatsAsNumpy().tolist() if stored.FloatsLength() else ())
        case attribute.INTS:
            attribute.ints.extend(stored.IntsAsNumpy().tolist() if stored.IntsLength() else ())
        case attribute.STRINGS:
            attribute.strings.extend(_items(stored, "Strings"))
        case attribute.TENSORS:
            for each in _items(stored, "Tensors"):
                _tensor(each, attribute.tensors.add())
        case _:
            raise ValueError("an attribute of a kind that ONNX Runtime does not write")


def _tensor(stored: Any, tensor: Any) -> None:
    tensor.name, tensor.data_type = stored.Name() or b"", stored.DataType()
    tensor.dims.extend(_items(stored, "Dims"))
    tensor.string_data.extend(_items(stored, "StringData"))
    if stored.RawDataLength():
        tensor.raw_data = stored.RawDataAsNumpy().tobytes()


def _type(stored: Any, value_type: Any) -> None:
    kind, union = stored.ValueType(), stored.Value()
    table = _reader({_TENSOR: "TensorTypeAndShape", _SEQUENCE: "SequenceType", _MAP: "MapType"}[kind])()
    table.Init(union.Bytes, union.Pos)
    if kind == _SEQUENCE:
        _type(table.ElemType(), value_type.sequence_type.elem_type)
    elif kind == _MAP:
        value_type.map_type.key_type = table.KeyType()
        _type(table.ValueType(), value_type.map_type.value_type)
    else:
        value_type.tensor_type.elem_type = table.ElemType()
        if table.Shape() is not None:
            _shape(table.Shape(), value_type.tensor_type.shape)


def _shape(stored: Any, shape: Any) -> None:
    # A scalar has a shape with no axes, and a tensor of unknown rank has none.
    shape.SetInParent()
    for each in _items(stored, "Dim"):
        axis, size = shape.dim.add(), each.Value()
        if size is not None and size.DimType() == _FIXED:
            axis.dim_value = size.DimValue()
        elif size is not None and size.DimType() == _NAMED:
            axis.dim_param = size.DimParam()
