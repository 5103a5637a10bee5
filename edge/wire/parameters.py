"""What a request's parameters mean, over HTTP and gRPC alike."""

from collections.abc import Collection
from typing import Any

from edge.core.errors import BadRequest, quoted
from edge.core.inference import InferRequest, RequestedOutput, SequenceStep
from edge.wire.regions import SharedOutput, extent_of
from edge.wire.schemas import OutputParameters, RequestParameters

#: With it, the end of a decoupled request is a message of its own if no response marks it.
EMPTY_FINAL_RESPONSE = "triton_enable_empty_final_response"
_MAX_PARAMETERS = 4096


def own_parameter_names(given: Collection[str]) -> list[str]:
    """Those that mean nothing to the server, and are for a Python model to read."""
    if len(given) > _MAX_PARAMETERS:
        raise BadRequest(f"a request has at most {_MAX_PARAMETERS} parameters, but this one has {len(given)}")
    return [name for name in given if name not in RequestParameters.__struct_fields__]


def own_json_parameters(given: dict[str, Any]) -> dict[str, str | int | float | bool]:
    """Lists, objects and nulls are left out, as are integers of over 64 bits: gRPC could carry none of them."""
    values = {name: given[name] for name in own_parameter_names(given)}
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, str | float) or (isinstance(value, int) and -(2**63) <= value < 2**64)
    }


def apply_parameters(request: InferRequest, parameters: RequestParameters) -> None:
    if parameters.sequence_id or parameters.sequence_start or parameters.sequence_end:
        is_start, is_end = bool(parameters.sequence_start), bool(parameters.sequence_end)
        request.sequence = SequenceStep(parameters.sequence_id or 0, is_start, is_end)
    if parameters.priority:
        request.priority = parameters.priority
    if parameters.binary_data_output:
        request.binary_outputs = True
    if parameters.timeout:
        request.timeout_s = parameters.timeout / 1e6


def requested_output(name: str, parameters: OutputParameters | None, binary_default: bool) -> RequestedOutput:
    if parameters is None:
        return RequestedOutput(name, binary_default)
    if extent := extent_of(parameters, "output", name):
        if parameters.classification or parameters.binary_data:
            other = "classification" if parameters.classification else "binary_data"
            raise BadRequest(f"output {quoted(name)} can't set both 'shared_memory_region' and '{other}'")
        return SharedOutput(name, extent=extent)
    binary = binary_default if parameters.binary_data is None else parameters.binary_data
    return RequestedOutput(name, binary, parameters.classification or 0)
