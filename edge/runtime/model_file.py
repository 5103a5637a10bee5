"""Reads a model file, in ONNX's format or ONNX Runtime's, into a `ModelProto`, and finds things at any depth of one."""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
from collections.abc import Iterable, Iterator
from copy import copy
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from edge.core.errors import LoadError
from edge.repository.folders import is_ort
from edge.runtime.ort_format import read_ort

#: Numbers of `TensorProto.DataType`.
UNKNOWN, FP32, UINT8, INT32, INT64, BOOL, FP16, FP64, UINT32, BF16 = 0, 1, 2, 6, 7, 9, 10, 11, 12, 16
INDEX_TYPES = (INT32, INT64)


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
    sort_nodes(model.graph)
    return model


def names_read(node: Any) -> Iterator[str]:
    """Its inputs, and all that its subgraphs read."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from names_read(inner)


def sort_nodes(graph: Any) -> None:
    """Puts each node after those that it reads. ONNX demands that, but ONNX Runtime's own files do not keep to it."""
    for body in subgraphs(graph.node):
        sort_nodes(body)
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = [{makers[name] for name in names_read(node) if name in makers} for node in graph.node]
    if any(max(needed, default=-1) > index for index, needed in enumerate(needs)):
        # ONNX Runtime reports a cycle.
        with contextlib.suppress(CycleError):
            nodes = [copy(graph.node[index]) for index in TopologicalSorter(dict(enumerate(needs))).static_order()]
            del graph.node[:]
            graph.node.extend(nodes)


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


def subgraphs(nodes: Iterable[Any]) -> Iterator[Any]:
    return (attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g"))


def all_nodes(*owners: Any) -> Iterator[Any]:
    """Those of these graphs or functions, and of their subgraphs."""
    for owner in owners:
        for node in owner.node:
            yield node
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from all_nodes(attribute.g)


def weight_locations(model: Any) -> list[Any]:
    """For each tensor that is kept in another file, the entry whose `value` names that file."""
    nodes = list(all_nodes(model.graph, *model.functions))
    tensors = [attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t")]
    for each in (model.graph, *subgraphs(nodes)):
        tensors += each.initializer
        tensors += [part for sparse in each.sparse_initializer for part in (sparse.values, sparse.indices)]
    return [
        entry
        for tensor in tensors
        if tensor.data_location == tensor.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    ]
