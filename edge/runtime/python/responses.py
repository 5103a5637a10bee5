"""`pb_utils.InferenceResponse` and `TritonError`, and the sender through which a decoupled model responds."""

import json
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args

from edge.core import tensors as wire
from edge.ipc.python_messages import RESPONSE_OVERHEAD_BYTES, Buffer, ErrorCode, Response, frame, heads_of
from edge.runtime.python.front import Front
from edge.runtime.python.tensors import Tensor, TritonModelException

FINAL = 1
CODES: tuple[ErrorCode, ...] = get_args(ErrorCode)
#: After sending this much for one request, a sender waits until its reader has caught up.
_UNASKED_BYTES = 1 << 20


class TritonError:
    """Why one request failed. Its code decides the status that the caller gets."""

    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(len(CODES))

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        if code not in range(len(CODES)):
            raise TritonModelException(f"{code!r} is not one of TritonError's codes")
        self._message, self._code = str(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code

    def __str__(self) -> str:
        return self._message


class InferenceResponse:
    """A request's outputs, or its error."""

    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | Exception | str | None = None,
        parameters: Mapping[str, Any] | str | None = None,
    ) -> None:
        self._outputs = list(output_tensors or ())
        if not all(isinstance(each, Tensor) for each in self._outputs):
            raise TritonModelException("output_tensors must be a list of pb_utils.Tensor")
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(str(error))
        self._parameters = parameters
        if parameters:
            warnings.warn("a response's parameters are not sent to its caller; use an output", stacklevel=2)

    def output_tensors(self) -> list[Tensor]:
        return self._outputs

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return self._parameters if isinstance(self._parameters, str) else json.dumps(self._parameters or {})


#: Gives those of a response's outputs that its request wants, as its caller is to see them.
Select = Callable[[InferenceResponse], list[wire.Tensor]]


def response_frame(number: int, response: InferenceResponse | None, select: Select, is_final: bool) -> list[Buffer]:
    if response is None:
        return frame(Response(number))
    if (error := response.error()) is not None:
        message = error.message().encode(errors="backslashreplace").decode()
        return frame(Response(number, None, (CODES[error.code()], message[:4096]), is_final))
    outputs = select(response)
    return frame(Response(number, heads_of(outputs), None, is_final), outputs)


class InferenceResponseSender:
    """Sends one request's responses, from any thread. A model that is not decoupled may send one, with `FINAL`."""

    def __init__(self, front: Front | None, number: int, select: Select, is_decoupled: bool) -> None:
        """With no `front` the request is a warm-up, whose responses are kept."""
        self.is_closed = False
        self.kept: list[InferenceResponse] = []
        self.ended = threading.Event() if front is None else None
        self._front, self._number, self._select, self._is_decoupled = front, number, select, is_decoupled
        self._unasked_bytes = 0
        self._is_unwanted = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """It waits while the caller is far behind with its reading."""
        is_final = bool(flags & FINAL)
        if self.is_closed:
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        if response is None and not is_final:
            raise TritonModelException("Inference Response object must be provided when the flags are not set.")
        if not (response is None or isinstance(response, InferenceResponse)):
            raise TritonModelException(f"expected an InferenceResponse, got {type(response).__name__}")
        if not self._is_decoupled and (response is None or not is_final):
            raise TritonModelException("Non-decoupled model must send exactly one response, with the final flag.")
        pieces = response_frame(self._number, response, self._select, is_final)
        self.is_closed = self.is_closed or is_final
        if self._front is None:
            self._keep(response)
            return
        if is_final or not self._is_unwanted:
            self._front.send(pieces)
        self._unasked_bytes += RESPONSE_OVERHEAD_BYTES + sum(map(len, pieces))
        if self._unasked_bytes >= _UNASKED_BYTES and not (is_final or self._is_unwanted):
            self._is_unwanted = not self._front.ask("room", self._number)
            self._unasked_bytes = 0

    def is_cancelled(self) -> bool:
        if not (self._front is None or self._is_unwanted or self.is_closed):
            self._is_unwanted = not self._front.ask("wanted", self._number)
        return self._is_unwanted

    def __del__(self) -> None:
        if self._front is not None and not self.is_closed:
            problem = "the model dropped this request's response sender without sending the final flag"
            self._front.send_soon(frame(Response(self._number, None, ("INTERNAL", problem))))

    def _keep(self, response: InferenceResponse | None) -> None:
        if response is not None:
            self.kept = self.kept if self.kept and self.kept[0].has_error() else [response]
        if self.ended and self.is_closed:
            self.ended.set()
