"""Checks a decoded request against a model's signature. Messages start with Triton's texts, which clients match on."""

from collections.abc import Iterable

from edge._native.tensor_json import check_text, conforms
from edge.core.errors import BadRequest, quoted
from edge.core.inference import InferRequest
from edge.core.tensors import Shape, Signature, Tensor, TensorSpec


def check_request(request: InferRequest, signature: Signature) -> list[Tensor]:
    """The request's inputs in signature order, without the optional ones that are absent."""
    inputs = request.inputs
    # One native call passes the usual request. Whatever it does not pass gets the full treatment.
    if not conforms(inputs, signature.inputs):
        inputs = _match_inputs(request, signature)
    if len(inputs) > 1 and signature.shares_rows:
        _check_rows(inputs, request.model, signature)
    for tensor in inputs:
        if tensor.datatype == "BYTES" and signature.text_only:
            try:
                check_text(tensor.data)
            except ValueError as error:
                raise BadRequest(f"input {quoted(tensor.name)} takes text, but {error}") from None
    if request.outputs:
        requested_specs(request, signature)
    return inputs


def _match_inputs(request: InferRequest, signature: Signature) -> list[Tensor]:
    specs = {spec.name: spec for spec in signature.inputs}
    given = {}
    for tensor in request.inputs:
        if (spec := specs.get(tensor.name)) is None:
            raise BadRequest(
                f"unexpected inference input {quoted(tensor.name)} for model {quoted(request.model)}; "
                f"the inputs are {_names(signature.inputs)}"
            )
        if tensor.name in given:
            raise BadRequest(
                f"input {quoted(tensor.name)} already exists in request; the inputs are {_names(signature.inputs)}"
            )
        if tensor.datatype != spec.datatype:
            raise BadRequest(
                f"inference input {quoted(spec.name)} data-type is '{tensor.datatype}', "
                f"but model {quoted(request.model)} expects '{spec.datatype}'"
            )
        # Triton has no scalars, so its clients send one with the shape [1].
        if (spec.shape == () or spec.wraps_scalar) and set(tensor.shape) <= {1}:
            tensor = Tensor(tensor.name, tensor.datatype, spec.shape or (), tensor.data)
        if not conforms([tensor], (spec,)):
            raise BadRequest(
                f"unexpected shape for input {quoted(spec.name)} for model {quoted(request.model)}. "
                f"Expected {_dims(spec.shape or ())}, got {_dims(tensor.shape)}. "
            )
        given[tensor.name] = tensor
    if len(given) < len(specs):
        required = [spec for spec in signature.inputs if not spec.optional]
        if missing := [spec for spec in required if spec.name not in given]:
            count = f"{len(specs)} inputs"
            if len(required) < len(specs):
                count = f"number of inputs between {len(required)} and {len(specs)}"
            raise BadRequest(
                f"expected {count} but got {len(given)} inputs for model {quoted(request.model)}: "
                f"missing {_names(missing)}; the inputs are {_names(signature.inputs)}"
            )
    return [given[name] for name in specs if name in given]


def _check_rows(inputs: list[Tensor], model: str, signature: Signature) -> None:
    first = None
    # The inputs are in signature order, so each search goes on from where the last one ended.
    specs = iter(signature.inputs)
    for tensor in inputs:
        if first is not None and tensor.shape[:1] == first.shape[:1]:
            continue
        spec = next(specs)
        while spec.name != tensor.name:
            spec = next(specs)
        if spec.optional:
            continue
        if first is not None:
            raise BadRequest(
                f"input {quoted(tensor.name)} batch size does not match other inputs for {quoted(model)}: its "
                f"shape is {_dims(tensor.shape)}, and that of {quoted(first.name)} is {_dims(first.shape)}"
            )
        first = tensor


def requested_specs(request: InferRequest, signature: Signature) -> list[TensorSpec]:
    """The spec of each output that the request names, if the model can give them all in the form that is asked."""
    unclaimed = {spec.name: spec for spec in signature.outputs}
    specs: list[TensorSpec] = []
    for wanted in request.outputs:
        if (spec := unclaimed.pop(wanted.name, None)) is None:
            problem = f"unexpected inference output {quoted(wanted.name)} for model {quoted(request.model)}"
            if wanted.name in [each.name for each in specs]:
                problem = f"output {quoted(wanted.name)} already exists in request"
            raise BadRequest(f"{problem}; the outputs are {_names(signature.outputs)}")
        if wanted.classification and spec.datatype in ("BYTES", "BOOL"):
            raise BadRequest(
                f"class result not available for output {quoted(spec.name)} due to unsupported type "
                f"'{spec.datatype}': classification needs a numeric output"
            )
        specs.append(spec)
    return specs


def _names(specs: Iterable[TensorSpec]) -> str:
    return ", ".join([repr(spec.name) for spec in specs]) or "none"


def _dims(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]"
