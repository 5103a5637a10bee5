"""The stored form of a call: one line of JSON, in captures and spools alike."""

from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from edge._native import tensor_json
from edge.core.errors import EdgeError, quoted
from edge.core.inference import RequestedOutput, SequenceStep
from edge.core.tensors import Datatype, Shape, Tensor
from edge.payloads.messages import Call
from edge.wire.framing import binary_tensor

FORMAT = 1
# Up to here values are written out, for people and for jq. Past it base64 is smaller and many times faster.
_READABLE_BYTES = 4096
_NO_DATA = Raw()
# Integers, because `in` raises and discards an error before it looks for bytes.
_NAN_BEGINS, _INFINITY_BEGINS = b"NI"


class NewerFormat(Exception):
    def __init__(self, found: int) -> None:
        super().__init__(f"was written by a newer Edge (format {found}; this one reads {FORMAT})")


class Versioned(Struct, frozen=True):
    format: Annotated[int, Meta(ge=1)]


class _Tensor(Struct, frozen=True, gc=False, omit_defaults=True):
    name: str
    datatype: Datatype
    shape: Shape
    data: Raw = _NO_DATA
    base64: bytes | None = None


class _Wanted(Struct, frozen=True, omit_defaults=True):
    name: str
    classification: int = 0


class _Step(Struct, frozen=True, omit_defaults=True):
    id: int | str
    start: bool = False
    end: bool = False


class _Request(Struct, frozen=True, omit_defaults=True):
    time: float
    inputs: list[_Tensor]
    id: str = ""
    version: str = ""
    outputs: list[_Wanted] = []
    headers: dict[str, str] = {}
    #: NaN and infinity are written as null.
    parameters: dict[str, str | int | float | bool | None] = {}
    sequence: _Step | None = None


class _Response(Struct, frozen=True, omit_defaults=True):
    time: float
    outputs: list[_Tensor]
    error: str = ""


class _Record(Versioned, frozen=True):
    id: str
    model: str
    version: str
    content_hash: str
    method: str
    status: str
    request: _Request
    response: _Response


_encode_lines = msgspec.json.Encoder().encode_lines
_decode = msgspec.json.Decoder(_Record).decode


def to_line(call: Call) -> bytes:
    return to_lines((call,))


def to_lines(calls: Iterable[Call]) -> bytes:
    # A list, because msgspec 0.20 leaks the items of any other iterable.
    return _encode_lines([*map(_record, calls)])


def from_line(line: bytes) -> Call:
    """Raises ValueError if it is damaged, and NewerFormat."""
    try:
        if (found := msgspec.json.decode(line, type=Versioned).format) > FORMAT:
            raise NewerFormat(found)
        record = _decode(line)
        request, response = record.request, record.response
        inputs, outputs = list(map(_loaded, request.inputs)), list(map(_loaded, response.outputs))
    except (EdgeError, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from None
    return Call(
        id=record.id,
        model=record.model,
        version=record.version,
        content_hash=record.content_hash,
        method=record.method,
        status=record.status,
        error=response.error,
        request_time=request.time,
        response_time=response.time,
        headers=request.headers,
        request_id=request.id,
        requested_version=request.version,
        requested_outputs=[RequestedOutput(each.name, classification=each.classification) for each in request.outputs],
        inputs=inputs,
        outputs=outputs,
        parameters={name: value for name, value in request.parameters.items() if value is not None},
        sequence=SequenceStep(step.id, step.start, step.end) if (step := request.sequence) else None,
    )


def _record(call: Call) -> _Record:
    inputs, outputs = [*map(_stored, call.inputs)], [*map(_stored, call.outputs)]
    wanted = (
        [_Wanted(each.name, each.classification) for each in call.requested_outputs] if call.requested_outputs else []
    )
    step = _Step(given.id, given.is_start, given.is_end) if (given := call.sequence) else None
    request = _Request(
        call.request_time, inputs, call.request_id, call.requested_version, wanted, call.headers, {**call.parameters},
        step,
    )  # fmt: skip
    response = _Response(call.response_time, outputs, call.error)
    return _Record(
        FORMAT, call.id, call.model, call.version, call.content_hash, call.method, call.status, request, response
    )


def _stored(tensor: Tensor) -> _Tensor:
    """Values are written out if they are few, and if standard JSON can hold them."""
    datatype = tensor.datatype
    if len(tensor.data) <= _READABLE_BYTES:
        try:
            text = tensor_json.write(tensor.data, datatype)
        except ValueError:
            pass  # BYTES that are not text.
        else:
            if datatype == "BYTES" or (_NAN_BEGINS not in text and _INFINITY_BEGINS not in text):
                return _Tensor(tensor.name, datatype, tensor.shape, Raw(text))
    return _Tensor(tensor.name, datatype, tensor.shape, base64=bytes(tensor.data))


def _loaded(stored: _Tensor) -> Tensor:
    if stored.base64 is not None:
        return binary_tensor(stored.name, stored.datatype, stored.shape, stored.base64, "tensor", "")
    if not (text := bytes(stored.data)):
        raise ValueError(f"tensor {quoted(stored.name)} has neither data nor base64")
    # No count of the values is claimed, so they are counted before any memory is taken for the shape.
    data = tensor_json.parse(text, [0, len(text), 0], stored.datatype, stored.shape)
    return Tensor(stored.name, stored.datatype, stored.shape, data)
