"""The caller's side of HTTP inference, for Edge's own commands and benchmarks."""

from collections.abc import Sequence

import msgspec

from edge.core.tensors import Tensor
from edge.wire.framing import binary_entry, join_body, json_entry, read_envelope, read_tensors, split_body
from edge.wire.schemas import InferenceRequest, InferenceResponse, RequestOutput, RequestParameters

_RESPONSE = msgspec.json.Decoder(InferenceResponse)


def encode_request(
    inputs: Sequence[Tensor], *, binary: bool, id: str = "", outputs: Sequence[str] = ()
) -> tuple[bytes, int | None]:
    """A body, and its Inference-Header-Content-Length if it needs one. A binary request asks for a binary reply."""
    envelope = InferenceRequest(
        inputs=[binary_entry(tensor) if binary else json_entry(tensor) for tensor in inputs],
        id=id or None,
        outputs=[RequestOutput(name) for name in outputs] or None,
        parameters=RequestParameters(binary_data_output=True) if binary else None,
    )
    chunks, header_length = join_body(envelope, [tensor.data for tensor in inputs] if binary else [])
    return b"".join(chunks), header_length


def decode_response(body: bytes, header_length: bytes | str | int | None) -> list[Tensor]:
    """The outputs of a successful reply. Raises EdgeError if it is malformed."""
    if isinstance(header_length, str | int):
        header_length = str(header_length).encode()
    text, binary = (body, b"") if header_length is None else split_body(body, header_length)
    envelope = read_envelope(text, _RESPONSE)
    return read_tensors(envelope.outputs, text, binary, "output", envelope.model_name)
