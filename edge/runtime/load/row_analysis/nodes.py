"""One node as its rule sees it: operands, attributes and constants, read from the protobuf only when asked for."""

import struct
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, TypeVar

from msgspec import Struct

from edge.runtime.load.row_analysis.sizes import Size, is_natural, total, unknown
from edge.runtime.load.row_analysis.values import ACROSS_ROWS, MOST_ELEMENTS, UNKNOWN_FORM, Element, Unproved, Value
from edge.runtime.model_file import FP32

#: By `TensorProto.DataType`: the `struct` code of raw data, and the field that is used otherwise.
_STORAGE = {1: ("f", "float_data"), 6: ("i", "int32_data"), 7: ("q", "int64_data"), 9: ("?", "int32_data")}
#: Only the scales of a Resize matter among floats.
_MOST_FLOATS = 8
#: Positions in a sequence of fixed length, which exporters store as a constant.
_MOST_INDICES = 4096
#: By `AttributeProto.AttributeType`.
_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints", 8: "strings", 11: "sparse_tensor"}


class Node(Struct):
    """A node with what is known of its operands. One that is left out is None."""

    proto: Any
    #: With its domain in front, unless that is the default one.
    operator: str
    operands: list[Value | None]
    #: Of the default domain.
    opset: int
    #: The attributes of the function call that this node is inside.
    arguments: Mapping[str, Any]

    def __getitem__(self, position: int) -> Value:
        if (value := self.optional(position)) is None:
            raise Unproved(UNKNOWN_FORM)
        return value

    def optional(self, position: int) -> Value | None:
        return self.operands[position] if position < len(self.operands) else None

    def given(self, start: int = 0) -> list[Value]:
        return [value for value in self.operands[start:] if value is not None]

    def given_at(self, *positions: int) -> list[Value]:
        return [value for value in map(self.optional, positions) if value is not None]

    def attributes(self) -> dict[str, Any]:
        found = {
            each.name: self.arguments.get(each.ref_attr_name) if each.ref_attr_name else each
            for each in self.proto.attribute
        }
        return {name: each for name, each in found.items() if each is not None}

    def attribute(self, name: str, default: Any = None) -> Any:
        for each in self.proto.attribute:
            if each.name == name:
                found = self.arguments.get(each.ref_attr_name) if each.ref_attr_name else each
                return default if found is None else getattr(found, _FIELDS[found.type])
        return default

    def require_shared(self, *positions: int) -> None:
        """For weights and settings, which the operator applies to every row."""
        if any(value.batch_axis is not None for value in self.given_at(*positions)):
            raise Unproved(ACROSS_ROWS)

    def require_shared_from(self, start: int) -> None:
        self.require_shared(*range(start, len(self.operands)))

    def require_unset(self, *attributes: str) -> None:
        """For switches that select a form of the operator which its rule does not cover."""
        if any(map(self.attribute, attributes)):
            raise Unproved(UNKNOWN_FORM)

    def setting(self, position: int, name: str = "") -> Sequence[Element] | None:
        """A list that is an operand, or an attribute in older opsets. None if it is neither."""
        if (value := self.optional(position)) is None:
            found = self.attribute(name)
            return None if found is None else [found] if isinstance(found, int) else list(found)
        if value.batch_axis is not None:
            raise Unproved("takes its settings from the rows of a batch")
        if (elements := elements_of(value)) is None:
            raise Unproved(UNKNOWN_FORM)
        return elements

    def sizes(self, position: int, name: str = "") -> list[Size]:
        found = self.setting(position, name) or ()
        return [unknown(signed=True) if isinstance(each, float) else each for each in found]

    def integers(self, position: int, name: str = "") -> list[int]:
        found = self.setting(position, name) or ()
        known = [each for each in found if isinstance(each, int)]
        if len(known) < len(found):
            raise Unproved(UNKNOWN_FORM)
        return known


#: Gives a node's outputs, or as many of the first as can be proved. Raises Unproved.
Rule = Callable[[Node], Value | list[Value]]
_Entry = TypeVar("_Entry")


def for_each(names: str, entry: _Entry, domain: str = "") -> dict[str, _Entry]:
    return {f"{domain}.{name}" if domain else name: entry for name in names.split()}


def place(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise Unproved(UNKNOWN_FORM)
    return axis % rank


def elements_of(value: Value) -> tuple[Element, ...] | None:
    """Those of a small shared tensor, with unknowns for any that cannot be told."""
    if value.elements is not None or not value.is_shared or value.shape is None:
        return value.elements
    lengths = [axis for axis in value.shape if isinstance(axis, int)]
    if len(lengths) < len(value.shape) or prod(lengths) > MOST_ELEMENTS:
        return None
    return tuple(unknown(signed=value.below is None) for _ in range(prod(lengths)))


def bound_of(value: Value) -> Size | None:
    """What all elements stay below, if none is negative."""
    if value.mark is not None or not value.elements:
        return value.below
    sizes = [each for each in value.elements if not isinstance(each, float) and is_natural(each)]
    if len(sizes) < len(value.elements):
        return None
    integers = [each for each in sizes if isinstance(each, int)]
    return max(integers) + 1 if len(integers) == len(sizes) else total([*sizes, 1])


def read_tensor(proto: Any) -> Value:
    shape = tuple(proto.dims)
    count, datatype = prod(shape), proto.data_type
    if count > (_MOST_FLOATS if datatype == FP32 else _MOST_INDICES) or datatype not in _STORAGE:
        return Value(shape)
    code, field = _STORAGE[datatype]
    raw = proto.raw_data
    whole = raw and len(raw) == count * struct.calcsize(code)
    elements = struct.unpack(f"<{count}{code}", raw) if whole else tuple(getattr(proto, field))
    # The data may be in another file.
    if len(elements) != count:
        return Value(shape)
    if count > MOST_ELEMENTS:
        return Value(shape, below=max(elements) + 1 if min(elements) >= 0 else None)
    return Value(shape, None, elements)
