"""Checks what a handler's `preprocess` returns against the model's signature."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from edge.core.tensors import Signature, TensorSpec, numpy_dtype
from edge.handler import BadInput
from edge.runtime.model import Arrays


class BrokenContract(Exception):
    """The handler is at fault, and the message is fit to show a caller."""

    def __init__(self, message: str, *, may_be_data: bool = False) -> None:
        super().__init__(message)
        #: Other data might have kept the contract.
        self.may_be_data = may_be_data


class Feed(Struct, frozen=True):
    """One file, made ready for the model."""

    inputs: Arrays
    #: The underscore entries, which go to `postprocess`.
    notes: dict[str, Any]
    #: The first axis that all inputs share; 0 if there is none, and then the feed runs alone.
    rows: int


def checked_feed(returned: object, signature: Signature) -> Feed:
    if not isinstance(returned, Mapping):
        raise BrokenContract(f"preprocess returned {type(returned).__name__}; expected a dict of arrays by input name")
    rest = dict(returned)
    names = [spec.name for spec in signature.inputs]
    inputs = {}
    for spec in signature.inputs:
        if spec.name in rest:
            inputs[spec.name] = _checked_array(rest.pop(spec.name), spec)
        elif not spec.optional:
            raise BrokenContract(f"preprocess returned no input {spec.name!r}; the model takes {names}")
    for name in rest:
        if not (isinstance(name, str) and name.startswith("_")):
            raise BrokenContract(f"preprocess returned the unknown input {name!r}; the model takes {names}")
    first_axes = {array.shape[0] if array.ndim else 0 for array in inputs.values()}
    # The probe ran without optional inputs, so nothing says that their first axis counts rows.
    overrides = any(spec.optional and spec.name in inputs for spec in signature.inputs)
    return Feed(inputs, rest, first_axes.pop() if len(first_axes) == 1 and not overrides else 0)


def _checked_array(value: object, spec: TensorSpec) -> NDArray[Any]:
    given = f"preprocess returned input {spec.name!r}"
    if not isinstance(value, np.ndarray | np.generic):
        raise BrokenContract(f"{given} as {type(value).__name__}; expected a numpy array")
    # A copy, because a handler that reuses a buffer would otherwise give every caller the last one's input.
    array = np.array(value, order="C")
    if spec.datatype == "BYTES":
        if not all(isinstance(item, str) for item in array.flat):
            raise BrokenContract(f"{given} with elements that are not str")
        array = array.astype(object)
    elif array.dtype != numpy_dtype(spec.datatype):
        raise BrokenContract(f"{given} as {array.dtype}; the model takes {numpy_dtype(spec.datatype)}")
    if spec.shape is not None:
        if array.ndim != len(spec.shape):
            message = f"{given} with shape {list(array.shape)}; the model takes {list(spec.shape)}"
            raise BrokenContract(message, may_be_data=True)
        # Datatype and rank are written in the handler, but sizes usually come from the file.
        if any(wanted not in (-1, size) for size, wanted in zip(array.shape, spec.shape, strict=True)):
            raise BadInput(
                f"the data gives input {spec.name!r} the shape {list(array.shape)}; the model takes {list(spec.shape)}"
            )
    return array
