"""The JSON of `/predictions`: plain values in, with no shapes or datatypes, and a reply of the same form.

Every function here raises only EdgeError, and is safe to call from any thread.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, combinations

import msgspec
from msgspec import Struct

from edge._native import bare_json
from edge._native.tensor_json import check_text, count_commas
from edge.core.errors import BadRequest, ModelCrashed, quoted
from edge.core.tensors import Shape, Signature, Tensor, TensorSpec, unpack_strings
from edge.wire.json_pieces import Field, write_records

JSON = b"application/json"
CSV_TYPES = ("text/csv", "application/csv", "text/tab-separated-values")
LINES_TYPES = ("application/x-ndjson", "application/ndjson", "application/jsonl", "application/jsonlines")
_FEW_KEYS = 128


class Form(Struct, frozen=True, gc=False):
    """How a request was written, which is how its reply is written."""

    #: Inputs were keyed by name.
    named: bool = False
    #: The length of `instances`, where the request had that key, or the rows of a table.
    instances: int | None = None
    #: The batch axis was left out.
    one_row: bool = False
    #: For a table: "list", "lines" or "csv".
    table: str = ""
    delimiter: str = ","
    decimal_mark: str = "."


def decode_json(body: bytes, signature: Signature) -> tuple[list[Tensor], Form]:
    """Reads a bare value, an object keyed by input name, or `{"instances": [...]}` with either as each row."""
    specs = signature.inputs
    required = [index for index, spec in enumerate(specs) if not spec.optional] or range(len(specs))
    try:
        named, instances, given = bare_json.read(
            body, [(spec.name, spec.datatype) for spec in specs], required[0] if len(required) == 1 else -1
        )
    except ValueError as error:
        raise BadRequest(error) from None
    tensors, one_row = [], False
    for index, shape, data in given:
        spec = specs[index]
        whole, left_out = _completed(shape if instances is None else (instances, *shape), spec, instances is not None)
        tensors.append(Tensor(spec.name, spec.datatype, whole, data))
        one_row = one_row or 0 in left_out
    return tensors, Form(named, instances, one_row)


def _completed(given: Shape, spec: TensorSpec, has_rows: bool) -> tuple[Shape, tuple[int, ...]]:
    """The shape with the axes that were left out put back, and which those are."""
    wanted = spec.shape
    if wanted is None:
        return given, ()
    # Triton has no scalars, so its clients send one with the shape [1].
    if (wanted == () or spec.wraps_scalar) and set(given) <= {1}:
        return wanted, ()
    # The batch axis comes last, so that for [-1, 1] a list means rows whether it holds one value or several.
    may_go = [axis for axis in range(1, len(wanted)) if wanted[axis] == 1]
    if wanted[:1] in ((-1,), (1,)) and not has_rows:
        may_go.append(0)
    if len(given) <= len(wanted):
        for left_out in sorted(combinations(may_go, len(wanted) - len(given)), key=lambda axes: 0 in axes):
            sizes = iter(given)
            shape = tuple(1 if axis in left_out else next(sizes) for axis in range(len(wanted)))
            if all(size in (-1, found) for size, found in zip(wanted, shape, strict=True)):
                return shape, left_out
    came = "the instances make the shape" if has_rows else "the value has shape"
    raise BadRequest(
        f"input {quoted(spec.name)}: {came} {list(given)}; expected {list(wanted)}, "
        "of which the batch axis and axes of size 1 may be left out"
    )


def encode_json(outputs: list[Tensor], signature: Signature, form: Form, *, is_batched: bool = False) -> bytes:
    """`outputs` are in signature order. Every output of a batched model has the request's rows."""
    before, fields, records, after = _lay_out(outputs, signature, form, is_batched)
    try:
        return before + bare_json.write(fields, records) + after
    except ValueError as error:
        raise _unwritable(error) from None


def encode_json_in_pieces(
    outputs: list[Tensor], signature: Signature, form: Form, *, is_batched: bool = False
) -> Iterator[bytes]:
    """The same text. Whatever could go wrong does so in this call."""
    try:
        for tensor in outputs:
            if tensor.datatype == "BYTES":
                check_text(tensor.data)
    except ValueError as error:
        raise _unwritable(error) from None
    before, fields, records, after = _lay_out(outputs, signature, form, is_batched)
    return chain([before], write_records(fields, records), [after])


