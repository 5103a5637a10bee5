"""Compiled code reads some Structs by position."""

import ctypes
import pkgutil
import re
from pathlib import Path

import pytest

import edge

TEXT = "".join(path.read_text() for path in sorted(Path(edge.__path__[0]).rglob("*slots.pxd")))
DECLARED = re.findall(r"ctypedef class ([\w.]+) .*\n((?: +cdef object .*\n)+)", TEXT)


@pytest.mark.parametrize(("name", "lines"), DECLARED, ids=[name for name, _ in DECLARED])
def test_each_field_is_where_it_is_declared(name, lines):
    kind = pkgutil.resolve_name(name)
    value = kind(*(object() for _ in kind.__struct_fields__))
    slots = (ctypes.c_void_p * len(kind.__struct_fields__)).from_address(id(value) + object.__basicsize__)
    places = re.findall(r'(\w+) "at\[(\d+)\]"', lines)
    assert places
    assert {field: slots[int(index)] for field, index in places} == {f: id(getattr(value, f)) for f, _ in places}
