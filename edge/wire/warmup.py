"""Reads `warmup.json`: an infer request or records, and perhaps the answers that they must get."""

import re
from typing import Annotated

import msgspec

from edge.core.errors import BadRequest
from edge.core.tensors import Signature, Tensor
from edge.wire.framing import read_envelope, read_tensors
from edge.wire.schemas import InferenceRequest, InferenceTensor

_LIST = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{")
_RECORDS_KEY = re.compile(rb'"records"\s*:')


class WarmupFile(msgspec.Struct, frozen=True):
    inputs: list[Tensor]
    #: Any of the model's outputs, or none.
    expected: list[Tensor]
    #: None leaves it to the device and the precision.
    tolerance: float | None


class _WarmupRequest(InferenceRequest, frozen=True):
    expected: list[InferenceTensor] | None = None
    tolerance: Annotated[float, msgspec.Meta(ge=0)] | None = None


def has_records(data: bytes) -> bool:
    return bool(_LIST.match(data) or _RECORDS_KEY.search(data))


def load_warmup(data: bytes, signature: Signature | None = None, columns: tuple[str, ...] = ()) -> WarmupFile:
    """Only records need the model's signature and `columns`. Raises EdgeError, which does not name the file."""
    if has_records(data):
        from edge.wire.tables.known_answers import read_known_answers

        if signature is None:
            raise BadRequest("this model takes no records; give an infer request")
        return WarmupFile(*read_known_answers(data, signature, columns))
    envelope = read_envelope(data, msgspec.json.Decoder(_WarmupRequest))
    return WarmupFile(
        read_tensors(envelope.inputs, data, b"", "input", ""),
        read_tensors(envelope.expected or [], data, b"", "expected output", ""),
        envelope.tolerance,
    )