def _unwritable(error: ValueError) -> ModelCrashed:
    return ModelCrashed(f"the model's outputs cannot be written as JSON: {error}")


def _lay_out(
    outputs: list[Tensor], signature: Signature, form: Form, is_batched: bool
) -> tuple[bytes, list[Field], int, bytes]:
    """The text before the records, their fields, their count, and the text after them."""
    rowless = set(() if is_batched else signature.rowless_outputs)
    rows = [() if tensor.name in rowless else tensor.shape[:1] for tensor in outputs]
    by_instance = form.instances is not None and all(count == (form.instances,) for count in rows)
    keyed = form.named or len(signature.outputs) != 1
    fields: list[Field] = []
    for tensor, spec, count in zip(outputs, specs_of(outputs, signature), rows, strict=True):
        drops_rows = by_instance or (form.one_row and count == (1,))
        shape = tensor.shape[1:] if drops_rows else tensor.shape
        fields.append(_field(tensor, spec, shape, keyed))
    if form.instances is None:
        return b"", fields, 1, b""
    return (
        (b'{"predictions":[', fields, form.instances, b"]}") if by_instance else (b'{"predictions":', fields, 1, b"}")
    )


def specs_of(outputs: Sequence[Tensor], signature: Signature) -> Sequence[TensorSpec]:
    """A Python model may leave out any of its outputs."""
    if len(outputs) == len(signature.outputs):
        return signature.outputs
    given = {tensor.name for tensor in outputs}
    return [spec for spec in signature.outputs if spec.name in given]


def row_fields(tensors: Sequence[Tensor], specs: Sequence[TensorSpec]) -> list[Field]:
    """For writing each row of these tensors as an object."""
    return [_field(tensor, spec, tensor.shape[1:], True) for tensor, spec in zip(tensors, specs, strict=True)]


def _field(tensor: Tensor, spec: TensorSpec, shape: Shape, is_keyed: bool) -> Field:
    class_keys = _class_keys(spec.classes) if spec.classes and shape[-1:] == (len(spec.classes),) else ()
    return _key(spec.name) if is_keyed else b"", tensor.datatype, shape, class_keys, tensor.data


def count_values(body: bytes) -> int:
    """At least as many as the body can hold, whether it is JSON or CSV."""
    return count_commas(body) if _starts_as_json(body) else bare_json.count_cells(body)


def is_long_table(body: bytes) -> bool:
    """For a body of some kilobytes: whether it may be CSV or have many keys, which are partly read in Python."""
    return not _starts_as_json(body) or body.count(b":") > _FEW_KEYS


def _starts_as_json(body: bytes) -> bool:
    return body[:64].lstrip()[:1] in (b"[", b"{")


def _key(name: str) -> bytes:
    return msgspec.json.encode(name) + b":"


@lru_cache(maxsize=64)
def _class_keys(classes: tuple[str | int, ...]) -> tuple[bytes, ...]:
    return tuple(map(_key, distinct_labels([str(name) for name in classes])))


def check_json(body: bytes) -> None:
    try:
        bare_json.check(body)
    except ValueError as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None


def encode_results(outputs: list[Tensor], form: Form) -> tuple[bytes, bytes]:
    """A handler's reply and its content type. Only handlers that answer in JSON are given lists of files."""
    results, content_types = (unpack_strings(tensor.data) for tensor in outputs)
    if form.one_row:
        return results[0], content_types[0]
    return (b"[%b]" if form.instances is None else b'{"predictions":[%b]}') % b",".join(results), JSON


def distinct_labels(labels: Sequence[str]) -> list[str]:
    """Class names fit to be JSON keys. A repeated one gets its index: ImageNet has two classes called "crane"."""
    counts = Counter(labels)
    distinct = []
    for index, label in enumerate(labels):
        if counts[label] > 1:
            while label in counts:
                label = f"{label} ({index})"
        distinct.append(label)
    return distinct
