"""Reads a table of JSON records into a model's inputs."""

from collections import Counter

from edge._native import bare_json
from edge.core.errors import BadRequest, TooLarge, quoted
from edge.core.tensors import ITEM_BYTES, Tensor
from edge.wire.pacing import give_way
from edge.wire.tables.columns import MAX_EXTRA_COLUMNS, Match, Table, cell_error, listed, without_position

# What a string takes besides its text.
_LENGTH_BYTES = 4


class JsonTable:
    """A list of objects, lines of them, one alone, or `{"instances": [...]}`. Methods raise only EdgeError."""

    def __init__(self, body: bytes, table: Table) -> None:
        self._table = table
        self._reader = bare_json.Records(body)
        #: Each with how often it comes, and its first row.
        self.keys: list[tuple[str, int, int]] = []
        #: After `tensors`: the columns that some record names, each with how many do.
        self.named: Counter[str] = Counter()

    @property
    def layout(self) -> str:
        """One of "list", "lines", "object" and "instances". It is known even if `scan` has failed."""
        return self._reader.layout

    @property
    def rows(self) -> int:
        return self._reader.rows

    def scan(self, first_line: int = 0) -> None:
        """Checks the syntax and finds the keys. A `first_line` says that the body is lines, and numbers them."""
        try:
            self.keys = self._reader.scan(len(self._table.columns) + MAX_EXTRA_COLUMNS, first_line)
        except ValueError as error:
            row, problem = self._reader.place[0], without_position(error) if first_line > 1 else str(error)
            raise BadRequest(f"row {row}: {problem}" if row else problem) from None

    def tensors(self, *, is_lenient: bool = True, max_bytes: float = float("inf")) -> list[Tensor]:
        """After `scan`. Unless `is_lenient`, each record names every column, and no value changes its type."""
        if not self.rows:
            raise BadRequest("the table has no rows")
        match = self._table.match([name for name, _, _ in self.keys])
        self._check_names(match)
        inputs = [
            (each.spec.datatype, len(each.columns), is_lenient and not each.spec.optional) for each in match.inputs
        ]
        row_bytes = sum(width * (ITEM_BYTES[datatype] or _LENGTH_BYTES) for datatype, width, _ in inputs)
        if self.rows * row_bytes > max_bytes:
            raise TooLarge(
                f"these {self.rows} records leave out most of the model's {len(match.columns)} columns; "
                f"send at most {int(max_bytes // row_bytes) // 2} at a time, or give each missing value as null"
            )
        try:
            data = self._reader.fill(match.places, inputs, is_lenient)
        except ValueError as error:
            row, place = self._reader.place
            if place < 0:
                raise BadRequest(f"row {row}: {error}, which are {listed(self._table.columns)}") from None
            names = (name for (name, _, _), found in zip(self.keys, match.places, strict=True) if found == place)
            raise cell_error(row, next(names, match.columns[place]), without_position(error)) from None
        return [each.tensor(self.rows, values) for each, values in zip(match.inputs, data, strict=True)]

    def _check_names(self, match: Match) -> None:
        """A misspelt name would otherwise be an extra column beside a missing value, and change the answer unseen."""
        counts = self.named = Counter()
        extra = []
        for (name, count, row), place in zip(self.keys, match.places, strict=True):
            if place < 0:
                extra.append((name, row))
            else:
                counts[match.columns[place]] += count
        missing = {name for name in self._table.columns if counts[name] < self.rows} if extra else ()
        for index, (name, row) in enumerate(extra if missing else ()):
            if meant := self._table.near_miss(name, missing):
                problem = f"the model has no such column, and {quoted(meant)} is missing; rename it, or give both"
                raise cell_error(row, name, problem)
            if index % 32 == 31:
                give_way()
