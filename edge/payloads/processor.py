"""The public interface for payload processors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Payload(Struct, frozen=True, kw_only=True):
    """One half of a finished inference call. A processor may keep it, and its tensors, for as long as it likes."""

    #: The same for a request and its response, and for no other call.
    id: str
    kind: Literal["request", "response"]
    #: The `id` that the caller gave its request, or else its `X-Request-Id`, on both halves. Empty if it gave neither.
    request_id: str = ""
    model: str
    #: The version that served the call. Empty if the call named no served model or version.
    version: str = ""
    #: SHA-256, in hex, of the model file and its weight files. Empty if the call reached no loaded model.
    content_hash: str = ""
    #: `infer`, `predictions`, or the full name of a gRPC method.
    method: str = "infer"
    #: How the call ended, on both halves and for every protocol: the name of a gRPC code, such as `INVALID_ARGUMENT`.
    status: str = "OK"
    #: What the caller was told, if the status is not `OK`.
    error: str = ""
    #: When the request came or the response was ready, in seconds since the Unix epoch.
    time: float = 0.0
    #: The request's headers that `--payload-header` names, in lower case.
    headers: Mapping[str, str] = {}
    #: The inputs as they were sent, or all outputs that were computed. Read-only; BYTES is an object array of `bytes`.
    #: Empty for a request that could not be decoded, and for the response of a failed call.
    tensors: Mapping[str, NDArray[Any]] = {}


class Context(Struct, frozen=True, kw_only=True):
    #: The processor's URI up to the `?` or `#`.
    uri: str
    #: The `name=value` parts of the query, other than Edge's own.
    options: Mapping[str, str] = {}


class PayloadProcessor(ABC):
    """Subclass this. One instance lives in a process of its own, and its methods are called from one thread.

    A method may block. If it raises, that is logged and the next call follows. If it crashes or outruns
    `timeout_secs`, a new process and instance take over from the next call.
    """

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def process(self, payload: Payload) -> None:
        """Gets a request and then, unless that raised, its response. Calls come in the order that they ended."""

    def flush(self) -> None:  # noqa: B027
        """Follows the payloads of each interval that had any."""

    def close(self) -> None:  # noqa: B027
        """The server is shutting down, and every payload has been flushed."""
