"""Reads a YAML mapping into plain values, without YAML's silent surprises."""

import re
from pathlib import Path
from typing import Any

import yaml

from edge.core.errors import LoadError, quoted
from edge.repository.text_file import encoding_error, read_bytes, with_plain_line_ends

_TAG = "tag:yaml.org,2002:"
_PLAIN_KINDS = ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value", "merge")
# Aliases let a few lines stand for any number of values.
_MOST_VALUES = 200_000
# These name a version, and 1.10 is not 1.1.
_TEXT_KEYS = ("defaultVersion", "shadow")


class _Refused(Exception):
    """Valid YAML that is not taken. The message follows the file's label."""

    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


class _Loader(yaml.SafeLoader):
    """Keys are text and appear once. Numbers are decimal: YAML 1.1 would read 010 as 8 and 1:30 as 90."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._count = 0
        #: How many values each finished node stands for.
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        is_alias, before = self.check_event(yaml.AliasEvent), self._count
        node: Any = super().compose_node(parent, index)
        self._count += self._sizes.get(node, _MOST_VALUES) if is_alias else 1
        self._sizes[node] = self._count - before
        if self._count > _MOST_VALUES:
            raise _Refused(node, f"more than {_MOST_VALUES} values")
        if (kind := node.tag.removeprefix(_TAG)) not in _PLAIN_KINDS:
            raise _Refused(node, f"the tag {quoted(kind)} is not supported")
        if isinstance(node, yaml.MappingNode):
            _check_keys(node, is_root=parent is None)
        return node  # type: ignore[no-any-return]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return {key.value: self.construct_object(child) for key, child in node.value}

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node.tag.removeprefix(_TAG), node.value)
        return super().construct_object(node, deep=True)


def read_mapping(path: Path, label: str) -> dict[str, Any]:
    """Raises LoadError, whose message begins with `label`."""
    try:
        return _parse(_read_text(path, label), label)
    except _Refused as error:
        raise LoadError(f"{label}, {error}") from None
    except RecursionError:
        raise LoadError(f"{label}: nested too deeply") from None


def _read_text(path: Path, label: str) -> str:
    """The file as PyYAML decodes it, from UTF-8 or marked UTF-16, with `\\n` line ends and no byte-order mark."""
    raw = read_bytes(path, label)
    try:
        text = yaml.reader.Reader(raw).buffer
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode" and error.character:
            raise LoadError(f"{label}: holds the control character U+{error.character:04X}; remove it") from None
        raise encoding_error(raw, error.position, label) from None
    return with_plain_line_ends(text.removesuffix("\0").lstrip("\ufeff"))


def _parse(text: str, label: str) -> dict[str, Any]:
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


def _document(text: str, label: str) -> dict[str, Any]:
    roots: list[Any] = [node for node in yaml.compose_all(text, _Loader) if node.tag != _TAG + "null"]
    if len(roots) > 1:
        raise _Refused(roots[1], "a second document; remove the '---' line")
    if roots and not isinstance(roots[0], yaml.MappingNode):
        came = quoted(roots[0].value) if isinstance(roots[0], yaml.ScalarNode) else "a list"
        raise LoadError(f"{label}: expected lines of the form 'key: value' (note the space), got {came}")
    for key, child in roots[0].value if roots else ():
        if key.value in _TEXT_KEYS and child.tag in (_TAG + "int", _TAG + "float"):
            child.tag = _TAG + "str"
    return _Loader("").construct_mapping(roots[0]) if roots else {}


def _check_keys(node: yaml.MappingNode, *, is_root: bool) -> None:
    lines: dict[str, int] = {}
    for key, child in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _Refused(key, "a key must be plain text")
        if key.value in lines and key.tag != _TAG + "merge":
            raise _Refused(key, f"{quoted(key.value)} is also set on line {lines[key.value]}; keep one")
        if is_root and child.tag == _TAG + "null" and not child.value:
            raise _Refused(key, f"{quoted(key.value)} has no value; give it one, or remove the line")
        lines[key.value] = key.start_mark.line + 1


def _syntax_error(error: yaml.YAMLError, text: str, label: str) -> LoadError:
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        if error.context_mark and "simple key" in (error.context or ""):
            mark = error.context_mark
        line = text.split("\n")[mark.line : mark.line + 1]
        near = f", in {quoted(line[0])}" if line and line[0] else ""
        return LoadError(f"{label}, line {mark.line + 1}: not valid YAML: {error.problem}{near}")
    return LoadError(f"{label}: not valid YAML: {str(error).splitlines()[0]}")


def _scalar(kind: str, text: str) -> object:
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
