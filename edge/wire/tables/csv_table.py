"""Reads CSV into a model's inputs, a block of rows at a time. Rows are numbered as a spreadsheet shows them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO

from msgspec import Struct

from edge.core.errors import BadRequest, quoted
from edge.core.tensors import Tensor
from edge.wire.pacing import give_way
from edge.wire.tables.columns import MAX_EXTRA_COLUMNS, Table, listed
from edge.wire.tables.csv_cells import CellReader

MAX_ROW_CHARACTERS = 1 << 18
_DELIMITERS = ",;\t|"
# A header is looked for this far down, below titles and notes.
_HEAD_LINES, _HEAD_CHARACTERS = 32, 4096
_PAUSE_EVERY_CHARACTERS, _PAUSE_EVERY_CELLS = 1 << 14, 1024
# What a line costs besides its text, as a count of characters.
_LINE_CHARACTERS = 32
_OPEN_QUOTE = re.compile(rf'(?:^|[{_DELIMITERS}]) ?"(?:[^"]|"")*+\Z')
_GAP = (
    "has only empty cells, so it may be a blank row or one whose values are all missing; "
    "delete it, or fill in a cell, such as an id or NA. `edge score` skips such rows"
)
_UNDECODED = re.compile("[\udc80-\udcff]")


class NoHeader(BadRequest):
    """No line names any column of the model, so the text may not be CSV at all."""


class Block(Struct, frozen=True):
    #: The number of each row.
    numbers: list[int]
    #: Their cells, as they came.
    rows: list[list[str]]
    tensors: list[Tensor]


class CsvTable:
    """A CSV file whose header has been read. It raises only BadRequest, and what reading the file does."""

    def __init__(self, file: IO[bytes], table: Table, *, encoding: str = "utf-8-sig", decimal_mark: str = "") -> None:
        self._text = io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
        self._table, self._encoding = table, encoding
        self._number = self._row_characters = self._read_characters = 0
        lines = self._lines()
        self.delimiter, self._is_spaced, head = self._find_header(lines)
        self._rows = self._numbered(chain(head, lines))
        self.header = next(self._rows)
        names = [name if table.find(name) else name.strip() for name in self.header]
        match = table.match(names)
        self._check_header(names, match.places, match.columns)
        positions = (
            index for _, index in sorted((place, index) for index, place in enumerate(match.places) if place >= 0)
        )
        #: Each input, with where its columns are in a row.
        self.inputs = [(each, list(islice(positions, len(each.columns)))) for each in match.inputs]
        # A header that is padded to line up shows that the cells are.
        self._is_padded = names != self.header
        self.cells = CellReader(self.delimiter, decimal_mark)

    def blocks(self, max_rows: int, max_characters: int, *, allows_gaps: bool) -> Iterator[Block]:
        """Every row that is not blank. The values can be trusted only once this has ended without an error.

        A gap is a row of empty cells above a row that has values. Skipping one that stands for missing values would
        shift the answers below it, so it is allowed only where each answer is written beside its row.
        """
        numbers: list[int] = []
        rows: list[list[str]] = []
        start, width, gap = self._read_characters, len(self.header), 0
        for row in self._rows:
            # In a table of one column, `""` is how a missing value is told from a blank line.
            if not "".join(row).strip() and not (width == 1 and row == [""]):
                if not (gap or allows_gaps) and max(len(row), 1) == width:
                    gap = self._number
                continue
            if gap:
                raise BadRequest(f"row {gap} {_GAP}")
            if len(row) != width:
                fix = f"; put quotes around a cell that holds {self.delimiter!r}" if len(row) > width else ""
                raise BadRequest(f"row {self._number} has {len(row)} cells, but the header has {width}{fix}")
            numbers.append(self._number)
            rows.append(row)
            if len(rows) == max_rows or self._read_characters - start >= max_characters:
                yield self._block(numbers, rows)
                numbers, rows, start = [], [], self._read_characters
        if rows:
            yield self._block(numbers, rows)
        self.cells.finish()

    def _block(self, numbers: list[int], rows: list[list[str]]) -> Block:
        tensors, unpaused = [], 0
        for each, positions in self.inputs:
            cells = [row[position] for row in rows for position in positions]
            if self._is_padded:
                cells = [cell.strip() for cell in cells]
            data = self.cells.read(cells, each.spec.datatype, partial(self._locate, numbers, positions))
            tensors.append(each.tensor(len(rows), data))
            if (unpaused := unpaused + len(cells) + 16) >= _PAUSE_EVERY_CELLS:
                unpaused = 0
                give_way()
        return Block(numbers, rows, tensors)

    def _locate(self, numbers: list[int], positions: list[int], index: int) -> tuple[int, str]:
        row, column = divmod(index, len(positions))
        return numbers[row], self.header[positions[column]].strip()

    def _lines(self) -> Iterator[str]:
        pause_at = _PAUSE_EVERY_CHARACTERS
        try:
            for number, line in enumerate(iter(partial(self._text.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
                if "\0" in line or (not line.isascii() and _UNDECODED.search(line)):
                    raise self._not_text(number, line)
                self._row_characters += len(line)
                if self._row_characters > MAX_ROW_CHARACTERS:
                    raise BadRequest(f"row {self._number + 1} is over {MAX_ROW_CHARACTERS} characters long")
                self._read_characters += len(line) + _LINE_CHARACTERS
                if self._read_characters > pause_at:
                    pause_at = self._read_characters + _PAUSE_EVERY_CHARACTERS
                    give_way()
                yield line
        except UnicodeError as error:
            raise BadRequest(f"the text is not {self._encoding}: {error}") from None

    def _not_text(self, number: int, line: str) -> BadRequest:
        wanted = self._encoding.removesuffix("-sig").upper()
        if line.startswith(("PK\3\4", "PAR1", "\x1f\udc8b")):
            return NoHeader('this is a workbook, an archive or Parquet, and not text; save it as "CSV UTF-8"')
        found = "has zero bytes, as UTF-16 does" if "\0" in line else f"is not {wanted}"
        kind = NoHeader if number == 1 else BadRequest
        return kind(f'line {number} {found}; save the file as "CSV UTF-8", or give `edge score` its --encoding')

    def _numbered(self, lines: Iterable[str]) -> Iterator[list[str]]:
        try:
            for row in csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self._is_spaced, strict=True):
                self._number += 1
                self._row_characters = 0
                yield row
        except csv.Error as error:
            raise BadRequest(f"row {self._number + 1}: {error}; look for a quote that is not closed") from None

    def _find_header(self, lines: Iterator[str]) -> tuple[str, bool, list[str]]:
        """The delimiter, whether a space follows it, and the lines that have been read, from the header on.

        The header is the line that names most of the model's columns, and the delimiter is the one by which it does.
        """
        head: list[str] = []
        best, most = ("", False, 0), 0
        widest = len(self._table.columns) + MAX_EXTRA_COLUMNS
        for line in lines:
            # A name may be wrapped over lines.
            for _ in range(_HEAD_LINES):
                if self._row_characters <= _HEAD_CHARACTERS and line.count('"') % 2 and _OPEN_QUOTE.search(line):
                    line += next(lines, "")
            head.append(line)
            for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
                if line.count(delimiter) >= widest:
                    raise BadRequest(f"line {len(head)} has over {widest} columns")
                is_spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
                count = self._count_names(line, delimiter, is_spaced)
                if count > most:
                    best, most = (delimiter, is_spaced, len(head) - 1), count
                give_way()
                if most >= len(self._table.required) > 0:
                    break
            is_far = len(head) >= _HEAD_LINES or self._row_characters > _HEAD_CHARACTERS
            if is_far or most >= len(self._table.required) > 0:
                break
        if not most:
            first = next((line.strip() for line in head if line.strip()), "")
            for name in re.split(f"[{_DELIMITERS}]", first[:_HEAD_CHARACTERS])[:_HEAD_LINES]:
                if meant := self._table.near_miss(name, set(self._table.required)):
                    raise NoHeader(_misspelt(name, meant))
            found = f"the text starts {quoted(first, 60)}" if first else "there is no text"
            raise NoHeader(f"expected a header with the columns {listed(self._table.columns)}, but {found}")
        delimiter, is_spaced, self._number = best
        return delimiter, is_spaced, head[self._number :]

    def _count_names(self, line: str, delimiter: str, is_spaced: bool) -> int:
        try:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=is_spaced))
        except csv.Error:
            return 0
        return len({self._table.find(name) or self._table.find(name.strip()) for name in set(names)} - {None})

    def _check_header(self, names: list[str], places: list[int], columns: list[str]) -> None:
        seen: dict[str, str] = {}
        for name, place in zip(names, places, strict=True):
            if place >= 0:
                if (earlier := seen.get(columns[place])) is not None:
                    raise BadRequest(f"the header has both {quoted(earlier)} and {quoted(name)} for one column")
                seen[columns[place]] = name
        missing = {name for name in self._table.columns if name not in seen}
        for index, name in enumerate(names if missing else ()):
            if places[index] < 0 and (meant := self._table.near_miss(name, missing)):
                raise BadRequest(_misspelt(name, meant))
            if index % 32 == 31:
                give_way()
        if lacking := [name for name in columns if name in missing]:
            raise BadRequest(f"the header, in row {self._number}, lacks {listed(lacking)}")


def _misspelt(name: str, meant: str) -> str:
    return f"the header lacks the column {quoted(meant)}, but has {quoted(name)}; rename it"
