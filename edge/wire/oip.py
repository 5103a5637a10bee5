"""The Open Inference Protocol over HTTP: inference requests from bodies, and replies to them.

Every function here raises only EdgeError, and is safe to call from any thread.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from edge._native.tensor_json import check_text, count_commas, write_response
from edge.core.call import Call, Endpoint, Reply
from edge.core.errors import BadRequest, EdgeError, quoted
from edge.core.inference import InferRequest, ModelFacts, Outcome
from edge.core.spec import ModelSpec
from edge.core.tensors import ITEM_BYTES, Shape, Signature, Tensor, TensorSpec, pack_strings
from edge.wire.framing import (
    HEADER_LENGTH,
    Bytes,
    binary_tensor,
    read_envelope,
    read_tensors,
    split_body,
)
from edge.wire.json_pieces import WHOLE_BYTES, write_flat
from edge.wire.outputs import select_outputs
from edge.wire.parameters import apply_parameters, own_json_parameters, requested_output
from edge.wire.regions import SharedOutput
from edge.wire.schemas import InferenceRequest, RequestParameters


class _KnownParameters(RequestParameters, frozen=True, forbid_unknown_fields=True):
    pass


class _UsualRequest(InferenceRequest, frozen=True):
    """One with no parameters of the caller's own, which are thus looked for only where there are some."""

    parameters: _KnownParameters | None = None


class _AnyParameters(msgspec.Struct):
    parameters: dict[str, Any]


_REQUEST = msgspec.json.Decoder(InferenceRequest)
_USUAL_REQUEST: "msgspec.json.Decoder[InferenceRequest]" = msgspec.json.Decoder(_UsualRequest)
_ANY_PARAMETERS = msgspec.json.Decoder(_AnyParameters)
_LENGTH_HEADER = HEADER_LENGTH.lower().encode()
_BINARY_TYPE = b"content-type: application/octet-stream\r\n" + _LENGTH_HEADER + b": %d\r\n"
_JSON_TYPE = b"content-type: application/json\r\n"
_ERROR_LINES = {401: b"www-authenticate: Bearer\r\n", 503: b"retry-after: 1\r\n"}
# Binary tensors are not copied, so up to this size only the JSON before them takes any time.
QUICK_BINARY_BYTES = 4 << 20


class InferEndpoint(Endpoint):
    """`/v2/models/NAME/infer`: JSON, with or without binary tensors after it, or one raw tensor."""

    def decode(self, call: Call, body: bytes, model: tuple[ModelSpec, ModelFacts] | None) -> InferRequest:
        if model is not None:
            return decode_raw_request(body, model[1].signature, call.model, call.version)
        return decode_request(body, call.header(_LENGTH_HEADER), call.model, call.version)

    def encode(self, call: Call, outcome: Outcome) -> Reply:
        job = outcome  # Compiled as a Job, which every Servable ends.
        facts = job.facts
        assert facts is not None
        outputs, are_binary = _chosen_outputs(job.request, job.outputs, facts.signature)
        if _text_bytes(outputs, are_binary) > WHOLE_BYTES:
            return _long_reply(job.request, job.version, outputs, are_binary)
        chunks, json_bytes = _write_whole(job.request, job.version, outputs, are_binary)
        return Reply(200, _JSON_TYPE if json_bytes is None else _BINARY_TYPE % json_bytes, chunks)

    def encode_error(self, call: Call, error: EdgeError) -> Reply:
        return encode_error(error)

    def needs_model(self, call: Call) -> bool:
        return call.header(_LENGTH_HEADER) == b"0"

    def decoding_bytes(self, call: Call, body: bytes) -> int:
        length = call.headers.get(_LENGTH_HEADER)
        # The raw form may be copied into one string.
        if length == b"0":
            return len(body)
        text = body if length is None else split_body(body, length)[0]
        return len(text) + 8 * count_commas(text)

    def is_quick_to_decode(self, call: Call, body: bytes) -> bool:
        return 0 < len(call.headers.get(_LENGTH_HEADER, b"")) < 5 and call.size_bytes <= QUICK_BINARY_BYTES


def encode_error(error: EdgeError) -> Reply:
    return error_reply(error, "error", {})


