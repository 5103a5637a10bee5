"""Tensors that a request places in a client's shared memory, as they are decoded. `ClientMemory` moves their bytes."""

from msgspec import Struct

from edge.core.errors import BadRequest, quoted
from edge.core.inference import RequestedOutput
from edge.core.tensors import Tensor
from edge.wire.schemas import SharedMemoryParameters


class Extent(Struct, frozen=True, gc=False):
    """A range of bytes in a registered region."""

    region: str
    offset: int
    size_bytes: int


class SharedInput(Tensor, frozen=True):
    """An input whose `data` has not been read yet. The exchange replaces it before the request goes any further."""

    extent: Extent


class SharedOutput(RequestedOutput, frozen=True, kw_only=True):
    """An output that the reply only describes."""

    extent: Extent


def extent_of(parameters: SharedMemoryParameters, role: str, name: str) -> Extent | None:
    """None for a tensor that is not in shared memory."""
    region, size_bytes = parameters.shared_memory_region, parameters.shared_memory_byte_size
    if region is None:
        if size_bytes is None and parameters.shared_memory_offset is None:
            return None
        given = "shared_memory_offset" if size_bytes is None else "shared_memory_byte_size"
        raise BadRequest(
            f"'{given}' can not be specified without 'shared_memory_region' parameter for {role} {quoted(name)}"
        )
    if size_bytes is None:
        raise BadRequest(
            "'shared_memory_byte_size' must be specified along with 'shared_memory_region' parameter "
            f"for {role} {quoted(name)}"
        )
    return Extent(region, parameters.shared_memory_offset or 0, size_bytes)
