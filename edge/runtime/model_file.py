"""Reads a model file, in ONNX's format or ONNX Runtime's, into a `ModelProto`, and finds things at any depth of one."""

import functools
import importlib
import importlib.machinery
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from edge.errors import LoadError
from edge.repository.folders import is_ort
from edge.runtime.ort_format import read_ort


def read_model_file(path: Path) -> Any:
    """External weights are not read. Raises LoadError."""
    from google.protobuf.message import DecodeError

    model = onnx_schema().ModelProto()
    try:
        if is_ort(path):
            read_ort(path.read_bytes(), model)
        else:
            model.ParseFromString(path.read_bytes())
    except (DecodeError, ValueError):
        model.Clear()
    if not model.graph.output:
        kind = "ORT" if is_ort(path) else "ONNX"
        raise LoadError(f"{path.name} is not a whole {kind} model: it is cut short, corrupt or in another format")
    return model


@functools.cache
def onnx_schema() -> Any:
    """ONNX's protobuf classes alone. The rest of that package would add a quarter to a worker's start."""
    package = importlib.util.find_spec("onnx")
    folders = package and package.submodule_search_locations
    spec = importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", folders) if folders else None
    if spec is None or spec.loader is None:
        return importlib.import_module("onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def all_nodes(model: Any) -> Iterator[Any]:
    """Those of the graph, of its subgraphs and of the model's functions."""
    for owner in (model.graph, *model.functions):
        yield from _with_inner_nodes(owner.node)


def _with_inner_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _with_inner_nodes(attribute.g.node)


def weight_locations(model: Any) -> list[Any]:
    """For each tensor that is kept in another file, the entry whose `value` names that file."""
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    tensors = [attribute.t for attribute in attributes if attribute.HasField("t")]
    for each in (model.graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))):
        tensors += each.initializer
        tensors += [part for sparse in each.sparse_initializer for part in (sparse.values, sparse.indices)]
    return [
        entry
        for tensor in tensors
        if tensor.data_location == tensor.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    ]
