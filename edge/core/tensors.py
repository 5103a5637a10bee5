"""Datatypes, tensors and signatures."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from edge.core.errors import LoadError, quoted

if TYPE_CHECKING:
    from numpy.typing import NDArray

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "BF16", "FP32", "FP64", "BYTES",
]  # fmt: skip
Shape = tuple[int, ...]

#: Bytes per element; 0 for BYTES, whose elements vary in length.
ITEM_BYTES: dict[str, int] = {
    "BOOL": 1, "UINT8": 1, "UINT16": 2, "UINT32": 4, "UINT64": 8, "INT8": 1, "INT16": 2, "INT32": 4, "INT64": 8,
    "FP16": 2, "BF16": 2, "FP32": 4, "FP64": 8, "BYTES": 0,
}  # fmt: skip
#: Every tensor in a worker's slot starts at a multiple of this.
ALIGNMENT_BYTES = 64
_NUMPY_NAMES = {"BOOL": "bool", "FP16": "float16", "FP32": "float32", "FP64": "float64", "BYTES": "object"}
_LENGTH = struct.Struct("<I")


class Tensor(Struct, frozen=True, gc=False):
    """A tensor in the one form that every protocol and the worker slots share.

    `data` is row-major and little-endian; each BYTES element is a uint32 length and then its bytes. Whoever makes a
    Tensor has checked that `data` holds exactly the elements of `shape`, and nobody writes to it afterwards.
    """

    name: str
    datatype: Datatype
    shape: Shape
    data: bytes | memoryview


class TensorSpec(Struct, frozen=True):
    """One input or output as clients see it. -1 is an axis of any size; a shape of None has an unknown rank."""

    name: str
    datatype: Datatype
    shape: Shape | None
    optional: bool = False
    #: The class of each position along the last axis.
    classes: tuple[str | int, ...] | None = None
    #: The graph has a scalar here, and `shape` is how `config.pbtxt` declares it: Triton writes one as [1].
    wraps_scalar: bool = False


class Signature(Struct, frozen=True):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    #: The model or its config declares that all required inputs have the same first axis.
    shares_rows: bool = False
    #: BYTES inputs are ONNX strings and must be UTF-8. False where code reads them, and may take files.
    text_only: bool = True
    #: `config.pbtxt` has `max_batch_size: 0`, which says that no first axis is a batch axis.
    denies_batch_axis: bool = False
    #: The outputs whose first axis counts something other than the request's rows, such as detections.
    rowless_outputs: tuple[str, ...] = ()

    @property
    def gives_replies(self) -> bool:
        """Its outputs are a handler's: bodies, and their content types."""
        return not self.text_only and self.outputs == REPLY_OUTPUTS


REPLY_OUTPUTS = (TensorSpec("result", "BYTES", (-1,)), TensorSpec("content_type", "BYTES", (-1,)))


def named_tensor(subject: str, role: str, name: str, specs: tuple[TensorSpec, ...]) -> TensorSpec:
    """The input or output that a setting names. Raises LoadError."""
    if spec := next((spec for spec in specs if spec.name == name), None):
        return spec
    names = ", ".join(quoted(spec.name) for spec in specs[:20])
    raise LoadError(f"{subject} is not in the model, whose {role}s are {names}")


def to_keep(data: bytes | memoryview) -> bytes | memoryview:
    """For data that outlives its request. A view is copied unless it is nearly all of the bytes that it keeps alive."""
    is_whole = isinstance(data, memoryview) and type(data.obj) is bytes and len(data.obj) - len(data) <= len(data) >> 6
    return data if is_whole else bytes(data)


def pack_strings(elements: Iterable[bytes]) -> bytes:
    # `join` would hold over a hundred bytes for each element.
    packed = io.BytesIO()
    for element in elements:
        packed.write(_LENGTH.pack(len(element)))
        packed.write(element)
    return packed.getvalue()


def unpack_strings(data: bytes | memoryview) -> list[bytes]:
    elements, position = [], 0
    while position < len(data):
        start = position + _LENGTH.size
        position = start + _LENGTH.unpack_from(data, position)[0]
        elements.append(bytes(data[start:position]))
    return elements


# numpy is imported on first use, because the front serves tensors without it.
def numpy_dtype(datatype: Datatype) -> Any:
    import numpy as np

    if datatype == "BF16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(_NUMPY_NAMES.get(datatype, datatype.lower()))


def to_array(tensor: Tensor) -> NDArray[Any]:
    """A view of the tensor's data; for BYTES, an object array of `bytes`."""
    import numpy as np

    if tensor.datatype == "BYTES":
        return np.array(unpack_strings(tensor.data), dtype=object).reshape(tensor.shape)
    return np.frombuffer(tensor.data, numpy_dtype(tensor.datatype)).reshape(tensor.shape)


def from_array(name: str, datatype: Datatype, array: NDArray[Any]) -> Tensor:
    """Copies an array that already has the dtype of `datatype`. BYTES elements may be `str` or `bytes`."""
    if datatype == "BYTES":
        data = pack_strings(item.encode() if isinstance(item, str) else item for item in array.flat)
    else:
        data = array.tobytes()
    return Tensor(name, datatype, array.shape, data)


def reshaped_to(shape: Shape, source: Shape, target: Shape) -> Shape:
    """What a shape that fits one declared shape becomes under another. Their axes of any size correspond in order."""
    sizes = (size for size, declared in zip(shape, source, strict=True) if declared == -1)
    return tuple([next(sizes) if declared == -1 else declared for declared in target])
