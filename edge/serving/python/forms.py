"""Turns requests, tensors and errors into what a Python model's worker is sent, and back."""

from edge.core.errors import BadRequest, EdgeError, ModelCrashed, NotFound, Rejected, Unavailable, Unsupported
from edge.core.inference import InferRequest
from edge.core.tensors import Tensor
from edge.ipc.python_messages import ErrorCode, Head, Request, heads_of, tensors_in
from edge.wire.framing import binary_tensor
from edge.wire.parameters import EMPTY_FINAL_RESPONSE

_MESSAGE_LIMIT = 4096
_CODES: dict[int, ErrorCode] = {
    400: "INVALID_ARG", 404: "NOT_FOUND", 413: "INVALID_ARG", 499: "CANCELLED", 501: "UNSUPPORTED", 503: "UNAVAILABLE",
}  # fmt: skip


class _Unknown(BadRequest):
    grpc_code = "UNKNOWN"


class _AlreadyExists(BadRequest):
    grpc_code = "ALREADY_EXISTS"


class _CancelledByModel(BadRequest):
    grpc_code = "CANCELLED"


_ERRORS: dict[ErrorCode, type[EdgeError]] = {
    "UNKNOWN": _Unknown,
    "INTERNAL": ModelCrashed,
    "NOT_FOUND": NotFound,
    "INVALID_ARG": Rejected,
    "UNAVAILABLE": Unavailable,
    "UNSUPPORTED": Unsupported,
    "ALREADY_EXISTS": _AlreadyExists,
    "CANCELLED": _CancelledByModel,
}


def error_from(code: ErrorCode, message: str) -> EdgeError:
    return _ERRORS[code](message[:_MESSAGE_LIMIT])


def error_to_send(error: EdgeError) -> tuple[ErrorCode, str]:
    own = next((code for code, kind in _ERRORS.items() if type(error) is kind), None)
    return own or _CODES.get(error.status, "INTERNAL"), str(error).encode(errors="backslashreplace").decode()


def request_to_send(number: int, request: InferRequest) -> Request:
    return Request(
        number,
        request.model,
        request.version,
        heads_of(request.inputs),
        request.id,
        [output.name for output in request.outputs],
        request.sequence and request.sequence.packable(),
        min(round(request.timeout_s * 1e6), 2**63 - 1),
        {name: value for name, value in request.parameters.items() if name != EMPTY_FINAL_RESPONSE},
    )


def checked_tensors(heads: list[Head], data: memoryview | EdgeError, role: str, model: str) -> list[Tensor]:
    """A frame's tensors. Raises `data` if that is an error, and ModelCrashed if they do not hold their shapes."""
    if isinstance(data, EdgeError):
        raise data
    try:
        return [
            binary_tensor(each.name, each.datatype, each.shape, each.data, role, model)
            for each in tensors_in(data, heads)
        ]
    except BadRequest as error:
        raise ModelCrashed(str(error)) from None
