"""A model's inputs as the columns of a table, and which of a caller's names stands for which."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from msgspec import Struct

from edge.core.errors import BadRequest, quoted
from edge.core.tensors import Tensor, TensorSpec

#: How many columns a table may have besides the model's.
MAX_EXTRA_COLUMNS = 4096
_MAX_NEAR_LENGTH = 64
_NOT_IN_A_NAME = re.compile(r"[^\w+]")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")


class TableInput(Struct, frozen=True):
    """An input, and the columns that make one row of it."""

    spec: TensorSpec
    columns: tuple[str, ...]

    def tensor(self, rows: int, data: bytes) -> Tensor:
        rank = 2 if self.spec.shape is None else len(self.spec.shape)
        return Tensor(self.spec.name, self.spec.datatype, (rows, len(self.columns), *[1] * rank)[:rank], data)


class Match(Struct, frozen=True):
    """How a caller's names fit a table."""

    #: The required inputs, and the optional ones that were named.
    inputs: list[TableInput]
    #: Their columns, end to end.
    columns: list[str]
    #: For each name, its place in `columns`, or -1 for an extra one.
    places: list[int]


class Table:
    """The columns of one model. Raises BadRequest, with the reason, if its inputs make no table."""

    def __init__(self, specs: Sequence[TensorSpec], names: Sequence[str]) -> None:
        #: The model has one input, whose columns the `columns` key names.
        self.is_one_tensor = bool(names)
        self.inputs = [_named_input(specs, names)] if names else _column_inputs(specs)
        self.columns = [name for each in self.inputs for name in each.columns]
        self.required = [name for each in self.inputs if not each.spec.optional for name in each.columns]
        self._other_inputs = {spec.name for spec in specs if spec.optional} - set(self.columns)
        exported = {name: _exported(name) for name in self.columns}
        uses = Counter(exported.values())
        self._exact = exported.keys()
        self._by_exported = {alias: name for name, alias in exported.items() if uses[alias] == 1}
        self._near: dict[str, list[str]] = {}

    def find(self, name: str) -> str | None:
        """The column of this name, as it is or as an exporter would have rewritten it."""
        if name in self._exact:
            return name
        column = self._by_exported.get(_exported(name))
        return None if column is None or _has_other_signs(name, column) else column

    def match(self, names: Sequence[str]) -> Match:
        found = [self.find(name) for name in names]
        if unfit := next((name for name in names if name in self._other_inputs), None):
            raise BadRequest(f"input {quoted(unfit)} is no column of a table; leave it out, or send tensors")
        named = set(found)
        inputs = [each for each in self.inputs if not each.spec.optional or each.columns[0] in named]
        columns = [name for each in inputs for name in each.columns]
        places: dict[str | None, int] = {name: place for place, name in enumerate(columns)}
        return Match(inputs, columns, [places.get(name, -1) for name in found])

    def near_miss(self, name: str, missing: Collection[str]) -> str | None:
        """The missing column that an extra name was probably meant for.

        They differ in case and punctuation, in one letter, or in an ending. The cost does not grow with the columns.
        """
        if not self._near:
            near: dict[str, list[str]] = {}
            # Numbered columns share spellings, and only the first few of each are tried: so the closest go first.
            for some in (slice(1), slice(1, None)):
                for column in self.columns:
                    for spelling in _spellings(_folded(column))[some]:
                        near.setdefault(spelling, []).append(column)
            self._near = near
        folded = _folded(name)
        stems = (folded[:length] for length in range(4, min(len(folded), _MAX_NEAR_LENGTH)))
        for spelling in (*_spellings(folded), *stems):
            for column in self._near.get(spelling, ())[:8]:
                if column in missing:
                    return column
        return None


@lru_cache(maxsize=64)
def table_of(specs: tuple[TensorSpec, ...], names: tuple[str, ...]) -> Table:
    """`names` is the model's `columns` key."""
    return Table(specs, names)


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(quoted(name, 40) for name in names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")


def check_named(table: Table, named: Collection[str], option: str = "") -> None:
    """A column that no record names was likelier forgotten or renamed than missing in each. `option` says otherwise."""
    if lacking := [name for name in table.required if name not in named]:
        other_fix = option and f", or add {option} if the records leave out their nulls"
        raise BadRequest(f"no record has {listed(lacking)}; give a missing value as null{other_fix}")


def cell_error(row: int, column: str, problem: str) -> BadRequest:
    return BadRequest(f"row {row}, column {quoted(column)}: {problem}")


def without_position(error: ValueError) -> str:
    """The native reader's message, less a count of bytes that a row and a column say better."""
    return str(error).rpartition(" at byte ")[0] or str(error)


def _column_inputs(specs: Sequence[TensorSpec]) -> list[TableInput]:
    inputs = []
    for spec in specs:
        if spec.shape and spec.shape[0] in (-1, 1) and set(spec.shape[1:]) <= {1} and not spec.wraps_scalar:
            inputs.append(TableInput(spec, (spec.name,)))
        elif not spec.optional:
            is_matrix = sum(not each.optional for each in specs) == 1 and (spec.shape is None or len(spec.shape) == 2)
            fix = "; name its columns with `columns` in model-config.yaml" if is_matrix else ""
            raise BadRequest(f"this model takes no table, since {_described(spec)}{fix}")
    if not inputs:
        raise BadRequest("this model takes no table, since it has no input with one value for each row")
    return inputs


def _named_input(specs: Sequence[TensorSpec], names: Sequence[str]) -> TableInput:
    required = [spec for spec in specs if not spec.optional]
    if len(required) != 1:
        found = listed(spec.name for spec in required) or "none"
        raise BadRequest(f"columns is for a model with one input, but this one has {found}; remove the key")
    (spec,) = required
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise BadRequest(f"columns has {listed(repeated)} more than once")
    shape = (-1, -1) if spec.shape is None else spec.shape
    if len(shape) != 2 or shape[0] not in (-1, 1) or shape[1] not in (-1, len(names)):
        raise BadRequest(f"columns has {len(names)} names, but {_described(spec)}; expected [-1, {len(names)}]")
    return TableInput(spec, tuple(names))


def _described(spec: TensorSpec) -> str:
    return f"input {quoted(spec.name)} has {'any shape' if spec.shape is None else f'shape {list(spec.shape)}'}"


def _exported(name: str) -> str:
    """What skl2onnx and onnxmltools make of a column's name."""
    name = _NOT_IN_A_NAME.sub("_", unicodedata.normalize("NFC", name))
    return f"_{name}" if "0" <= name[:1] <= "9" else name


def _has_other_signs(name: str, column: str) -> bool:
    """For two names that are exported alike: whether both still have their punctuation, as `age<30` and `age>30` do."""
    pairs = zip(*(unicodedata.normalize("NFC", each)[::-1] for each in (name, column)), strict=False)
    return any(one != other and "_" not in one + other and not (one + other).isspace() for one, other in pairs)


def _folded(name: str) -> str:
    return _NOT_ALPHANUMERIC.sub("", name).casefold()


def _spellings(folded: str) -> list[str]:
    """Two names that are one slip apart have one of these in common."""
    slips = range(len(folded)) if 3 <= len(folded) <= _MAX_NEAR_LENGTH else ()
    return [folded, *(folded[:index] + folded[index + 1 :] for index in slips)]
