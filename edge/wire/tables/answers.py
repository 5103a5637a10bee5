"""A model's outputs as the rows of a table: JSON records, or cells that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from math import prod

from edge._native import tensor_json
from edge.core.errors import BadRequest, ModelCrashed, quoted
from edge.core.tensors import ITEM_BYTES, Signature, Tensor, TensorSpec, unpack_strings
from edge.wire.json_pieces import Field
from edge.wire.pacing import give_way
from edge.wire.torchserve import distinct_labels

#: A spreadsheet has no more.
MAX_COLUMNS = 16384
_PIECE_CELLS, _PIECE_BYTES = 1024, 1 << 18
_FORMULA_STARTS = frozenset("=+-@\t\r\n \uff1d\uff0b\uff0d\uff20")
_FORMULA = re.compile(r"[\t\r]|\s*+[-=+@\uff1d\uff0b\uff0d\uff20]")
_HARMLESS = re.compile(r" *+(?:[-+][0-9.,]*+(?:[eE][-+]?[0-9]++)?%?) *+")


def check_rows(outputs: Sequence[Tensor], signature: Signature, rows: int, *, is_batched: bool) -> None:
    """Raises EdgeError unless every output can be written as one answer for each row."""
    for tensor in outputs:
        if tensor.shape[:1] != (rows,) or (not is_batched and tensor.name in signature.rowless_outputs):
            raise BadRequest(
                f"output {quoted(tensor.name)} has shape {list(tensor.shape)}, which is not one answer for each of "
                f"the {rows} rows; send the inputs as an object of lists"
            )
        if tensor.datatype == "BYTES":
            try:
                tensor_json.check_text(tensor.data)
            except ValueError as error:
                raise ModelCrashed(f"output {quoted(tensor.name)} cannot be written as text: {error}") from None


def column_names(fields: Sequence[Field], specs: Sequence[TensorSpec]) -> list[str]:
    """An output with one value in a row has its own name. Any other adds each value's class, or else its index."""
    if (width := sum(prod(field[2]) for field in fields)) > MAX_COLUMNS:
        raise BadRequest(f"an answer has {width} values, and CSV at most {MAX_COLUMNS} columns; send JSON records")
    names = []
    for (_, _, shape, class_keys, _), spec in zip(fields, specs, strict=True):
        if class_keys and prod(shape) == len(class_keys):
            names += [f"{spec.name}_{label}" for label in distinct_labels([str(each) for each in spec.classes or ()])]
        else:
            names += [spec.name] if prod(shape) == 1 else [f"{spec.name}_{index}" for index in range(prod(shape))]
    return names


def answer_rows(fields: Sequence[Field], rows: int, decimal_mark: str) -> Iterator[list[list[str]]]:
    """The cells under `column_names`, a few rows at a time. A missing number is an empty cell."""
    widths = [prod(field[2]) for field in fields]
    rests = [memoryview(field[4]) for field in fields]
    step = max(1, min(_PIECE_CELLS // max(1, sum(widths)), _PIECE_BYTES * rows // (1 + sum(map(len, rests)))))
    for start in range(0, rows, step):
        piece: list[list[str]] = [[] for _ in range(min(step, rows - start))]
        for index, (width, (_, datatype, _, _, _)) in enumerate(zip(widths, fields, strict=True)):
            rest, count = rests[index], width * len(piece)
            end = count * ITEM_BYTES[datatype] or tensor_json.strings_end(rest, count, len(rest))
            if datatype == "BYTES":
                cells = [text.decode() for text in unpack_strings(rest[:end])]
            else:
                text = tensor_json.write(rest[:end], datatype)[1:-1].decode()
                cells = text.replace("NaN", "").replace(",", " ").replace(".", decimal_mark).split(" ")
            rests[index] = rest[end:]
            for number, row in enumerate(piece):
                row += cells[number * width : (number + 1) * width]
        yield piece
        give_way()


def csv_text(rows: Iterable[Sequence[str]], delimiter: str) -> str:
    """A cell that a spreadsheet would run as a formula gets an apostrophe before it. A signed number does not."""
    text = io.StringIO()
    safe = ([_as_text(cell) if cell[:1] in _FORMULA_STARTS else cell for cell in row] for row in rows)
    csv.writer(text, delimiter=delimiter).writerows(safe)
    return text.getvalue()


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell
