"""Inference requests and replies to and from the protocol's gRPC messages."""

import struct
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import DecodeError

from edge._native.infer_message import read_usual_request, split_raw_contents, write_response
from edge._native.tensor_json import count_elements
from edge.core.errors import BadRequest, quoted
from edge.core.inference import InferRequest
from edge.core.tensors import ITEM_BYTES, Datatype, Shape, Signature, Tensor, pack_strings, unpack_strings
from edge.wire.framing import DATATYPE_NAMES, Bytes, binary_tensor
from edge.wire.outputs import select_outputs
from edge.wire.parameters import apply_parameters, own_parameter_names, requested_output
from edge.wire.regions import Extent, SharedInput, extent_of
from edge.wire.schemas import OutputParameters, RequestParameters, SharedMemoryParameters
from edge.wire.triton_messages import service_pb2

Parameters = TypeVar("Parameters", bound=msgspec.Struct)

#: The field of InferTensorContents and the `struct` code for each datatype. FP16 and BF16 have no field.
_TYPED_CONTENTS = {
    "BOOL": ("bool_contents", "?"),
    "UINT8": ("uint_contents", "B"),
    "UINT16": ("uint_contents", "H"),
    "UINT32": ("uint_contents", "I"),
    "UINT64": ("uint64_contents", "Q"),
    "INT8": ("int_contents", "b"),
    "INT16": ("int_contents", "h"),
    "INT32": ("int_contents", "i"),
    "INT64": ("int64_contents", "q"),
    "FP32": ("fp32_contents", "f"),
    "FP64": ("fp64_contents", "d"),
    "BYTES": ("bytes_contents", ""),
}
# Typed values become Python objects this many at a time, which bounds both memory and each hold on the GIL.
_SLICE_ELEMENTS = 16384
# As many as fit in the JSON envelope, near enough; no model has so many.
_MAX_TENSORS = 16384
# One more than a shape may have, so that a longer one is refused without being read.
_AXES_READ = 33


def parse_message(message_class: Any, data: bytes) -> Any:
    try:
        return message_class.FromString(data)
    except DecodeError:
        raise BadRequest(f"the message is not a valid {message_class.DESCRIPTOR.name}") from None


def decode_request(data: bytes) -> InferRequest:
    """Decodes a ModelInferRequest, whose large raw tensors become views of `data`. Raises only EdgeError."""
    if usual := read_usual_request(data):
        request, rest = usual
        return _apply_options(request, parse_message(service_pb2.ModelInferRequest, rest)) if rest else request
    rest, raw = split_raw_contents(data)
    return decode_message(parse_message(service_pb2.ModelInferRequest, rest), raw)


def decode_message(message: Any, raw: list[Bytes]) -> InferRequest:
    """Applies every rule to a parsed ModelInferRequest. `raw` are the raw contents that were taken from its start."""
    if max(len(message.inputs), len(message.outputs), len(message.raw_input_contents)) > _MAX_TENSORS:
        raise BadRequest(f"a request names at most {_MAX_TENSORS} inputs and as many outputs")
    inputs = _read_inputs(message, [*raw, *message.raw_input_contents])
    return _apply_options(InferRequest(message.model_name, message.model_version, inputs, message.id), message)


def _apply_options(request: InferRequest, message: Any) -> InferRequest:
    if message.parameters:
        apply_parameters(request, _read_parameters(message.parameters, RequestParameters))
        if names := own_parameter_names(message.parameters):
            request.parameters = _values(message.parameters, names)
    if message.outputs:
        request.outputs = [
            requested_output(output.name, _read_parameters(output.parameters, OutputParameters), request.binary_outputs)
            for output in message.outputs
        ]
    return request


def _read_parameters(parameters: Any, schema: type[Parameters]) -> Parameters:
    if not parameters:
        return schema()
    try:
        return msgspec.convert(_values(parameters, schema.__struct_fields__), schema)
    except msgspec.ValidationError as error:
        raise BadRequest(f"invalid parameter: {error}") from None


def _values(parameters: Any, names: Iterable[str]) -> dict[str, Any]:
    return {
        name: getattr(parameters[name], choice)
        for name in names
        if name in parameters and (choice := parameters[name].WhichOneof("parameter_choice"))
    }


def _read_inputs(message: Any, raw: list[Bytes]) -> list[Tensor]:
    entries = message.inputs
    extents = [_read_extent(entry) if entry.parameters else None for entry in entries]
    for entry in entries:
        if raw and entry.HasField("contents") and entry.contents.ListFields():
            raise BadRequest(
                f"contents field must not be specified when using raw_input_contents for {quoted(entry.name)} "
                f"for model {quoted(message.model_name)}"
            )
    if raw and len(raw) != (count := extents.count(None)):
        others = " that are not in shared memory" if any(extents) else ""
        raise BadRequest(
            f"raw_input_contents needs one entry for each of the {count} inputs{others}, but has {len(raw)}"
        )
    tensors: list[Tensor] = []
    unused = iter(raw)
    for entry, extent in zip(entries, extents, strict=True):
        name, datatype, shape = entry.name, entry.datatype, tuple(entry.shape[:_AXES_READ])
        if datatype not in ITEM_BYTES:
            raise BadRequest(
                f"unknown datatype {quoted(datatype)} for input {quoted(name)}; "
                f"the valid datatypes are {DATATYPE_NAMES}"
            )
        if extent:
            tensors.append(SharedInput(name, datatype, shape, b"", extent))
        elif not raw:
            tensors.append(Tensor(name, datatype, shape, _pack_contents(name, datatype, shape, entry.contents)))
        else:
            tensors.append(binary_tensor(name, datatype, shape, next(unused), "input", message.model_name))
    return tensors


