"""Checks a decoded request against a model's signature. Messages start with Triton's texts, which clients match on."""

from collections.abc import Iterable

from edge._native.tensor_json import check_text
from edge.errors import BadRequest, quoted
from edge.inference import InferRequest, RequestedOutput
from edge.tensors import Shape, Signature, Tensor, TensorSpec


def check_request(request: InferRequest, signature: Signature) -> list[Tensor]:
    """The request's inputs in signature order, without the optional ones that are absent."""
    given = {}
    for tensor in request.inputs:
        if tensor.name in given:
            raise BadRequest(
                f"input {quoted(tensor.name)} already exists in request; the inputs are {_names(signature.inputs)}"
            )
        given[tensor.name] = tensor

    inputs = []
    first = None
    for spec in signature.inputs:
        if spec.name not in given:
            if spec.optional:
                continue
            raise _wrong_inputs(request, signature)
        tensor = given[spec.name]
        if tensor.datatype != spec.datatype:
            raise BadRequest(
                f"inference input {quoted(spec.name)} data-type is '{tensor.datatype}', "
                f"but model {quoted(request.model)} expects '{spec.datatype}'"
            )
        if spec.shape is not None and not _fits(tensor.shape, spec.shape):
            raise BadRequest(
                f"unexpected shape for input {quoted(spec.name)} for model {quoted(request.model)}. "
                f"Expected {_dims(spec.shape)}, got {_dims(tensor.shape)}. "
            )
        if signature.shares_rows and not spec.optional:
            if first is None:
                first = tensor
            elif tensor.shape[:1] != first.shape[:1]:
                raise BadRequest(
                    f"input {quoted(spec.name)} batch size does not match other inputs for {quoted(request.model)}: "
                    f"its shape is {_dims(tensor.shape)}, and that of {quoted(first.name)} is {_dims(first.shape)}"
                )
        if spec.datatype == "BYTES" and signature.text_only:
            try:
                check_text(tensor.data)
            except ValueError as error:
                raise BadRequest(f"input {quoted(spec.name)} takes text, but {error}") from None
        inputs.append(tensor)
    if len(inputs) != len(given):
        raise _wrong_inputs(request, signature)
    if request.outputs:
        _check_outputs(request, signature)
    return inputs


def output_position(wanted: RequestedOutput, model: str, signature: Signature) -> int:
    """Where a requested output is in the signature, if the model can give it in that form."""
    for position, spec in enumerate(signature.outputs):
        if spec.name == wanted.name:
            if wanted.classification and spec.datatype in ("BYTES", "BOOL"):
                raise BadRequest(
                    f"class result not available for output {quoted(spec.name)} due to unsupported type "
                    f"'{spec.datatype}': classification needs a numeric output"
                )
            return position
    raise BadRequest(
        f"unexpected inference output {quoted(wanted.name)} for model {quoted(model)}; "
        f"the outputs are {_names(signature.outputs)}"
    )


def _check_outputs(request: InferRequest, signature: Signature) -> None:
    seen = set()
    for wanted in request.outputs:
        position = output_position(wanted, request.model, signature)
        if position in seen:
            raise BadRequest(
                f"output {quoted(wanted.name)} already exists in request; the outputs are {_names(signature.outputs)}"
            )
        seen.add(position)


def _wrong_inputs(request: InferRequest, signature: Signature) -> BadRequest:
    valid = {spec.name for spec in signature.inputs}
    for tensor in request.inputs:
        if tensor.name not in valid:
            return BadRequest(
                f"unexpected inference input {quoted(tensor.name)} for model {quoted(request.model)}; "
                f"the inputs are {_names(signature.inputs)}"
            )
    given = {tensor.name for tensor in request.inputs}
    required = [spec for spec in signature.inputs if not spec.optional]
    count = len(valid) if len(required) == len(valid) else f"number of inputs between {len(required)} and {len(valid)}"
    return BadRequest(
        f"expected {count}{' inputs' * (len(required) == len(valid))} but got {len(given)} inputs "
        f"for model {quoted(request.model)}: missing {_names(spec for spec in required if spec.name not in given)}; "
        f"the inputs are {_names(signature.inputs)}"
    )


def _fits(shape: Shape, pattern: Shape) -> bool:
    if len(shape) != len(pattern):
        return False
    axis = 0
    for size in pattern:
        if size != -1 and size != shape[axis]:
            return False
        axis += 1  # noqa: SIM113
    return True


def _names(specs: Iterable[TensorSpec]) -> str:
    return ", ".join(repr(spec.name) for spec in specs) or "none"


def _dims(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]"
