"""Turns cells of CSV into tensor data, and never guesses what a number means."""

import re
from collections.abc import Callable, Sequence

from edge._native import bare_json
from edge.core.errors import BadRequest, quoted
from edge.core.tensors import Datatype, pack_strings
from edge.wire.tables.columns import cell_error, without_position

#: The row and the column of the cell at an index.
Locate = Callable[[int], tuple[int, str]]

DECIMAL_MARKS = {"point": ".", "comma": ","}
_MARK_NAMES = {".": "point", ",": "comma"}
#: The decimal mark that goes with a delimiter wherever spreadsheets write that.
_USUAL_MARKS = {",": ".", ";": ","}
_WORDS = {
    **dict.fromkeys(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"), "null"),
    **dict.fromkeys(("inf", "+inf", "infinity"), "Infinity"),
    **dict.fromkeys(("-inf", "-infinity"), "-Infinity"),
    "true": "1",
    "false": "0",
}
_BOOLEANS = {"true": b"\1", "1": b"\1", "false": b"\0", "0": b"\0"}
_NUMBER = re.compile(r"(?:\+|([-\u2212]))?(?=[.,]?[0-9])0*+([0-9]*+)(?:[.,]([0-9]*+))?(e[-+]?[0-9]++)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+\u2212]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = re.compile(r"[-+\u2212]?[0-9]{1,3}([.,'\u2019\s][0-9]{2,3})++([.,][0-9]*)?")
# How a spreadsheet shortens a whole number of twelve digits or more.
_SHORTENED = re.compile(r"(?<![0-9.,])[0-9][.,][0-9]{1,5}E\+1[1-9]")


class CellReader:
    """Reads the cells of one file, all of whose numbers must have the same decimal mark."""

    def __init__(self, delimiter: str, decimal_mark: str = "") -> None:
        self._delimiter = delimiter
        self._mark = decimal_mark
        #: The first number with a mark: its row, its column and its text. None if the mark was given.
        self._first: tuple[int, str, str] | None = None
        self._is_certain = bool(decimal_mark)

    @property
    def decimal_mark(self) -> str:
        """That of the numbers so far, or else the usual one."""
        return self._mark or _USUAL_MARKS.get(self._delimiter, ".")

    def read(self, cells: Sequence[str], datatype: Datatype, locate: Locate) -> bytes:
        if datatype == "BYTES":
            return pack_strings(map(str.encode, cells))
        if datatype == "BOOL":
            return b"".join([_boolean(cell, index, locate) for index, cell in enumerate(cells)])
        text = "\n".join([cell or "null" for cell in cells])
        try:
            data = _parse(text.replace(",", ".").replace("\n", ","), datatype, len(cells))
        except ValueError:
            data = _parse_loosely(cells, datatype, locate)
        if "INT" in datatype and "E+" in text:
            for index, cell in enumerate(cells):
                if _SHORTENED.search(cell):
                    problem = f"a spreadsheet has rounded {quoted(cell)}; give the column a format with all its digits"
                    raise cell_error(*locate(index), problem)
        for mark in _MARK_NAMES:
            if mark in text and not (mark == self._mark and self._is_certain):
                self._note(mark, cells, locate)
        return data

    def finish(self) -> None:
        """Raises BadRequest if every mark in the file may as well have separated thousands."""
        if self._first and not self._is_certain:
            row, column, cell = self._first
            name = _MARK_NAMES[self._mark]
            raise cell_error(
                row,
                column,
                f"the {name} in {quoted(cell)} may mark decimals or thousands. Save numbers without separators of "
                f"thousands, or say that it marks decimals: `--decimal {name}`, or the type `text/csv; decimal={name}`",
            )

    def _note(self, mark: str, cells: Sequence[str], locate: Locate) -> None:
        marked = [(index, cell.strip()) for index, cell in enumerate(cells) if mark in cell]
        index, cell = marked[0]
        if not self._mark:
            self._mark, self._first = mark, (*locate(index), cell)
        elif mark != self._mark:
            other = f"the decimal mark is given as a {_MARK_NAMES[self._mark]}"
            if self._first:
                other = f"row {self._first[0]}, column {quoted(self._first[1])} has {quoted(self._first[2])}"
            problem = f"{quoted(cell)} has a {_MARK_NAMES[mark]}, but {other}"
            raise cell_error(*locate(index), f"{problem}; use one decimal mark, and no separator of thousands")
        is_usual = mark == _USUAL_MARKS.get(self._delimiter)
        self._is_certain = is_usual or not all(_MAY_BE_THOUSANDS.fullmatch(cell) for _, cell in marked)


def _parse(values: str, datatype: Datatype, count: int) -> bytes:
    """Numbers as JSON spells them, with commas between. Raises ValueError."""
    _, _, ((_, shape, data),) = bare_json.read(f"[{values}]".encode(), [("", datatype)], 0)
    if shape != (count,):
        raise ValueError("a cell holds more than a number")
    return data


def _parse_loosely(cells: Sequence[str], datatype: Datatype, locate: Locate) -> bytes:
    values = [_as_json(cell) for cell in cells]
    try:
        return _parse(",".join(values), datatype, len(values))
    except ValueError:
        for index, value in enumerate(values):
            try:
                _parse(value, datatype, 1)
            except ValueError as error:
                raise cell_error(*locate(index), _problem(cells[index], value, datatype, error)) from None
        raise


def _as_json(cell: str) -> str:
    """A number as people and programs write it, in JSON's spelling. Anything else gives what JSON refuses."""
    cell = cell.strip().lower()
    if not (found := _NUMBER.fullmatch(cell)):
        return _WORDS.get(cell, "?")
    minus, whole, fraction, exponent = found.groups("")
    return f"{minus and '-'}{whole or 0}.{fraction or 0}{exponent}"


def _problem(cell: str, value: str, datatype: Datatype, error: ValueError) -> str:
    if value == "null":
        return f"the value is missing, which {datatype} cannot hold"
    if value == "?":
        fix = "; save numbers without separators of thousands" if _GROUPED.fullmatch(cell.strip()) else ""
        return f"expected a number, found {quoted(cell, 40)}{fix}"
    expected = without_position(error).removeprefix("input '': ").partition(", found ")[0]
    return f"{expected}, found {quoted(cell, 40)}"


def _boolean(cell: str, index: int, locate: Locate) -> bytes:
    if (value := _BOOLEANS.get(cell.strip().lower())) is None:
        raise cell_error(*locate(index), f"expected true, false, 1 or 0, found {quoted(cell, 40)}")
    return value


def decimal_mark(name: str) -> str:
    """The character for "point" or "comma", and none for no name."""
    if name and name not in DECIMAL_MARKS:
        raise BadRequest(f"decimal: expected point or comma, found {quoted(name)}")
    return DECIMAL_MARKS.get(name, "")
