"""The caller's side of HTTP inference, for Edge's own commands and benchmarks."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from edge._native.tensor_json import write
from edge.core.errors import BadRequest, quoted
from edge.core.tensors import Tensor
from edge.wire.framing import read_envelope, read_tensors, split_body
from edge.wire.schemas import (
    InferenceRequest,
    InferenceResponse,
    InferenceTensor,
    RequestOutput,
    TensorParameters,
)

_RESPONSE = msgspec.json.Decoder(InferenceResponse)


def encode_request(
    inputs: Sequence[Tensor],
    *,
    binary: bool,
    id: str = "",
    outputs: Sequence[str] = (),
    parameters: Mapping[str, object] = {},
) -> tuple[bytes, int | None]:
    """A body, and its Inference-Header-Content-Length if it needs one. A binary request asks for a binary reply."""
    text = encode_envelope(inputs, binary=binary, id=id, outputs=outputs, parameters=parameters)
    data = [tensor.data for tensor in inputs if binary]
    return b"".join([text, *data]), len(text) if any(data) else None


def encode_envelope(
    inputs: Sequence[Tensor],
    *,
    binary: bool,
    id: str = "",
    outputs: Sequence[str] = (),
    parameters: Mapping[str, object] = {},
) -> bytes:
    """The JSON alone, which reads nothing of a binary tensor but its size."""
    given: Any = {**parameters, "binary_data_output": True} if binary else dict(parameters)
    envelope = InferenceRequest(
        inputs=[_entry(tensor, binary) for tensor in inputs],
        id=id or None,
        outputs=[RequestOutput(name) for name in outputs] or None,
        parameters=given or None,
    )
    return msgspec.json.encode(envelope)


def as_whole_sequence(envelope: bytes, sequence_id: int | str) -> bytes:
    """A request's JSON, made the first and last step of this sequence. Raises msgspec.DecodeError."""
    fields = msgspec.json.decode(envelope, type=dict[str, msgspec.Raw])
    given = msgspec.json.decode(fields.get("parameters", b"null"), type=dict[str, Any] | None) or {}
    step = {"sequence_id": sequence_id, "sequence_start": True, "sequence_end": True}
    return msgspec.json.encode({**fields, "parameters": given | step})


def _entry(tensor: Tensor, binary: bool) -> InferenceTensor:
    if binary:
        size = TensorParameters(binary_data_size=len(tensor.data))
        return InferenceTensor(tensor.name, tensor.datatype, tensor.shape, None, size)
    try:
        values: Any = msgspec.Raw(write(tensor.data, tensor.datatype))
    except ValueError as error:
        raise BadRequest(f"tensor {quoted(tensor.name)} cannot be written as JSON: {error}") from None
    return InferenceTensor(tensor.name, tensor.datatype, tensor.shape, values)


def decode_response(body: bytes, header_length: bytes | str | int | None) -> list[Tensor]:
    """The outputs of a successful reply. Raises EdgeError if it is malformed."""
    if isinstance(header_length, str | int):
        header_length = str(header_length).encode()
    text, binary = (body, b"") if header_length is None else split_body(body, header_length)
    envelope = read_envelope(text, _RESPONSE)
    return read_tensors(envelope.outputs, text, binary, "output", envelope.model_name)
