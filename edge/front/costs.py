"""What the steps of a large call take in memory, for its charges."""

from math import prod

from edge.core.inference import InferRequest, Outcome
from edge.core.tensors import Tensor
from edge.wire.outputs import MAX_CLASSIFICATION_ELEMENTS

#: What a reply that is written in pieces holds besides its outputs.
PIECE_BYTES = 4 << 20
# A string becomes an object in the front or the worker, however short it is.
_ELEMENT_BYTES = 64
# Ranking a score takes its index, and two copies of it as a double at most.
_SCORE_BYTES = 24
_CLASS_BYTES = 192


def tensor_bytes(request: InferRequest) -> int:
    """What a request's inputs take besides its body, of which a view is a part."""
    size_bytes = 0
    for tensor in request.inputs:
        if isinstance(tensor.data, bytes):
            size_bytes += len(tensor.data)
        if tensor.datatype == "BYTES":
            size_bytes += string_bytes(tensor)
    for name, value in request.parameters.items():
        size_bytes += 2 * _ELEMENT_BYTES + len(name) + len(str(value))
    return size_bytes


def string_bytes(tensor: Tensor) -> int:
    """What the elements of a BYTES tensor take besides its data."""
    return prod(tensor.shape) * _ELEMENT_BYTES


def encoding_bytes(outcome: Outcome) -> int:
    """What making a reply takes for a moment, where it is more than a piece's worth."""
    size_bytes, ranked = 0, {output.name for output in outcome.request.outputs if output.classification}
    is_handled = outcome.facts is not None and outcome.facts.signature.gives_replies
    for tensor in outcome.outputs:
        elements = prod(tensor.shape)
        if tensor.name in ranked:
            size_bytes += elements * _SCORE_BYTES + min(elements, MAX_CLASSIFICATION_ELEMENTS) * _CLASS_BYTES
        elif is_handled:
            size_bytes += 2 * len(tensor.data) + elements * _ELEMENT_BYTES
    return size_bytes
