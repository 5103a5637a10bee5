"""Tells whether two answers are the same, given how coarsely the device and the precision round."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.core.errors import quoted
from edge.runtime.model import Arrays

#: Relative. Kernels sum in an order that depends on the batch size, and GPUs multiply FP32 as TF32.
CPU_TOLERANCE = 1e-4
GPU_TOLERANCES = {"fp32": 5e-3, "fp16": 2e-2, "bf16": 1e-1, "int8": 1e-1}
#: The least for an output of one of these types, on any device.
_HALF_TOLERANCES = {"float16": 1e-2, "bfloat16": 4e-2}


def difference(alone: NDArray[Any], other: NDArray[Any], tolerance: float, scale: float = 1.0) -> str:
    """How two answers differ beyond rounding; empty if they do not. Errors count as small against `scale`."""
    if alone.shape != other.shape:
        return f"changes shape from {list(alone.shape)} to {list(other.shape)}"
    if np.array_equal(alone, other):
        return ""
    if not is_float(alone):
        return "changes"
    tolerance = max(tolerance, _HALF_TOLERANCES.get(alone.dtype.name, 0))
    first, second = alone.astype(np.float64).ravel(), other.astype(np.float64).ravel()
    close = np.isclose(second, first, rtol=tolerance, atol=tolerance * max(typical_size(first), scale), equal_nan=True)
    return "" if close.all() else f"moves by {np.abs(first[~close] - second[~close]).max():.2g}"


def first_difference(expected: Arrays, got: Arrays, tolerance: float) -> str:
    """As `difference`, over every output of a run."""
    for name, array in expected.items():
        if change := difference(array, got[name], tolerance, error_scale([array])):
            return f"output {quoted(name)} {change}"
    return ""


def typical_size(values: NDArray[Any]) -> float:
    """The median magnitude. An element near zero is the difference of larger terms, so it carries their error."""
    sizes = np.abs(values[np.isfinite(values)])
    return float(np.partition(sizes, sizes.size // 2)[sizes.size // 2]) if sizes.size else 0.0


def error_scale(answers: list[NDArray[Any]]) -> float:
    """1, or less for an output whose every value is smaller."""
    if not is_float(answers[0]):
        return 1.0
    return min(1.0, max(float(np.nan_to_num(np.abs(each.astype(np.float64))).max(initial=0)) for each in answers))


def is_float(array: NDArray[Any]) -> bool:
    return "float" in array.dtype.name
