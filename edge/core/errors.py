"""The errors that callers see, each with its HTTP status, gRPC code and TorchServe type."""

from typing import ClassVar

#: In the message of a handler's failure that no other data would have avoided. `edge check` fails on it.
HANDLER_MISTAKE = "a mistake in the handler's code"


class EdgeError(Exception):
    """A message fit to show a caller: it says what to fix, and holds no traceback and no server path."""

    status: ClassVar[int] = 500
    grpc_code: ClassVar[str] = "INTERNAL"
    torchserve_type: ClassVar[str] = "InternalServerException"


class InternalError(EdgeError):
    """Stands in for an unexpected exception, which is logged and never shown."""

    def __init__(self) -> None:
        super().__init__("internal error; the server's log has the details")


class BadRequest(EdgeError):
    status = 400
    grpc_code = "INVALID_ARGUMENT"
    torchserve_type = "BadRequestException"


class Rejected(BadRequest):
    """The request matched the signature, but the model or its handler refused the values."""


class AccessDenied(EdgeError):
    """The caller may not use the server. Such a call is counted, and never shown to a payload processor."""


class Unauthorized(AccessDenied):
    status = 401
    grpc_code = "UNAUTHENTICATED"
    torchserve_type = "InvalidKeyException"


class Forbidden(AccessDenied):
    status = 403
    grpc_code = "PERMISSION_DENIED"
    torchserve_type = "ForbiddenException"


class NotFound(EdgeError):
    status = 404
    grpc_code = "NOT_FOUND"
    torchserve_type = "ResourceNotFoundException"


class ModelNotFound(NotFound):
    torchserve_type = "ModelNotFoundException"


class VersionNotFound(NotFound):
    torchserve_type = "ModelVersionNotFoundException"


class MethodNotAllowed(EdgeError):
    status = 405
    torchserve_type = "MethodNotAllowedException"


class RequestTimeout(EdgeError):
    status = 408
    grpc_code = "DEADLINE_EXCEEDED"
    torchserve_type = "RequestTimeoutException"


class Conflict(EdgeError):
    status = 409
    grpc_code = "ALREADY_EXISTS"
    torchserve_type = "ConflictStatusException"


class TooLarge(EdgeError):
    status = 413
    grpc_code = "RESOURCE_EXHAUSTED"
    torchserve_type = "RequestTooLargeException"


class UnsupportedEncoding(EdgeError):
    status = 415
    grpc_code = "RESOURCE_EXHAUSTED"
    torchserve_type = "UnsupportedMediaTypeException"


class HeadersTooLarge(TooLarge):
    status = 431


class Cancelled(EdgeError):
    """The caller left. Nobody receives this; it is what counters and payload processors see."""

    status = 499
    grpc_code = "CANCELLED"


class ModelCrashed(EdgeError):
    """This request, run alone, ends its worker or breaks the model."""


class LoadError(EdgeError):
    """A model cannot be read or loaded. Files are named relative to the model's folder."""


class Unsupported(EdgeError):
    status = 501
    grpc_code = "UNIMPLEMENTED"
    torchserve_type = "NotImplementedException"


class Unavailable(EdgeError):
    """Worth trying again: HTTP replies carry `Retry-After`."""

    status = 503
    grpc_code = "UNAVAILABLE"
    torchserve_type = "ServiceUnavailableException"


class RunTimeout(EdgeError):
    status = 504
    grpc_code = "DEADLINE_EXCEEDED"


class StartupError(Exception):
    """The operator must fix something before Edge can start. Shown as one line, with no traceback."""


def quoted(text: object, limit: int = 80) -> str:
    """Caller-supplied text, made safe for a message: cut short, escaped and in quotes."""
    whole = str(text)
    return repr(whole[:limit]) + ("..." if len(whole) > limit else "")
