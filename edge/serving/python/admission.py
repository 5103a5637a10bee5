"""What a Python model checks besides its signature, and which of its requests may share a batch."""

from collections.abc import Sequence

from edge._native.batcher import Job
from edge.core.errors import BadRequest, EdgeError, Unsupported, quoted
from edge.core.inference import GRPC_INFER, GRPC_STREAM_INFER, InferRequest
from edge.core.tensors import Tensor
from edge.serving.python.calls import MODEL_CALL, Caller, note_wait

_DECOUPLED = "doesn't support models with decoupled transaction policy; use gRPC's ModelStreamInfer"


def prepare(workers: Sequence[Caller], job: Job, tensors: list[Tensor]) -> list[Tensor]:
    """Stand-ins for a job's checked inputs, whose shapes agree just where two requests may run together.

    The worker is sent the request's own tensors. Raises EdgeError.
    """
    request, facts = job.request, job.facts
    traits = facts and facts.traits.python
    if facts and traits:
        if traits.is_decoupled and request.method != GRPC_STREAM_INFER:
            raise refusal_to_stream(request)
        if traits.max_batch_size:
            _check_rows(tensors, request.model, traits.max_batch_size)
            places = {spec.name: place for place, spec in enumerate(facts.signature.inputs)}
            tensors = [_stand_in(each, places[each.name], each.name in traits.ragged_inputs) for each in tensors]
    if job.parent is not None:
        note_wait(job, workers)
    return tensors


def refusal_to_stream(request: InferRequest) -> EdgeError:
    if request.method == MODEL_CALL:
        return Unsupported(
            f"Model {request.model} is using the decoupled transaction policy; pass 'decoupled=True' to 'exec'"
        )
    if request.method == GRPC_STREAM_INFER:
        return Unsupported(f"model {quoted(request.model)} is decoupled, and its caller takes only one response")
    return Unsupported(f"{'ModelInfer RPC' if request.method == GRPC_INFER else 'HTTP end point'} {_DECOUPLED}")


def _stand_in(tensor: Tensor, place: int, is_ragged: bool) -> Tensor:
    row_shape = () if is_ragged else tensor.shape[1:]
    return Tensor(tensor.name, tensor.datatype, (tensor.shape[0], place, *row_shape), tensor.data)


def _check_rows(tensors: list[Tensor], model: str, most_rows: int) -> None:
    """The model's code has been promised this limit, and its requests are never split."""
    for tensor in tensors:
        if tensor.shape[0] != tensors[0].shape[0]:
            raise BadRequest(f"input {quoted(tensor.name)} batch size does not match other inputs for {quoted(model)}")
        if tensor.shape[0] > most_rows:
            raise BadRequest(f"inference request batch-size must be <= {most_rows} for {quoted(model)}")
