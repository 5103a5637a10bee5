"""Triton's `direct` strategy: a sequence has the same place in every batch, and fillers take the places between."""

from math import prod

from edge.core.spec import ModelSpec
from edge.core.tensors import ITEM_BYTES, Tensor
from edge.ipc.python_messages import Request
from edge.runtime.python.model import PythonModel
from edge.runtime.python.requests import InferenceRequest
from edge.runtime.python.responses import InferenceResponse


def execute_in_rows(
    model: PythonModel, spec: ModelSpec, batch: list[Request], requests: list[InferenceRequest]
) -> list[InferenceResponse | None]:
    """As `model.execute`. The fillers' responses are dropped."""
    rows = [given.sequence.row for given in batch if given.sequence]
    by_row = dict(zip(rows, requests, strict=True))
    responses = model.execute([by_row.get(row) or _filler(model, spec, batch[0]) for row in range(max(rows) + 1)])
    return [responses[row] for row in rows]


def _filler(model: PythonModel, spec: ModelSpec, like: Request) -> InferenceRequest:
    """It has no correlation id and asks for no output, its flags are false, and its other inputs are zeros."""
    assert spec.sequencing
    false = {control.name: control.false for control in spec.sequencing.controls}
    tensors = [
        # Four zero bytes are an empty string.
        Tensor(name, datatype, shape, (false.get(name) or bytes(ITEM_BYTES[datatype] or 4)) * prod(shape))
        for name, datatype, shape, _ in like.tensors
    ]
    request = model.request(Request(0, like.model, like.version, like.tensors, "", [], None, 0, {}), tensors, None)
    request.requested_output_names().clear()
    return request
