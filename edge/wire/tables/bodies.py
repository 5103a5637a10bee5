"""A table as the body of `/predictions`, and its reply in the same form. Everything raises only EdgeError."""

import io
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from math import prod

from edge._native import bare_json
from edge.core.call import Reply
from edge.core.errors import BadRequest
from edge.core.inference import ModelFacts
from edge.core.tensors import Signature, Tensor
from edge.wire.json_pieces import is_long, write_records
from edge.wire.tables.answers import answer_rows, check_rows, column_names, csv_text
from edge.wire.tables.columns import Table, check_named, table_of
from edge.wire.tables.csv_cells import decimal_mark
from edge.wire.tables.csv_table import CsvTable, NoHeader
from edge.wire.tables.records import JsonTable
from edge.wire.torchserve import CSV_TYPES, JSON, LINES_TYPES, Form, count_values, row_fields, specs_of

# A column of a block is under a millisecond's work.
_BLOCK_ROWS, _BLOCK_CHARACTERS = 512, 1 << 15
# A reply with more is written on a thread.
_WHOLE_CSV_CELLS = 2048
# Records that leave out columns may become this much more than their text.
_SPARSE_BYTES = 1 << 20
_HEAD_BYTES = 4096
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(\[\s*\{|[\[{]|$)")


def decode_table(
    body: bytes,
    media_type: str,
    options: Mapping[str, str],
    signature: Signature,
    columns: tuple[str, ...],
    *,
    is_sparse: bool,
) -> tuple[list[Tensor], Form] | None:
    """None if the body was not meant as a table, which leaves it to the plain forms and their errors.

    `is_sparse` says that records leave out their nulls, so that a column may be in none of them.
    """
    start = _JSON_START.match(body[:_HEAD_BYTES])
    is_list = start is not None and len(start[1]) > 1
    is_declared = media_type in LINES_TYPES if start else media_type in CSV_TYPES or _is_ruled(body[:_HEAD_BYTES])
    if start and not is_list and start[1] != b"{":
        return None
    try:
        table = table_of(signature.inputs, columns)
    except BadRequest:
        if is_list or is_declared or columns:
            raise
        return None
    if start:
        return _decode_json(body, table, is_lines=is_declared and not is_list, is_sparse=is_sparse)
    try:
        return _decode_csv(body, table, decimal_mark(options.get("decimal", "")))
    except NoHeader:
        if is_declared:
            raise
        return None


def _is_ruled(head: bytes) -> bool:
    """Whether its first two lines have as many cells, so that an error about a table will be the helpful one."""
    lines = head.split(b"\n", 2)
    return (
        len(lines) > 1 and any(lines[0].count(each) == lines[1].count(each) > 0 for each in b",;\t") and 0 not in head
    )


def _decode_json(body: bytes, table: Table, *, is_lines: bool, is_sparse: bool) -> tuple[list[Tensor], Form] | None:
    records = JsonTable(body, table)
    try:
        records.scan(int(is_lines))
    except BadRequest:
        if records.layout in ("list", "lines"):
            raise
        return None
    is_plain_form = records.layout in ("object", "instances")
    is_lenient = is_sparse or table.is_one_tensor or not is_plain_form
    if is_plain_form:
        names = [name for name, _, _ in records.keys]
        if not any(map(table.find, names)) or (not is_lenient and set(names) <= set(table.columns)):
            return None
    # As much as `decoding_bytes` has charged for.
    max_bytes = len(body) + 8 * count_values(body) + _SPARSE_BYTES
    tensors = records.tensors(is_lenient=is_lenient, max_bytes=max_bytes)
    if not is_sparse:
        check_named(table, records.named, "?sparse=true")
    if records.layout == "object":
        return tensors, Form(named=True, one_row=True)
    return tensors, Form(named=True, instances=records.rows, table="" if is_plain_form else records.layout)


def _decode_csv(body: bytes, table: Table, mark: str) -> tuple[list[Tensor], Form]:
    file = CsvTable(io.BytesIO(body), table, decimal_mark=mark)
    buffers, rows = [io.BytesIO() for _ in file.inputs], 0
    # The cells of one input are read with no pause.
    for block in file.blocks(_BLOCK_ROWS, _BLOCK_CHARACTERS // (8 if table.is_one_tensor else 1), allows_gaps=False):
        rows += len(block.rows)
        for buffer, tensor in zip(buffers, block.tensors, strict=True):
            buffer.write(tensor.data)
    if not rows:
        raise BadRequest("the table has a header, but no rows")
    tensors = [each.tensor(rows, buffer.getvalue()) for (each, _), buffer in zip(file.inputs, buffers, strict=True)]
    return tensors, Form(True, rows, table="csv", delimiter=file.delimiter, decimal_mark=file.cells.decimal_mark)


def encode_table(outputs: list[Tensor], facts: ModelFacts, form: Form) -> Reply:
    rows = form.instances or 0
    check_rows(outputs, facts.signature, rows, is_batched=facts.batching.size > 0)
    specs = specs_of(outputs, facts.signature)
    fields = row_fields(outputs, specs)
    pieces: Iterator[bytes]
    if form.table == "csv":
        content_type = b"text/csv; charset=utf-8"
        is_whole = sum(prod(tensor.shape) for tensor in outputs) <= _WHOLE_CSV_CELLS and not is_long(outputs)
        cells = chain([[column_names(fields, specs)]], answer_rows(fields, rows, form.decimal_mark))
        pieces = (csv_text(some, form.delimiter).encode() for some in cells)
    else:
        content_type, is_whole = JSON if form.table == "list" else b"application/x-ndjson", not is_long(outputs)
        before, between, after = (b"[", b",", b"]") if form.table == "list" else (b"", b"\n", b"\n")
        records = [bare_json.write(fields, rows, between)] if is_whole else write_records(fields, rows, between)
        pieces = chain([before] if before else [], records, [after])
    reply = Reply(200, b"content-type: %b\r\n" % content_type, [b"".join(pieces)] if is_whole else [])
    if not is_whole:
        reply.pieces = pieces
    return reply
