"""`pb_utils.Tensor`, its datatypes, and the exception that all of `pb_utils` raises."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from edge.core import tensors as wire
from edge.core.tensors import Datatype, numpy_dtype, pack_strings, to_array, unpack_strings

#: In the order of Triton's numbers for them, from 1.
DATATYPES: tuple[Datatype, ...] = (
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "BYTES", "BF16",
)  # fmt: skip
_BY_DTYPE = {numpy_dtype(datatype): datatype for datatype in DATATYPES[:-1]}
_CPU_DEVICE = (1, 0)


class TritonModelException(Exception):
    """An error of the model's own, or of its use of `pb_utils`."""

    def message(self) -> str:
        return str(self)


def datatype_of(dtype: Any) -> Datatype:
    dtype = np.dtype(dtype)
    if known := _BY_DTYPE.get(dtype):
        return known
    if dtype.kind in "SU":
        return "BYTES"
    if dtype.name == "bfloat16":
        return "BF16"
    raise TritonModelException(f"NumPy dtype is not supported: {dtype}")


class Tensor:
    """A named array. It is not copied until it is sent."""

    def __init__(self, name: str, numpy_array: NDArray[Any]) -> None:
        if not name:
            raise TritonModelException("Tensor name cannot be an empty string.")
        self._name, self._array = str(name), np.asarray(numpy_array)
        self._datatype = datatype_of(self._array.dtype)

    @staticmethod
    def from_dlpack(name: str, dlpack: Any) -> "Tensor":
        """From a capsule, or from anything that has `__dlpack__`."""
        source: Any = dlpack if hasattr(dlpack, "__dlpack__") else _Capsule(dlpack)
        try:
            return Tensor(name, np.from_dlpack(source))
        except (BufferError, RuntimeError, ValueError) as error:
            raise TritonModelException(
                f"tensor {name!r} must be in the CPU's memory, with a datatype that NumPy has: {error}"
            ) from None

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> NDArray[Any]:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return DATATYPES.index(self._datatype) + 1

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, stream: object = None, **options: Any) -> Any:
        if self._datatype in ("BYTES", "BF16"):
            raise TritonModelException(f"DLPack does not have support for {self._datatype} tensors; use as_numpy()")
        return np.require(self._array, requirements="W").__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU_DEVICE


class _Capsule:
    """NumPy takes only an object that gives a capsule."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU_DEVICE


def from_wire(tensor: wire.Tensor) -> Tensor:
    return Tensor(tensor.name, to_array(tensor))


def to_wire(tensor: Tensor) -> wire.Tensor:
    """A view of numbers, which must be sent before the model's code runs again."""
    array = tensor.as_numpy()
    if tensor._datatype == "BYTES":
        return wire.Tensor(tensor.name(), "BYTES", array.shape, _packed(array))
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return wire.Tensor(tensor.name(), tensor._datatype, array.shape, data)


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> Any:
    if not input_tensor.size:
        return ()
    return _packed(input_tensor) if input_tensor.dtype.kind in "OS" else None


def deserialize_bytes_tensor(encoded_tensor: Any) -> NDArray[Any]:
    return np.array(unpack_strings(memoryview(encoded_tensor).cast("B")), dtype=object)


def _packed(array: NDArray[Any]) -> bytes:
    items = cast(list[object], array.ravel().tolist())
    return pack_strings(item if isinstance(item, bytes) else str(item).encode() for item in items)
