"""What every gRPC handler does with its call: read the metadata, end it with an error, and log it."""

import re
from time import monotonic
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc

from edge.core.errors import BadRequest, EdgeError, InternalError, quoted
from edge.core.inference import Headers
from edge.host.logs import log
from edge.serving.engine import Engine

#: A `grpc.aio.ServicerContext`.
Rpc = Any

# A status travels percent-encoded in a trailer, and clients refuse trailers above 8 KiB.
_MAX_STATUS_BYTES = 2000
_STARTS_AS_A_NUMBER = re.compile(r"\s*\+?[0-9]")


def headers_of(rpc: Rpc) -> dict[bytes, bytes]:
    return {
        name.encode(): value.encode(errors="replace") if isinstance(value, str) else value
        for name, value in rpc.invocation_metadata()
    }


def check_version(engine: Engine, name: str, version: str) -> None:
    """Triton's refusal of a version that is no number. Edge's versions can be words, so one that is served passes."""
    if version and not _STARTS_AS_A_NUMBER.match(version) and name not in engine.unreadable:
        served = engine.versions(name)
        if version not in served:
            raise BadRequest(
                f"failed to get model version from specified version string {quoted(version)}: expected a number, "
                f"or a version that model {quoted(name)} has (served: {', '.join(served) or 'none'})"
            )


def presentable(error: Exception) -> EdgeError:
    if isinstance(error, EdgeError):
        return error
    log.error("a gRPC call failed", exc_info=error)
    return InternalError()


def error_text(error: EdgeError) -> str:
    return str(error).encode(errors="backslashreplace")[:_MAX_STATUS_BYTES].decode(errors="ignore")


async def abort(rpc: Rpc, error: EdgeError) -> NoReturn:
    await rpc.abort(grpc.StatusCode[error.grpc_code], error_text(error))
    raise AssertionError("abort always raises")


def log_access(rpc: Rpc, method: str, headers: Headers, started: float, error: EdgeError | None, model: str) -> None:
    fields = {
        "status": error.grpc_code if error else "OK",
        "ms": round((monotonic() - started) * 1000, 3),
        "model": quoted(model) if model else "",
        "client": unquote(rpc.peer()).partition(":")[2].rpartition(":")[0].strip("[]"),
        "request_id": headers.get(b"x-request-id", b"")[:128].decode(errors="replace"),
    }
    log.info("gRPC %s", method, extra={"fields": {key: value for key, value in fields.items() if value != ""}})
