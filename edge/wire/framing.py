"""An HTTP body's two parts, the JSON and the binary tensors after it, read into tensors."""

import re
from typing import Any, TypeVar

import msgspec

from edge._native.tensor_json import check_binary, count_elements, parse, scan
from edge.core.errors import BadRequest, TooLarge, quoted
from edge.core.tensors import ITEM_BYTES, Datatype, Shape, Tensor
from edge.wire.regions import SharedInput, extent_of
from edge.wire.schemas import InferenceTensor, RequestOutput

Envelope = TypeVar("Envelope")
Bytes = bytes | memoryview

HEADER_LENGTH = "Inference-Header-Content-Length"
DATATYPE_NAMES = ", ".join(ITEM_BYTES)
_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*?)`(?: - at `(\$\.\w+\[\d+\])`)?", re.DOTALL)
_UNKNOWN_DATATYPE = re.compile(r"Invalid enum value .(.*). - at `(\$\.\w+\[\d+\]\.datatype)`", re.DOTALL)


def split_body(body: bytes, header_length: bytes) -> tuple[memoryview, memoryview]:
    """The JSON and the binary part, given the raw value of Inference-Header-Content-Length."""
    digits = header_length.strip().lstrip(b"0")
    if not (digits.isdigit() and len(digits) < 20 and (length := int(digits)) <= len(body)):
        raise BadRequest(
            f"{HEADER_LENGTH} must be the length of the JSON, within the body's {len(body)} bytes, "
            f"but is {quoted(header_length.decode('latin-1'))}"
        )
    view = memoryview(body)
    return view[:length], view[length:]


def read_envelope(text: Bytes, decoder: "msgspec.json.Decoder[Envelope]") -> Envelope:
    """Decodes all but the tensors' values, which `read_tensors` then takes from the same text."""
    try:
        return decoder.decode(scan(text))
    except msgspec.ValidationError as error:
        raise BadRequest(_explain(str(error), decoder.type)) from None
    except ValueError as error:
        raise BadRequest(f"malformed JSON: {error}") from None
    except OverflowError as error:
        raise TooLarge(str(error)) from None


def _explain(message: str, envelope: Any) -> str:
    """Adds the valid names to msgspec's message, and makes safe the caller's text that it quotes."""
    if match := _UNKNOWN_FIELD.fullmatch(message):
        field, path = match.groups("$")
        owner = envelope if path == "$" else RequestOutput if path.startswith("$.outputs") else InferenceTensor
        valid = ", ".join(owner.__struct_fields__)
        return f"unknown field {quoted(field)} at `{path[:80]}`; the valid fields are {valid}"
    if match := _UNKNOWN_DATATYPE.fullmatch(message):
        return f"unknown datatype {quoted(match[1])} at `{match[2]}`; the valid datatypes are {DATATYPE_NAMES}"
    return message


def read_tensors(
    entries: list[InferenceTensor], text: Bytes, binary: Bytes, role: str, model: str, may_share: bool = False
) -> list[Tensor]:
    """Binary tensors are views of `binary`, all of which they must use. `role` is their name in messages.

    With `may_share`, one that is in shared memory becomes a SharedInput.
    """
    tensors: list[Tensor] = []
    used = 0
    for entry in entries:
        size = None
        if (parameters := entry.parameters) is not None:
            size = parameters.binary_data_size
            if may_share and (extent := extent_of(parameters, role, entry.name)):
                if entry.data is not None or size is not None:
                    raise BadRequest(
                        f"{role} {quoted(entry.name)} must set only one of 'data', 'binary_data_size' "
                        "and 'shared_memory_region'"
                    )
                tensors.append(SharedInput(entry.name, entry.datatype, entry.shape, b"", extent))
                continue
        if (span := entry.data) is not None and size is None:
            try:
                data = parse(text, span, entry.datatype, entry.shape)
            except ValueError as error:
                raise BadRequest(f"{role} {quoted(entry.name)}: {error}") from None
            tensors.append(Tensor(entry.name, entry.datatype, entry.shape, data))
        elif span is not None or size is None:
            raise BadRequest(
                f"{role} {quoted(entry.name)} needs either 'data' or the parameter 'binary_data_size', "
                f"but has {'neither' if span is None else 'both'}"
            )
        elif size > len(binary) - used:
            raise BadRequest(
                f"{role} {quoted(entry.name)} has a binary_data_size of {size}, but {len(binary) - used} bytes "
                f"are left after the JSON, whose length {HEADER_LENGTH} must give"
            )
        else:
            view = binary[used : used + size]
            tensors.append(binary_tensor(entry.name, entry.datatype, entry.shape, view, role, model))
            used += size
    if used != len(binary):
        raise BadRequest(f"{len(binary) - used} bytes are left over after the JSON and every binary_data_size")
    return tensors


def binary_tensor(name: str, datatype: Datatype, shape: Shape, data: Bytes, role: str, model: str) -> Tensor:
    """A tensor of bytes from outside, checked to hold exactly the elements of its shape."""
    try:
        elements = count_elements(shape)
        if datatype != "BYTES" and len(data) != elements * ITEM_BYTES[datatype]:
            raise BadRequest(
                f"{role} byte size mismatch for {role} {quoted(name)} for model {quoted(model)}. "
                f"Expected {elements * ITEM_BYTES[datatype]}, got {len(data)}"
            )
        check_binary(data, datatype, elements)
    except ValueError as error:
        raise BadRequest(f"{role} {quoted(name)}: {error}") from None
    return Tensor(name, datatype, shape, data)