def error_reply(error: EdgeError, message_key: str, other_fields: dict[str, object]) -> Reply:
    """A JSON error in any dialect's shape, with the headers that its status calls for."""
    body = msgspec.json.encode(other_fields | {message_key: str(error).encode(errors="backslashreplace").decode()})
    return Reply(error.status, _JSON_TYPE + _ERROR_LINES.get(error.status, b""), [body], error)


def decode_request(body: bytes, header_length: bytes | None, model: str, version: str) -> InferRequest:
    """`header_length` is the raw value of Inference-Header-Content-Length. Binary tensors are views of `body`."""
    text, binary = (body, b"") if header_length is None else split_body(body, header_length)
    try:
        envelope, own = read_envelope(text, _USUAL_REQUEST), None
    except BadRequest:
        envelope = read_envelope(text, _REQUEST)
        own = own_json_parameters(read_envelope(text, _ANY_PARAMETERS).parameters)
    inputs = read_tensors(envelope.inputs, text, binary, "input", model, True)
    request = InferRequest(model, version, inputs, envelope.id or "")
    if envelope.parameters is not None:
        apply_parameters(request, envelope.parameters)
        if own:
            request.parameters = own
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
    outputs, are_binary = _chosen_outputs(request, outputs, signature)
    return _write_whole(request, version, outputs, are_binary)


def _chosen_outputs(
    request: InferRequest, outputs: list[Tensor], signature: Signature
) -> tuple[list[Tensor], Sequence[bool | None]]:
    """With a flag for each that says whether it is binary, or with no flags if none is. None is for shared memory."""
    if wanted := request.outputs:
        if len(outputs) < len(signature.outputs):
            computed = {tensor.name for tensor in outputs}
            wanted = [output for output in wanted if output.name in computed]
        flags = [None if type(output) is SharedOutput else output.binary for output in wanted]
        return select_outputs(request, outputs, signature), flags
    return outputs, [True] * len(outputs) if request.binary_outputs else ()


def _text_bytes(outputs: list[Tensor], are_binary: Sequence[bool | None]) -> int:
    size_bytes = 0
    for index, tensor in enumerate(outputs):
        if not (are_binary and are_binary[index]):
            size_bytes += len(tensor.data)
    return size_bytes


def _long_reply(request: InferRequest, version: str, outputs: list[Tensor], are_binary: Sequence[bool | None]) -> Reply:
    flags = are_binary or [False] * len(outputs)
    # With no data, each tensor that is text leaves a mark in the envelope, where its values go.
    hollow, texts, binary = [], [], []
    for tensor, is_binary in zip(outputs, flags, strict=True):
        if is_binary:
            binary.append(tensor.data)
        elif is_binary is not None:
            _check_writable(tensor)
            texts.append(tensor)
        hollow.append(tensor if is_binary else Tensor(tensor.name, tensor.datatype, tensor.shape, b""))
    around = write_response(request.model, version, request.id, hollow, flags).split(b'],"data":[]')
    if sum(map(len, binary)):
        # The length of the JSON comes before it, so it is written twice.
        reply = Reply(200, _BINARY_TYPE % sum(map(len, _write_pieces(around, texts, []))), [])
    else:
        reply = Reply(200, _JSON_TYPE, [])
    reply.pieces = _write_pieces(around, texts, binary)
    return reply


def _check_writable(tensor: Tensor) -> None:
    try:
        if tensor.datatype == "BYTES":
            check_text(tensor.data)
    except ValueError as error:
        raise BadRequest(
            f"tensor {quoted(tensor.name)} cannot be written as JSON: {error}; "
            "ask for it as binary, with the parameter 'binary_data'"
        ) from None


def _write_pieces(around: list[bytes], texts: list[Tensor], binary: list[Bytes]) -> Iterator[bytes]:
    for before, tensor in zip(around, texts, strict=False):
        yield before + b'],"data":'
        yield from write_flat(tensor.data, tensor.datatype)
    yield around[-1]
    for data in binary:
        for start in range(0, len(data), WHOLE_BYTES):
            yield bytes(data[start : start + WHOLE_BYTES])


def _write_whole(
    request: InferRequest, version: str, outputs: list[Tensor], are_binary: Sequence[bool | None]
) -> tuple[list[bytes | memoryview], int | None]:
    chunks: list[Bytes] = [write_response(request.model, version, request.id, outputs, are_binary)]
    for index, is_binary in enumerate(are_binary):
        if is_binary and (data := outputs[index].data):
            chunks.append(data)
    return chunks, len(chunks[0]) if len(chunks) > 1 else None
