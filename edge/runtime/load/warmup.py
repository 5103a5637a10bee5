"""Runs the input that comes with a model: `warmup.json` with its known answers, and `model_warmup` entries."""

import struct
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edge.core.errors import EdgeError, LoadError, quoted
from edge.core.inference import InferRequest
from edge.core.spec import ModelSpec, Warmup, WarmupInput
from edge.core.tensors import ITEM_BYTES, Signature, Tensor, from_array, pack_strings, to_array, unpack_strings
from edge.runtime.arrays import to_arrays
from edge.runtime.comparison import CPU_TOLERANCE, is_float, typical_size
from edge.runtime.load.stateful import as_first_step
from edge.runtime.model import Arrays, RunFailure
from edge.runtime.samples import random_array
from edge.runtime.session import Session

if TYPE_CHECKING:
    from edge.wire.warmup import WarmupFile

_FILE_NAME = "warmup.json"


class WrongAnswer(LoadError):
    """A known answer was missed. That is no reason to try another device, where it would go unnoticed."""


def read_warmup_file(spec: ModelSpec, signature: Signature | None = None) -> "WarmupFile | None":
    path = next((path for folder in spec.folders if (path := Path(folder, _FILE_NAME)).is_file()), None)
    if path is None:
        return None
    from edge.wire.warmup import load_warmup

    try:
        return load_warmup(path.read_bytes(), signature, spec.settings.columns)
    except EdgeError as error:
        raise LoadError(f"{_FILE_NAME}: {error}") from None


def pass_warmup_file(
    warmup: "WarmupFile",
    model_name: str,
    signature: Signature,
    answer: Callable[[list[Tensor]], list[Tensor]],
    device_tolerance: float,
) -> None:
    """Raises LoadError unless the request is answered, and as expected."""
    try:
        outputs = {tensor.name: tensor for tensor in answer(checked(warmup.inputs, model_name, signature))}
    except (EdgeError, RunFailure) as error:
        raise LoadError(f"{_FILE_NAME}: {error}") from None
    for expected in warmup.expected:
        subject = f"{_FILE_NAME}: output {quoted(expected.name)}"
        if expected.name not in outputs:
            raise LoadError(f"{subject} is not in the model, whose outputs are {', '.join(map(quoted, outputs))}")
        if mismatch := _mismatch(outputs[expected.name], expected, warmup.tolerance, device_tolerance):
            raise WrongAnswer(f"{subject} {mismatch}")


def pass_declared_warmup(warmup: Warmup, spec: ModelSpec, session: Session) -> Arrays:
    """Gives the input that it ran."""
    try:
        tensors = as_first_step([declared_tensor(each) for each in warmup.inputs], spec, session.signature)
        inputs = to_arrays(checked(tensors, spec.name, session.signature))
        for _ in range(max(warmup.count, 1)):
            session.run(inputs)
    except (EdgeError, RunFailure) as error:
        raise LoadError(f"config.pbtxt: model_warmup {quoted(warmup.name)}: {error}") from None
    return inputs


def checked(inputs: list[Tensor], model_name: str, signature: Signature) -> list[Tensor]:
    from edge.wire.validate import check_request

    return check_request(InferRequest(model_name, "", inputs), signature)


def _mismatch(actual: Tensor, expected: Tensor, given_tolerance: float | None, device_tolerance: float) -> str:
    if (actual.datatype, actual.shape) != (expected.datatype, expected.shape):
        return f"is {actual.datatype} {list(actual.shape)}, but {expected.datatype} {list(expected.shape)} is expected"
    got, wanted = to_array(actual).ravel(), to_array(expected).ravel()
    if is_float(got):
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        tolerance = device_tolerance if given_tolerance is None else given_tolerance
        rounds_coarsely = given_tolerance is None and tolerance > CPU_TOLERANCE
        floor = tolerance * max(1.0, typical_size(wanted) if rounds_coarsely else 1.0)
        same, within = np.isclose(got, wanted, tolerance, floor, equal_nan=True), f" within {tolerance:g}"
    else:
        same, within = got == wanted, ""
    if same.all():
        return ""
    index = int(same.argmin())
    show = quoted if actual.datatype == "BYTES" else "{:.7g}".format if within else str
    return f"has {show(got[index])} at element {index}, but {show(wanted[index])} is expected{within}"


def declared_tensor(declared: WarmupInput) -> Tensor:
    name, datatype, shape = declared.name, declared.datatype, declared.shape
    count = prod(shape)
    if declared.source == "random":
        return from_array(name, datatype, random_array(datatype, shape))
    if declared.source == "zeros":
        data = pack_strings([b""] * count) if datatype == "BYTES" else bytes(count * ITEM_BYTES[datatype])
        return Tensor(name, datatype, shape, data)
    path = Path(declared.source)
    if not path.is_file():
        raise LoadError(f"the file {quoted(path.name)} is missing")
    data = path.read_bytes()
    held = _count_elements(data, ITEM_BYTES[datatype])
    if held == count:
        return Tensor(name, datatype, shape, data)
    if shape and held == prod(shape[1:]):
        return Tensor(name, datatype, shape, data * shape[0])
    raise LoadError(f"the {len(data)} bytes of {quoted(path.name)} are not {datatype} {list(shape)}, nor one row of it")


def _count_elements(data: bytes, item_bytes: int) -> int | None:
    if item_bytes:
        return None if len(data) % item_bytes else len(data) // item_bytes
    try:
        elements = unpack_strings(data)
    except struct.error:
        return None
    return len(elements) if pack_strings(elements) == data else None
