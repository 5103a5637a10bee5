"""A `warmup.json` of records: a list of them, or an object with `records`, `expected` and `tolerance`.

Everything raises only EdgeError.
"""

import json
from typing import Annotated, Any

import msgspec

from edge.core.errors import BadRequest, quoted
from edge.core.tensors import Signature, Tensor, TensorSpec
from edge.wire.tables.columns import check_named, listed, table_of
from edge.wire.tables.records import JsonTable
from edge.wire.torchserve import check_json, decode_json, distinct_labels


class _File(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    records: list[dict[str, Any]]
    #: As `/predictions` answers those records.
    expected: list[dict[str, Any]] = []
    tolerance: Annotated[float, msgspec.Meta(ge=0)] | None = None


def records_text(data: bytes) -> bytes:
    """The file's records, as the body of a request."""
    return json.dumps(_read(data).records).encode()


def read_known_answers(
    data: bytes, signature: Signature, columns: tuple[str, ...]
) -> tuple[list[Tensor], list[Tensor], float | None]:
    """The inputs, the expected outputs and the tolerance."""
    file = _read(data)
    table = table_of(signature.inputs, columns)
    records = JsonTable(json.dumps(file.records).encode(), table)
    records.scan()
    inputs = records.tensors()
    check_named(table, records.named)
    if file.expected and len(file.expected) != len(file.records):
        raise BadRequest(f"there are {len(file.records)} records, but {len(file.expected)} expected answers")
    specs = {spec.name: spec for spec in signature.outputs}
    expected = []
    for name in dict.fromkeys(name for answer in file.expected for name in answer):
        if name not in specs:
            raise BadRequest(f"output {quoted(name)} is not in the model, whose outputs are {listed(specs)}")
        expected.append(_expected(specs[name], file.expected))
    return inputs, expected, file.tolerance


def _read(data: bytes) -> _File:
    check_json(data)
    try:
        # Unlike msgspec, this reads NaN, as a request may have it.
        value = json.loads(data)
        return msgspec.convert({"records": value} if isinstance(value, list) else value, _File)
    except (ValueError, msgspec.ValidationError) as error:
        raise BadRequest(error) from None


def _expected(spec: TensorSpec, answers: list[dict[str, Any]]) -> Tensor:
    labels = distinct_labels([str(label) for label in spec.classes or ()])
    values = []
    for row, answer in enumerate(answers, 1):
        if spec.name not in answer:
            raise BadRequest(f"expected answer {row} lacks {quoted(spec.name)}, which others have")
        if isinstance(value := answer[spec.name], dict):
            if value.keys() != set(labels):
                raise BadRequest(
                    f"expected answer {row}: the classes of {quoted(spec.name)} are {listed(labels) or 'unknown'}"
                )
            value = [value[label] for label in labels]
        values.append(value)
    try:
        (tensor,), _ = decode_json(json.dumps(values).encode(), Signature((spec,), ()))
    except BadRequest as error:
        raise BadRequest(f"expected output {str(error).removeprefix('input ').partition(' at byte ')[0]}") from None
    return tensor
