"""Pads a request's inputs up to a length bucket, and trims its outputs back."""

import struct
from math import prod

from edge.core.spec import Padding
from edge.core.tensors import ITEM_BYTES, Datatype, Tensor

_FORMATS = {
    "BOOL": "<?", "UINT8": "<B", "UINT16": "<H", "UINT32": "<I", "UINT64": "<Q",
    "INT8": "<b", "INT16": "<h", "INT32": "<i", "INT64": "<q", "FP16": "<e", "FP32": "<f", "FP64": "<d",
}  # fmt: skip
# Padding is done on the loop, a piece at a time, and it only saves runs. A request past these gains nothing from it.
_MAX_PIECES = 4096
_MAX_BYTES = 16 << 20


def is_cheap(inputs: list[Tensor], padding: Padding) -> bool:
    for tensor in inputs:
        if (rule := padding.inputs.get(tensor.name)) and rule.axis < len(tensor.shape):
            size_bytes, length = len(tensor.data), tensor.shape[rule.axis]
            if not size_bytes or prod(tensor.shape[: rule.axis]) > _MAX_PIECES:
                return False
            if size_bytes // length * max(padding.buckets) > _MAX_BYTES:
                return False
    return True


def pad(inputs: list[Tensor], padding: Padding) -> tuple[list[Tensor], int]:
    """The padded inputs and their true length, for a `padding` that the model's load has checked.

    The length is -1, and the inputs are unchanged, when they are empty, outgrow every bucket or disagree about it.
    """
    rules = padding.inputs
    length = -1
    for tensor in inputs:
        if (rule := rules.get(tensor.name)) is not None:
            if rule.axis >= len(tensor.shape) or length not in (-1, tensor.shape[rule.axis]):
                return inputs, -1
            length = tensor.shape[rule.axis]
    bucket = 0
    for candidate in padding.buckets:
        if candidate >= length and (candidate < bucket or not bucket):
            bucket = candidate
    if length <= 0 or not bucket:
        return inputs, -1
    if bucket == length:
        return inputs, length
    padded = []
    for tensor in inputs:
        if (rule := rules.get(tensor.name)) is not None:
            tensor = _resize(tensor, rule.axis, bucket, element_bytes(tensor.datatype, rule.value))
        padded.append(tensor)
    return padded, length


def trim(outputs: list[Tensor], padding: Padding, length: int) -> list[Tensor]:
    """Cuts the named outputs back to the length that `pad` gave."""
    if length < 0:
        return outputs
    trimmed = []
    for tensor in outputs:
        rule = padding.outputs.get(tensor.name)
        if rule is not None and rule.axis < len(tensor.shape) and tensor.shape[rule.axis] > length:
            tensor = _resize(tensor, rule.axis, length, b"")
        trimmed.append(tensor)
    return trimmed


def element_bytes(datatype: Datatype, value: int | float) -> bytes:
    """Raises ValueError if the datatype cannot hold the value."""
    try:
        if datatype == "BF16":
            return struct.pack("<f", value)[2:]
        return struct.pack(_FORMATS[datatype], int(value) if value % 1 == 0 else value)
    except (KeyError, OverflowError, struct.error):
        raise ValueError(f"{datatype} cannot hold {value}") from None


def _resize(tensor: Tensor, axis: int, size: int, fill: bytes) -> Tensor:
    shape = tensor.shape
    runs, inner = prod(shape[:axis]), prod(shape[axis + 1 :])
    step_bytes = inner * ITEM_BYTES[tensor.datatype]
    run_bytes, kept_bytes = shape[axis] * step_bytes, min(shape[axis], size) * step_bytes
    tail = fill * ((size - shape[axis]) * inner)
    if runs == 1:
        data = bytes(tensor.data[:kept_bytes]) + tail
    elif runs == 0 or run_bytes == 0:
        data = b""
    else:
        whole = memoryview(tensor.data)
        data = tail.join([whole[start : start + kept_bytes] for start in range(0, runs * run_bytes, run_bytes)]) + tail
    return Tensor(tensor.name, tensor.datatype, (*shape[:axis], size, *shape[axis + 1 :]), data)
