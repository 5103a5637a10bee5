"""An initialised `TritonPythonModel`: gives it requests, and takes what it returns."""

import asyncio
import inspect
import threading
import traceback
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from edge.core import tensors as wire
from edge.core.spec import DeclaredTensor
from edge.ipc.python_messages import Buffer, Request
from edge.runtime.arrays import reshape, reshapes
from edge.runtime.python.front import Front
from edge.runtime.python.requests import SEQUENCE_END, SEQUENCE_START, InferenceRequest
from edge.runtime.python.responses import (
    FINAL,
    InferenceResponse,
    InferenceResponseSender,
    Select,
    TritonError,
    response_frame,
)
from edge.runtime.python.tensors import Tensor, TritonModelException, from_wire, to_wire


class PythonModel:
    """Only one thread may call it."""

    def __init__(
        self,
        instance: Any,
        name: str,
        inputs: Sequence[DeclaredTensor],
        outputs: Sequence[DeclaredTensor],
        is_decoupled: bool,
    ) -> None:
        self._instance, self._name, self._is_decoupled = instance, name, is_decoupled
        self._output_names = [each.name for each in outputs]
        self._input_shapes, self._output_shapes = reshapes(inputs, ()), reshapes(outputs, ())
        self._loop: asyncio.AbstractEventLoop | None = None

    def request(self, given: Request, tensors: Iterable[wire.Tensor], front: Front | None) -> InferenceRequest:
        """With no `front` it is a warm-up."""
        inputs = [from_wire(each) for each in tensors]
        for index, tensor in enumerate(inputs) if self._input_shapes else ():
            if shapes := self._input_shapes.get(tensor.name()):
                inputs[index] = Tensor(tensor.name(), reshape(tensor.as_numpy(), *shapes))
        step, wanted = given.sequence, given.outputs or self._output_names
        request = InferenceRequest(
            given.id,
            step.id if step else 0,
            inputs,
            sorted(wanted),
            given.model,
            flags=SEQUENCE_START * step.is_start + SEQUENCE_END * step.is_end if step else 0,
            timeout=given.timeout_us,
            parameters=given.parameters,
        )
        request.sender = InferenceResponseSender(front, given.number, self.selector(given), self._is_decoupled)
        return request

    def selector(self, given: Request) -> Select:
        return partial(self._select, given.outputs)

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse | None]:
        """The response to each request, or None where that is left to its sender. Raises whatever the model does."""
        # The model may change its list.
        returned = self._instance.execute(list(requests))
        if inspect.iscoroutine(returned):
            returned = self._await(returned, requests)
        if self._is_decoupled:
            if returned is not None:
                raise TritonModelException(
                    f"Python model '{self._name}' is using the decoupled mode and the execute function must return None"
                )
            return [None] * len(requests)
        returned = [None] * len(requests) if returned is None else returned
        if not isinstance(returned, list | tuple):
            raise TritonModelException(f"Expected a list in the execute return, found type '{type(returned)}'.")
        if len(returned) != len(requests):
            raise TritonModelException(
                "Number of InferenceResponse objects do not match the number of InferenceRequest objects. "
                f"InferenceRequest(s) size is:{len(requests)}, and InferenceResponse(s) size is:{len(returned)}"
            )
        for request, response in zip(requests, returned, strict=True):
            if response is not None:
                sender = request.get_response_sender()
                if sender.is_closed or not isinstance(response, InferenceResponse):
                    expected = (
                        "None, after its sender's response," if sender.is_closed else "an 'InferenceResponse' object"
                    )
                    raise TritonModelException(
                        f"Expected {expected} in the execute function return list, found type '{type(response)}'."
                    )
                sender.is_closed = True
        return list(returned)

    def frame(self, given: Request, response: InferenceResponse) -> list[Buffer]:
        """A response that cannot be sent fails its own request only."""
        try:
            return response_frame(given.number, response, self.selector(given), True)
        except (ValueError, TypeError) as error:
            failure = InferenceResponse([], TritonError(f"the model's response cannot be sent: {error}"))
            return response_frame(given.number, failure, self.selector(given), True)

    def finalize(self) -> None:
        if hasattr(self._instance, "finalize"):
            self._instance.finalize()

    def _select(self, wanted: list[str], response: InferenceResponse) -> list[wire.Tensor]:
        given, outputs = {tensor.name(): tensor for tensor in response.output_tensors()}, []
        for name in self._output_names:
            if (tensor := given.get(name)) is not None and (not wanted or name in wanted):
                if shapes := self._output_shapes.get(name):
                    tensor = Tensor(name, reshape(tensor.as_numpy(), shapes[1], shapes[0]))
                outputs.append(to_wire(tensor))
        return outputs

    def _await(self, run: Coroutine[Any, Any, Any], requests: list[InferenceRequest]) -> Any:
        """A decoupled model's runs overlap, on a loop with a thread of its own."""
        if self._loop is None:
            loop = asyncio.new_event_loop()
            if self._is_decoupled:
                threading.Thread(target=loop.run_forever, name="edge-execute", daemon=True).start()
            self._loop = loop
        if not self._is_decoupled:
            return self._loop.run_until_complete(run)
        senders = [request.get_response_sender() for request in requests]
        asyncio.run_coroutine_threadsafe(run, self._loop).add_done_callback(partial(_fail_open, senders))
        return None


def _fail_open(senders: list[InferenceResponseSender], run: Future[Any]) -> None:
    if not run.cancelled() and (error := run.exception()):
        traceback.print_exception(error)
        for sender in senders:
            if not sender.is_closed:
                sender.send(InferenceResponse([], TritonError(f"{type(error).__name__}: {error}")), FINAL)
