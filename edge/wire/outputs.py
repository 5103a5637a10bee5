"""The outputs that a request asked for, with Triton's classification extension."""

import math

from edge.core.errors import BadRequest, ModelCrashed, quoted
from edge.core.inference import InferRequest
from edge.core.tensors import Signature, Tensor, TensorSpec, pack_strings, to_array
from edge.wire.regions import SharedOutput
from edge.wire.validate import requested_specs

MAX_CLASSIFICATION_ELEMENTS = 1_000_000


def select_outputs(request: InferRequest, outputs: list[Tensor], signature: Signature) -> list[Tensor]:
    """Picks from the outputs that were computed, in the request's order. Those for shared memory have no data."""
    if not request.outputs:
        return outputs
    selected, computed = [], {tensor.name: tensor for tensor in outputs}
    specs = requested_specs(request, signature)
    for index, wanted in enumerate(request.outputs):
        # A Python model may leave out any output.
        if (tensor := computed.get(wanted.name)) is None:
            continue
        if wanted.classification:
            tensor = classify(tensor, specs[index], wanted.classification, signature.denies_batch_axis)
        elif type(wanted) is SharedOutput:
            tensor = Tensor(tensor.name, tensor.datatype, tensor.shape, b"")
        selected.append(tensor)
    return selected


def classify(tensor: Tensor, spec: TensorSpec, count: int, is_one_list: bool = False) -> Tensor:
    """The largest values as `value:index[:label]`: of each row if the first axis is variable, else of the whole.

    With `is_one_list` the whole is ranked in any case, and each label belongs to one index, as in Triton.
    """
    import numpy as np

    # A Python model need not give the datatype that it declares.
    if tensor.datatype in ("BYTES", "BOOL"):
        raise ModelCrashed(f"the model gave {tensor.datatype} for output {quoted(tensor.name)}, which has no classes")
    by_row = not is_one_list and len(tensor.shape) > 1 and (not spec.shape or spec.shape[0] == -1)
    rows = tensor.shape[0] if by_row else 1
    columns = math.prod(tensor.shape[1:] if by_row else tensor.shape)
    count = min(count, columns)
    if rows * count > MAX_CLASSIFICATION_ELEMENTS:
        raise BadRequest(
            f"classification of output {quoted(tensor.name)} would have {rows * count} elements, "
            f"and the limit is {MAX_CLASSIFICATION_ELEMENTS}"
        )
    scores = to_array(tensor).reshape(rows, columns)
    is_float = "INT" not in tensor.datatype
    if tensor.datatype == "BF16":
        scores = scores.astype(np.float32)
    # Both keys reverse the order without overflow. Ties keep the lower index first, and NaN comes last.
    order = np.argsort(-scores if is_float else ~scores, axis=1, kind="stable")[:, :count]
    values = np.take_along_axis(scores, order, axis=1)

    labels = spec.classes or ()
    labels_repeat = not is_one_list and tensor.shape[-1:] == (len(labels),)
    elements = []
    for index, value in zip(order.ravel().tolist(), values.ravel().tolist(), strict=True):
        text = f"{value:f}:{index}" if is_float else f"{value}:{index}"
        if labels_repeat or index < len(labels):
            text += f":{labels[index % len(labels)]}"
        elements.append(text.encode())
    return Tensor(tensor.name, "BYTES", (rows, count) if by_row else (count,), pack_strings(elements))
