"""Inference requests from, and replies to, HTTP bodies of the Open Inference Protocol.

Every function here raises only EdgeError, and is safe to call from any thread.
"""

import math
from typing import cast

import msgspec

from edge.core.errors import BadRequest, quoted
from edge.core.inference import InferRequest
from edge.core.tensors import ITEM_BYTES, Shape, Signature, Tensor, TensorSpec, pack_strings
from edge.wire.framing import (
    HEADER_LENGTH,
    Bytes,
    binary_entry,
    binary_tensor,
    join_body,
    json_entry,
    read_envelope,
    read_tensors,
    split_body,
)
from edge.wire.outputs import select_outputs
from edge.wire.parameters import apply_parameters, requested_output
from edge.wire.schemas import InferenceRequest, InferenceResponse, InferenceTensor

_REQUEST = msgspec.json.Decoder(InferenceRequest)
_RESPONSE = msgspec.json.Decoder(InferenceResponse)


def decode_request(body: bytes, header_length: bytes | None, model: str, version: str) -> InferRequest:
    """`header_length` is the raw value of Inference-Header-Content-Length. Binary tensors are views of `body`."""
    text, binary = (body, b"") if header_length is None else split_body(body, header_length)
    envelope = read_envelope(text, _REQUEST)
    inputs = read_tensors(envelope.inputs, text, binary, "input", model)
    request = InferRequest(model, version, inputs, envelope.id or "")
    if envelope.parameters is not None:
        apply_parameters(request, envelope.parameters)
    if envelope.outputs:
        request.outputs = [
            requested_output(output.name, output.parameters, request.binary_outputs) for output in envelope.outputs
        ]
    return request


def decode_raw_request(body: bytes, signature: Signature, model: str, version: str) -> InferRequest:
    """Triton's raw form: the body is the bytes of the model's one input, or its one BYTES element."""
    required = [spec for spec in signature.inputs if not spec.optional] or signature.inputs
    if len(required) != 1:
        raise BadRequest(
            f"a raw request ({HEADER_LENGTH}: 0) needs a model with one input, "
            f"but model {quoted(model)} has {len(required)}"
        )
    spec = required[0]
    if spec.datatype == "BYTES":
        shape = (1,) if spec.shape is None else (1,) * len(spec.shape)
        body = pack_strings([body])
    else:
        shape = _raw_shape(spec, len(body))
    tensor = binary_tensor(spec.name, spec.datatype, shape, body, "input", model)
    return InferRequest(model, version, [tensor], binary_outputs=True)


def _raw_shape(spec: TensorSpec, size_bytes: int) -> Shape:
    dims = [-1] if spec.shape is None else list(spec.shape)
    if dims.count(-1) > 1 and dims[0] == -1:
        dims[0] = 1
    if dims.count(-1) > 1:
        raise BadRequest(
            f"a raw request ({HEADER_LENGTH}: 0) cannot give the shape of input {quoted(spec.name)}, "
            "which has more than one variable axis besides the first"
        )
    if -1 in dims:
        step_bytes = abs(math.prod(dims)) * ITEM_BYTES[spec.datatype]
        if not step_bytes or size_bytes % step_bytes:
            raise BadRequest(
                f"a raw request for input {quoted(spec.name)} must be a multiple of {step_bytes} bytes, "
                f"but has {size_bytes}"
            )
        dims[dims.index(-1)] = size_bytes // step_bytes
    return tuple(dims)


def encode_response(
    request: InferRequest, version: str, outputs: list[Tensor], signature: Signature
) -> tuple[list[bytes | memoryview], int | None]:
    """The reply's chunks, and the length of its JSON if binary tensors follow. `outputs` are as in `Outcome`."""
    if wanted := request.outputs:
        outputs = select_outputs(request, outputs, signature)
    entries: list[InferenceTensor] = []
    binary: list[Bytes] = []
    for tensor in outputs:
        if wanted[len(entries)].binary if wanted else request.binary_outputs:
            entries.append(binary_entry(tensor))
            binary.append(tensor.data)
        else:
            entries.append(json_entry(tensor))
    return join_body(InferenceResponse(request.model, version, entries, request.id), binary)


def locate_tensors(body: bytes, header_length: bytes | None, is_reply: bool) -> list[tuple[str, int, int, bool]]:
    """Each tensor of a body that is known to be valid: its name, where its values start and end, and if as binary."""
    text = body if header_length is None else split_body(body, header_length)[0]
    entries = read_envelope(text, _RESPONSE).outputs if is_reply else read_envelope(text, _REQUEST).inputs
    places, position = [], len(text)
    for entry in entries:
        if entry.parameters and (size := entry.parameters.binary_data_size) is not None:
            places.append((entry.name, position, position + size, True))
            position += size
        else:
            start, end, _ = cast(list[int], entry.data)
            places.append((entry.name, start, end, False))
    return places
