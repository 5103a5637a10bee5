"""What a request's parameters mean, over HTTP and gRPC alike."""

from edge.core.errors import BadRequest, quoted
from edge.core.inference import InferRequest, RequestedOutput, SequenceStep
from edge.wire.regions import SharedOutput, extent_of
from edge.wire.schemas import OutputParameters, RequestParameters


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
