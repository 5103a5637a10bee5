"""Changes to a graph that let it be served, and leave its answers as they are.

The maps and sequences of scikit-learn's converter become tensors, which are all that the protocols carry. A text
operator gets a locale that this machine has.
"""

import locale
import os
import re
from collections.abc import Mapping
from copy import copy
from pathlib import PurePosixPath
from typing import Any

from edge.runtime.model_file import FP32, INT64, all_nodes, onnx_schema, weight_locations

_REWRITE_OPSET = 13
#: ONNX Runtime's default, which slim images lack, and the one that they have.
_DEFAULT_LOCALE, _NEUTRAL_LOCALE = b"en_US.UTF-8", b"C.UTF-8"
#: Languages that pair I with a dotless i. All others change case as the neutral locale does.
_OWN_CASE_RULES = re.compile(rb"(tr|az|crh|ku|tt)(?![a-z])", re.IGNORECASE)
#: For each tensor that was a map, the map's keys in the order of the tensor's columns.
Columns = dict[str, tuple[str | int, ...]]


def rewrite(model: Any) -> tuple[Columns, Columns, bool]:
    """Changes a `ModelProto` in place. Gives the inputs' columns, the outputs', and whether anything changed."""
    graph = model.graph
    features, classes, unpacked = _undo_dict_vectorizers(graph), _undo_zipmaps(graph), _unpack_sequences(graph)
    has_new_nodes = bool(features or classes or unpacked)
    # A converter leaves out the default domain where it used none of its operators, but the rewrites do use them.
    if has_new_nodes and not any(each.domain in ("", "ai.onnx") for each in model.opset_import):
        model.opset_import.add(domain="", version=_REWRITE_OPSET)
    return features, classes, _replace_missing_locales(model) or has_new_nodes


def move_weights(content: bytes, places: Mapping[str, str]) -> bytes:
    """A serialised model, with other names for its weight files."""
    model = onnx_schema().ModelProto.FromString(content)
    for entry in weight_locations(model):
        entry.value = places[str(PurePosixPath(entry.value))]
    return bytes(model.SerializeToString())


def _replace_missing_locales(model: Any) -> bool:
    is_changed = False
    for node in all_nodes(model.graph, *model.functions):
        if node.op_type != "StringNormalizer":
            continue
        given = next((each for each in node.attribute if each.name == "locale"), None)
        name = _DEFAULT_LOCALE if given is None else given.s
        if not _OWN_CASE_RULES.match(name) and not _has_locale(name) and _has_locale(_NEUTRAL_LOCALE):
            (given or node.attribute.add(name="locale", type="STRING")).s = _NEUTRAL_LOCALE
            is_changed = True
    return is_changed


def _has_locale(name: bytes) -> bool:
    before = locale.setlocale(locale.LC_CTYPE)
    try:
        locale.setlocale(locale.LC_CTYPE, os.fsdecode(name))
    except (locale.Error, ValueError):
        return False
    locale.setlocale(locale.LC_CTYPE, before)
    return True


def _undo_zipmaps(graph: Any) -> Columns:
    """Makes each list of {class: probability} maps the tensor that it was built from, and gives the classes."""
    classes: Columns = {}
    for output in graph.output:
        if not output.type.sequence_type.elem_type.HasField("map_type"):
            continue
        node, chain = _origin(graph, output.name)
        if node is None or node.op_type != "ZipMap":
            continue
        classes[output.name] = labels = _labels(node)
        element = output.type.sequence_type.elem_type.map_type.value_type.tensor_type.elem_type or FP32
        node.op_type, node.domain = "Cast", ""
        del node.attribute[:]
        node.attribute.add(name="to", i=element, type="INT")
        for value in [value for value in graph.value_info if value.name in chain]:
            graph.value_info.remove(value)
        _make_table(output, element, len(labels))
    return classes


def _undo_dict_vectorizers(graph: Any) -> Columns:
    """Makes each {feature: value} input a tensor with a column for each feature, and gives the features."""
    features: Columns = {}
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
                graph.initializer.add(name=name, data_type=INT64, dims=[len(wanted)], int64_data=wanted)
                node.op_type = "Gather"
                node.input.append(name)
                node.attribute.add(name="axis", i=1, type="INT")
        _make_table(value, value.type.map_type.value_type.tensor_type.elem_type, len(columns))
        # These describe the one row that a map made.
        del graph.value_info[:]
    return features


def _make_table(value: Any, datatype: int, columns: int) -> None:
    value.type.tensor_type.elem_type = datatype
    value.type.tensor_type.shape.dim.add()
    value.type.tensor_type.shape.dim.add(dim_value=columns)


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
