"""Reads a YAML mapping into plain values, without YAML's silent surprises."""

import re
from pathlib import Path
from typing import Any

import yaml

from edge.core.errors import LoadError, quoted
from edge.repository.text_file import encoding_error, read_bytes, with_plain_line_ends

_TAG = "tag:yaml.org,2002:"
# Aliases let a few lines stand for any number of values.
_MOST_VALUES = 200_000


def read_mapping(path: Path, label: str) -> dict[str, Any]:
    try:
        root = _parse(read_yaml_text(path, label), label)
        if root is None or root.tag == _TAG + "null":
            return {}
        if not isinstance(root, yaml.MappingNode):
            came = quoted(root.value) if isinstance(root, yaml.ScalarNode) else "a list"
            raise LoadError(f"{label}: expected lines of the form 'key: value' (note the space), got {came}")
        return _Values(root, label).mapping(root)
    except RecursionError:
        raise LoadError(f"{label}: nested too deeply") from None


def read_yaml_text(path: Path, label: str) -> str:
    """The file as PyYAML decodes it, from UTF-8 or marked UTF-16, with `\\n` line ends and no byte-order mark."""
    raw = read_bytes(path, label)
    try:
        text = yaml.reader.Reader(raw).buffer
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode" and error.character:
            raise LoadError(f"{label}: holds the control character U+{error.character:04X}; remove it") from None
        raise encoding_error(raw, error.position, label) from None
    return with_plain_line_ends(text.removesuffix("\0").lstrip("\ufeff"))


def _parse(text: str, label: str) -> yaml.Node | None:
    try:
        return _document(text, label)
    except yaml.YAMLError as error:
        if found := re.search("[\u00a0\u202f\u3000]", text):
            line = text.count("\n", 0, found.start()) + 1
            hint = f"line {line} has a no-break or wide space, which YAML does not count as one"
            raise LoadError(f"{_syntax_error(error, text, label)}; {hint}") from None
        if "\t" not in text:
            raise _syntax_error(error, text, label) from None
    # YAML forbids tabs, but their meaning is only in doubt where they are mixed with spaces.
    if {" ", "\t"} <= set("".join(re.findall(r"^[ \t]+(?=[^\s#])", text, re.MULTILINE))):
        raise LoadError(f"{label}: indented with both tabs and spaces; use spaces only")
    return _parse(text.expandtabs(4), label)


def _document(text: str, label: str) -> yaml.Node | None:
    documents: list[yaml.Node] = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.tag != _TAG + "null"]
    if len(documents) > 1:
        raise LoadError(f"{label}, line {documents[1].start_mark.line + 1}: a second document; remove the '---' line")
    return documents[0] if documents else None


def _syntax_error(error: yaml.YAMLError, text: str, label: str) -> LoadError:
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        if error.context_mark and "simple key" in (error.context or ""):
            mark = error.context_mark
        line = text.split("\n")[mark.line : mark.line + 1]
        near = f", in {quoted(line[0])}" if line and line[0] else ""
        return LoadError(f"{label}, line {mark.line + 1}: not valid YAML: {error.problem}{near}")
    return LoadError(f"{label}: not valid YAML: {str(error).splitlines()[0]}")


class _Values:
    def __init__(self, root: yaml.Node, label: str) -> None:
        self._root = root
        self._label = label
        self._count = 0

    def mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be plain text")
            if key.tag == _TAG + "merge":
                for part in child.value if isinstance(child, yaml.SequenceNode) else [child]:
                    if not isinstance(part, yaml.MappingNode):
                        raise self._error(key, "'<<' takes a mapping")
                    merged = self._value(part) | merged
            elif key.value in lines:
                raise self._error(key, f"{quoted(key.value)} is also set on line {lines[key.value]}; keep one")
            elif child.tag == _TAG + "null" and not child.value and node is self._root:
                raise self._error(key, f"{quoted(key.value)} has no value; give it one, or remove the line")
            else:
                lines[key.value] = key.start_mark.line + 1
                values[key.value] = self._value(child)
        return merged | values

    def _value(self, node: yaml.Node) -> Any:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise self._error(node, f"more than {_MOST_VALUES} values")
        kind = node.tag.removeprefix(_TAG)
        if kind not in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value"):
            raise self._error(node, f"the tag {quoted(kind)} is not supported")
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(child) for child in node.value]
        return _scalar(kind, node.value)

    def _error(self, node: yaml.Node, problem: str) -> LoadError:
        return LoadError(f"{self._label}, line {node.start_mark.line + 1}: {problem}")


def _scalar(kind: str, text: str) -> object:
    """Numbers are decimal: YAML 1.1 would read 010 as 8 and 1:30 as 90."""
    try:
        if kind == "int":
            return int(text, 16 if "0x" in text else 10)
        if kind == "float":
            return float(text.lower().replace(".inf", "inf").replace(".nan", "nan"))
    except ValueError:
        return text
    if kind == "bool":
        return text.lower() in ("true", "yes", "on")
    return None if kind == "null" else text
