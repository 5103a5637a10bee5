"""What a request's parameters mean, over HTTP and gRPC alike."""

from edge.core.errors import Unsupported
from edge.core.inference import InferRequest, RequestedOutput, SequenceStep
from edge.wire.schemas import OutputParameters, RequestParameters, SharedMemoryParameters


def refuse_shared_memory(parameters: SharedMemoryParameters) -> None:
    if parameters.shared_memory_region is parameters.shared_memory_byte_size is parameters.shared_memory_offset is None:
        return
    name = next(name for name in SharedMemoryParameters.__struct_fields__ if getattr(parameters, name) is not None)
    raise Unsupported(f"shared memory is not supported (parameter '{name}'); send tensors in the request")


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
    refuse_shared_memory(parameters)
    binary = binary_default if parameters.binary_data is None else parameters.binary_data
    return RequestedOutput(name, binary, parameters.classification or 0)
