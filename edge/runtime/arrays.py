"""Turns tensors into the arrays that a session takes, and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.core.spec import DeclaredTensor
from edge.core.tensors import Shape, Tensor, TensorSpec, from_array, reshaped_to, to_array, unpack_strings
from edge.runtime.model import Arrays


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


def reshapes(declared: Iterable[DeclaredTensor], served: Iterable[TensorSpec]) -> dict[str, tuple[Shape, Shape]]:
    """By name, for each tensor that clients see in another shape than the graph: their shape, then the graph's."""
    shapes = {each.name: (each.shape, each.reshape) for each in declared if each.reshape is not None}
    return shapes | {each.name: (each.shape or (), ()) for each in served if each.wraps_scalar}


def reshape(array: NDArray[Any], source: Shape, target: Shape) -> NDArray[Any]:
    """From one declared shape to another."""
    return array.reshape(reshaped_to(array.shape, source, target) if source.count(-1) == target.count(-1) else target)
