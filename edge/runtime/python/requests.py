"""`pb_utils.InferenceRequest`: one that the model is given, or one that it makes of another model."""

import asyncio
import contextlib
import json
from collections.abc import Iterable, Mapping
from queue import SimpleQueue
from typing import Any, ClassVar

import numpy as np

from edge.core.inference import SequenceStep
from edge.ipc.python_messages import Call, Request, Response, Taken, Told, frame, heads_of, tensors_in
from edge.runtime.python.front import Front, OnReply
from edge.runtime.python.responses import CODES, InferenceResponse, InferenceResponseSender, TritonError
from edge.runtime.python.tensors import Tensor, TritonModelException, from_wire, to_wire

SEQUENCE_START, SEQUENCE_END = 1, 2


class InferenceTrace:
    """Edge follows a call's parent by itself, so there is nothing to hand on."""

    def get_context(self) -> None:
        return None


class PreferredMemory:
    """Where a call's outputs should be. They are always in the CPU's memory, as Triton too is free to decide."""

    def __init__(self, preferred_memory_type: int = 0, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type, self.preferred_device_id = preferred_memory_type, preferred_device_id


class InferenceRequest:
    """Its methods and keyword arguments are Triton's."""

    #: The worker sets it. Models make requests with no handle on anything, so it has to be found here.
    front: ClassVar[Front]

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, Any] | str | None = None,
    ) -> None:
        self._id, self._correlation_id, self._flags, self._timeout_us = request_id, correlation_id, flags, timeout
        self._inputs, self._outputs = list(inputs), list(requested_output_names)
        self._model, self._version = model_name, int(model_version)
        self._parameters = _checked_parameters(parameters) if parameters else {}
        #: Only a request that the model was given has one.
        self.sender: InferenceResponseSender | None = None

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout_us

    def parameters(self) -> str:
        return json.dumps(self._parameters, separators=(",", ":"), ensure_ascii=False)

    def requested_output_names(self) -> list[str]:
        return self._outputs

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return self.sender is not None and self.sender.is_cancelled()

    def get_response_sender(self) -> InferenceResponseSender:
        if self.sender is None:
            raise TritonModelException("only a request that the model was given has a response sender")
        return self.sender

    def set_release_flags(self, flags: int) -> None:
        if flags != 1:
            raise TritonModelException("rescheduling a request is not supported; loop inside execute instead")

    def exec(self, decoupled: bool = False) -> "InferenceResponse | ResponseIterator":
        """Waits for the other model's response. With `decoupled`, gives its responses as they come."""
        replies: SimpleQueue[tuple[Response | Told, memoryview | None]] = SimpleQueue()
        number = self._call(lambda *reply: replies.put(reply), decoupled)
        return ResponseIterator(self.front, number, replies) if decoupled else _response(*replies.get())

    async def async_exec(self, decoupled: bool = False) -> "InferenceResponse | ResponseIterator":
        if decoupled:
            return self.exec(decoupled)
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[tuple[Response | Told, memoryview | None]] = loop.create_future()

        def on_reply(message: Response | Told, data: memoryview | None) -> None:
            with contextlib.suppress(RuntimeError):  # The model's own loop has closed.
                loop.call_soon_threadsafe(lambda: None if reply.done() else reply.set_result((message, data)))

        number = self._call(on_reply, decoupled)
        try:
            return _response(*await reply)
        except asyncio.CancelledError:
            self.front.send(frame(Taken(number, is_last=True)))
            raise

    def _call(self, on_reply: OnReply, is_streamed: bool) -> int:
        inputs, step = [to_wire(each) for each in self._inputs], None
        if self._correlation_id or self._flags:
            key = self._correlation_id if isinstance(self._correlation_id, str) else int(self._correlation_id)
            step = SequenceStep(key, bool(self._flags & SEQUENCE_START), bool(self._flags & SEQUENCE_END))
        request = Request(
            self.front.expect(on_reply),
            str(self._model),
            "" if self._version < 0 else str(self._version),
            heads_of(inputs),
            str(self._id),
            list(dict.fromkeys(map(str, self._outputs))),
            step,
            max(0, int(self._timeout_us)),
            self._parameters,
        )
        self.front.send(frame(Call(request, bool(is_streamed), self.front.holds_worker), inputs))
        return request.number


class ResponseIterator:
    """A streamed call's responses. As in Triton, a final flag that comes alone is one with no outputs."""

    def __init__(self, front: Front, number: int, replies: SimpleQueue[tuple[Response | Told, memoryview | None]]):
        self._front, self._number, self._replies = front, number, replies
        self._has_ended = False

    def __iter__(self) -> "ResponseIterator":
        return self

    def __next__(self) -> InferenceResponse:
        if self._has_ended:
            raise StopIteration
        message, data = self._replies.get()
        assert isinstance(message, Response)
        self._has_ended = message.is_final
        if not message.is_final:
            self._front.send(frame(Taken(self._number)))
        return _response(message, data)

    def cancel(self) -> None:
        self._front.send_soon(frame(Taken(self._number, is_last=True)))

    def __del__(self) -> None:
        if not self._has_ended:
            self.cancel()


def _response(message: Response | Told, data: memoryview | None) -> InferenceResponse:
    assert isinstance(message, Response)
    if message.error:
        return InferenceResponse([], TritonError(message.error[1], CODES.index(message.error[0])))
    if data is None:
        raise MemoryError("no memory for a call's outputs")
    return InferenceResponse([from_wire(each) for each in tensors_in(data, message.tensors or [])])


def _checked_parameters(given: Mapping[str, Any] | str) -> dict[str, str | int | float | bool]:
    parameters = {}
    for key, value in dict(json.loads(given) if isinstance(given, str) else given).items():
        plain = value.item() if isinstance(value, np.generic) else value
        if not (isinstance(key, str) and isinstance(plain, str | int | float)):
            raise TritonModelException(f"the parameter {key!r} must be a string, a number or a boolean")
        parameters[str(key)] = plain
    return parameters
