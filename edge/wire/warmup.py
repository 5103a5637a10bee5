"""Reads `warmup.json`: an infer request that may also hold the answers that it must get."""

from typing import Annotated

import msgspec

from edge.core.tensors import Tensor
from edge.wire.framing import read_envelope, read_tensors
from edge.wire.schemas import InferenceRequest, InferenceTensor


class WarmupFile(msgspec.Struct, frozen=True):
    inputs: list[Tensor]
    #: Any of the model's outputs, or none.
    expected: list[Tensor]
    #: None leaves it to the device and the precision.
    tolerance: float | None


class _WarmupRequest(InferenceRequest, frozen=True):
    expected: list[InferenceTensor] | None = None
    tolerance: Annotated[float, msgspec.Meta(ge=0)] | None = None


def load_warmup(data: bytes) -> WarmupFile:
    """Raises EdgeError, with a message that does not name the file."""
    envelope = read_envelope(data, msgspec.json.Decoder(_WarmupRequest))
    return WarmupFile(
        read_tensors(envelope.inputs, data, b"", "input", ""),
        read_tensors(envelope.expected or [], data, b"", "expected output", ""),
        envelope.tolerance,
    )