def _read_extent(entry: Any) -> Extent | None:
    extent = extent_of(_read_parameters(entry.parameters, SharedMemoryParameters), "input", entry.name)
    if extent and entry.contents.ListFields():
        raise BadRequest(f"unexpected 'content' provided when using shared memory for input {quoted(entry.name)}")
    return extent


def _pack_contents(name: str, datatype: Datatype, shape: Shape, contents: Any) -> bytes:
    try:
        elements = count_elements(shape)
    except ValueError as error:
        raise BadRequest(f"input {quoted(name)}: {error}") from None
    field, code = _TYPED_CONTENTS.get(datatype, ("raw_input_contents", ""))
    for descriptor, _ in contents.ListFields():
        if descriptor.name != field:
            raise BadRequest(f"input {quoted(name)}: {datatype} values belong in {field}, not {descriptor.name}")
    values = getattr(contents, field, ())
    if len(values) != elements:
        raise BadRequest(
            f"input {quoted(name)}: shape {list(shape)} needs {elements} values, but {field} has {len(values)}"
        )
    parts = []
    for start in range(0, elements, _SLICE_ELEMENTS):
        part = values[start : start + _SLICE_ELEMENTS]
        try:
            parts.append(struct.pack(f"<{len(part)}{code}", *part) if code else pack_strings(part))
        except struct.error:
            span = 256 ** ITEM_BYTES[datatype]
            low = 0 if datatype.startswith("U") else -span // 2
            found = next(value for value in part if not low <= value < low + span)
            raise BadRequest(
                f"input {quoted(name)}: expected an integer from {low} to {low + span - 1} for {datatype}, "
                f"found {found}"
            ) from None
    return b"".join(parts)


def encode_response(
    request: InferRequest, version: str, outputs: list[Tensor], signature: Signature, is_streamed: bool = False
) -> list[Bytes]:
    """The chunks of a ModelInferResponse, or of a stream's message that holds one. `outputs` are all of the model's."""
    if request.outputs:
        outputs = select_outputs(request, outputs, signature)
    return write_response(request.model, version, request.id, outputs, is_streamed)


def encode_stream_response(request: InferRequest, version: str, outputs: list[Tensor], is_final: bool) -> list[Bytes]:
    """A stream's message with just these outputs, which says whether it is the request's last."""
    return write_response(request.model, version, request.id, outputs, True, is_final)


def encode_stream_error(request_id: str, text: str, is_final: bool = True) -> bytes:
    response = {"id": request_id, "parameters": {"triton_final_response": {"bool_param": is_final}}}
    return bytes(service_pb2.ModelStreamInferResponse(error_message=text, infer_response=response).SerializeToString())


def request_message(request: InferRequest) -> Any:
    """A ModelInferRequest, with typed contents if it can have them, that asks for the same answer as `request`."""
    message = service_pb2.ModelInferRequest(model_name=request.model, model_version=request.version, id=request.id)
    _add_typed_tensors(message.inputs, message.raw_input_contents, request.inputs)
    for wanted in request.outputs:
        entry = message.outputs.add(name=wanted.name)
        if wanted.classification:
            entry.parameters["classification"].int64_param = wanted.classification
    if request.timeout_s:
        message.parameters["timeout"].int64_param = min(round(request.timeout_s * 1e6), 2**63 - 1)
    return message


def response_message(model: str, version: str, id: str, outputs: list[Tensor]) -> Any:
    """A ModelInferResponse, with typed contents if it can have them."""
    message = service_pb2.ModelInferResponse(model_name=model, model_version=version, id=id)
    _add_typed_tensors(message.outputs, message.raw_output_contents, outputs)
    return message


def _add_typed_tensors(entries: Any, raw: Any, tensors: list[Tensor]) -> None:
    """The protocol allows no mixing, so one FP16 or BF16 tensor makes all of them raw."""
    if any(tensor.datatype not in _TYPED_CONTENTS for tensor in tensors):
        for tensor in tensors:
            entries.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
            raw.append(bytes(tensor.data))
        return
    for tensor in tensors:
        field, code = _TYPED_CONTENTS[tensor.datatype]
        values = getattr(entries.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape).contents, field)
        if not code:
            values.extend(unpack_strings(tensor.data))
            continue
        item_bytes = ITEM_BYTES[tensor.datatype]
        elements = len(tensor.data) // item_bytes
        for start in range(0, elements, _SLICE_ELEMENTS):
            count = min(_SLICE_ELEMENTS, elements - start)
            values.extend(struct.unpack_from(f"<{count}{code}", tensor.data, start * item_bytes))
