"""The files that `edge score` reads, CSV and NDJSON, and how each is written again with its answers.

Bad input raises BadRequest.
"""

import codecs
import io
import json
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol

from edge.core.errors import BadRequest, quoted
from edge.tools.score.remote import Answer
from edge.wire.tables.answers import csv_text
from edge.wire.tables.columns import Table, check_named
from edge.wire.tables.csv_table import Block, CsvTable
from edge.wire.tables.records import JsonTable

_BLOCK_BYTES = 1 << 20
_MAX_LINE_BYTES = 16 << 20


class Format(Protocol):
    def blocks(self, max_rows: int) -> Iterator[Block]: ...

    def scored(self, block: Block, answers: list[Answer]) -> bytes:
        """The next part of the output."""


def open_format(file: io.BufferedReader, table: Table, encoding: str, decimal_mark: str, *, is_sparse: bool) -> Format:
    """By the file's first characters, since a pipe has no name to go by."""
    head = file.peek(1024)
    start = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if start[:1] == b"[" and start[1:].lstrip()[:1] in (b"{", b"]"):
        raise BadRequest("a JSON list cannot be read in parts; give one record a line, as `jq -c '.[]'` does")
    if start[:1] == b"{":
        if encoding:
            raise BadRequest("NDJSON is always UTF-8; leave out --encoding")
        return _Lines(file, table, is_sparse)
    # Without the mark, a spreadsheet would read the output in the encoding that it wrote.
    is_marked = bool(encoding) or head.startswith(codecs.BOM_UTF8)
    if not encoding or codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"
    return _Csv(CsvTable(file, table, encoding=encoding, decimal_mark=decimal_mark), is_marked)


class _Csv:
    """The output has the input's delimiter and decimal mark, and a column for each value of an answer."""

    def __init__(self, table: CsvTable, is_marked: bool) -> None:
        self._table, self._is_marked = table, is_marked
        self._width: int | None = None
        self._decimal_mark = "."

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self._table.blocks(max_rows, _BLOCK_BYTES, allows_gaps=True)

    def scored(self, block: Block, answers: list[Answer]) -> bytes:
        rows, start = [], b""
        if self._width is None:
            names = [column for name, value in answers[0].items() for column in _column_names(name, value)]
            self._width, self._decimal_mark = len(names), self._table.cells.decimal_mark
            rows.append(self._table.header + _apart_from(names, self._table.header))
            start = codecs.BOM_UTF8 * self._is_marked
        for number, row, answer in zip(block.numbers, block.rows, answers, strict=True):
            cells = [self._cell(value) for value in _values(answer)]
            if len(cells) != self._width:
                raise BadRequest(f"row {number}: its answer has {len(cells)} values, not {self._width}; use NDJSON")
            rows.append(row + cells)
        return start + csv_text(rows, self._table.delimiter).encode()

    def _cell(self, value: str | float) -> str:
        if isinstance(value, float):
            return "" if math.isnan(value) else repr(value).replace(".", self._decimal_mark)
        return value if isinstance(value, str) else json.dumps(value)


class _Lines:
    """Each line is kept as it came, with one more key."""

    def __init__(self, file: io.BufferedReader, table: Table, is_sparse: bool) -> None:
        self._file, self._table, self._is_sparse = file, table, is_sparse
        self._named: set[str] = set()
        self._key = ""

    def blocks(self, max_rows: int) -> Iterator[Block]:
        numbers: list[int] = []
        lines: list[bytes] = []
        size_bytes = 0
        for number, line in enumerate(iter(partial(self._file.readline, _MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > _MAX_LINE_BYTES:
                raise BadRequest(f"row {number} is over {_MAX_LINE_BYTES >> 20} MiB long")
            line = (line.removeprefix(codecs.BOM_UTF8) if number == 1 else line).strip()
            size_bytes += len(line) + 1 if line or numbers else 0
            if line:
                if line[:1] + line[-1:] != b"{}":
                    raise BadRequest(f"row {number} is not one whole JSON object; `jq -c .` puts each on a line")
                numbers.append(number)
                lines.append(line)
            if len(lines) == max_rows or size_bytes >= _BLOCK_BYTES:
                yield self._block(numbers, lines)
                numbers, lines, size_bytes = [], [], 0
        if lines:
            yield self._block(numbers, lines)
        if not self._is_sparse:
            check_named(self._table, self._named, "--sparse")

    def _block(self, numbers: list[int], lines: list[bytes]) -> Block:
        gaps = (after - before for before, after in zip(numbers, [*numbers[1:], numbers[-1]], strict=True))
        records = JsonTable(b"".join(line + b"\n" * gap for line, gap in zip(lines, gaps, strict=True)), self._table)
        records.scan(numbers[0])
        if records.rows != len(lines):
            raise BadRequest(f"one of rows {numbers[0]} to {numbers[-1]} has several objects; give each a line")
        first_rows = {name: row for name, _, row in records.keys}
        self._key = self._key or _apart_from(["prediction"], list(first_rows))[0]
        if self._key in first_rows:
            raise BadRequest(f"row {first_rows[self._key]} has the key {quoted(self._key)}, which holds the answers")
        tensors = records.tensors()
        self._named.update(records.named)
        return Block(numbers, [[line.decode()] for line in lines], tensors)

    def scored(self, block: Block, answers: list[Answer]) -> bytes:
        written = (json.dumps(answer, ensure_ascii=False, separators=(",", ":")) for answer in answers)
        pairs = zip(block.rows, written, strict=True)
        return "".join(f'{line[:-1]},"{self._key}":{answer}}}\n' for (line,), answer in pairs).encode()


def _values(value: Any) -> list[Any]:
    if not isinstance(value, dict | list):
        return [value]
    return [leaf for member in (value.values() if isinstance(value, dict) else value) for leaf in _values(member)]


def _column_names(name: str, value: Any) -> list[str]:
    """The same that the server gives the columns of a CSV reply."""
    while isinstance(value, list) and len(value) == 1:
        (value,) = value
    if isinstance(value, dict):
        return [f"{name}_{label}" for label in value]
    count = len(_values(value))
    return [name] if count == 1 else [f"{name}_{index}" for index in range(count)]


def _apart_from(names: list[str], taken: list[str]) -> list[str]:
    """A file often has the true `label` already, so a name that is taken gets a number."""
    used, free = set(taken), []
    for name in names:
        chosen, number = name, 1
        while chosen in used:
            chosen = f"{name}_{(number := number + 1)}"
        used.add(chosen)
        free.append(chosen)
    return free
