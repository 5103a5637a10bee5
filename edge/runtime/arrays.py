"""Turns tensors into the arrays that a session takes, and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.runtime.model import Arrays
from edge.tensors import Shape, Tensor, TensorSpec, from_array, to_array, unpack_strings


def text_array(data: bytes | memoryview, shape: Shape) -> NDArray[Any]:
    """Always `str` objects: given `bytes`, ONNX Runtime runs their `repr`, or runs one element into the next."""
    return np.array([element.decode() for element in unpack_strings(data)], dtype=object).reshape(shape)


def to_arrays(tensors: Iterable[Tensor]) -> Arrays:
    return {
        tensor.name: text_array(tensor.data, tensor.shape) if tensor.datatype == "BYTES" else to_array(tensor)
        for tensor in tensors
    }


def to_tensors(specs: Iterable[TensorSpec], arrays: Arrays) -> list[Tensor]:
    return [from_array(spec.name, spec.datatype, arrays[spec.name]) for spec in specs if spec.name in arrays]
