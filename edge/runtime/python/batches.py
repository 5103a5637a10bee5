"""A Python worker's life after its start: it loads, and then hands each batch to the model's `execute`."""

import threading
import traceback
from itertools import islice
from time import monotonic

from edge.core.spec import ModelSpec
from edge.ipc.messages import Failed, Loaded, Start
from edge.ipc.parent import Parent
from edge.ipc.python_messages import Buffer, Executed, Request, decode_execute, frame, tensors_in
from edge.runtime.allowance import Allowance
from edge.runtime.failures import classify
from edge.runtime.python.front import Front
from edge.runtime.python.loading import describe, load
from edge.runtime.python.requests import InferenceRequest
from edge.runtime.python.rows import execute_in_rows

#: After this long without work, a worker gives back what large requests took. Until then it looks for a recall.
_IDLE_S, _RECALL_CHECK_S = 1.0, 0.02
#: A batch that is done sooner cannot have taken much memory, and is not worth a measurement.
_QUICK_S = 0.0005


class PythonWorker:
    """Making it loads the model, and raises LoadError."""

    def __init__(self, parent: Parent, start: Start) -> None:
        self._row = parent.row
        self._spec: ModelSpec = start.spec
        self._front = InferenceRequest.front = Front(parent.fds)
        self._front.busy_thread = threading.get_ident()
        self.report: Loaded
        self._model, self.report = load(start, self._front)
        self._front.busy_thread = None

    def serve(self) -> bool:
        """Until the front says to stop (True) or the device breaks (False)."""
        allowance = Allowance(self._row, [], lambda: None)
        while True:
            self._rest(allowance)
            if (received := self._front.receive()) is None:
                break
            failure = self._run(allowance, *received)
            del received
            if failure and failure.kind == "fatal":
                return False
        try:
            self._model.finalize()
        except Exception:
            traceback.print_exc()
        return True

    def _rest(self, allowance: Allowance) -> None:
        began = monotonic()
        while allowance.has_surplus and not self._front.has_batch(_RECALL_CHECK_S):
            if monotonic() - began >= _IDLE_S or allowance.is_recalled():
                allowance.give_back()

    def _run(self, allowance: Allowance, message: bytes, data: memoryview | None, size_bytes: int) -> Failed | None:
        self._row.begin_run()
        allowance.follow()
        began, pieces = monotonic(), list[Buffer]()
        failure: Failed | None = Failed("out_of_memory", f"its inputs take {size_bytes >> 20} MiB", size_bytes)
        if data is not None:
            pieces, failure = self._execute(decode_execute(message).requests, data)
        run_s = monotonic() - began
        if failure and failure.kind == "out_of_memory":
            failure = Failed(failure.kind, failure.message, allowance.after_shortage(failure.needed_bytes))
        elif run_s > _QUICK_S or self._front.is_decoupled:
            allowance.measure()
        self._row.end_run()
        self._front.send(pieces + frame(Executed(run_s, failure)))
        return failure

    def _execute(self, batch: list[Request], data: memoryview) -> tuple[list[Buffer], Failed | None]:
        model, front, requests = self._model, self._front, list[InferenceRequest]()
        front.busy_thread = threading.get_ident()
        try:
            tensors = tensors_in(data, [head for given in batch for head in given.tensors])
            requests.extend(model.request(given, islice(tensors, len(given.tensors)), front) for given in batch)
            if batch[0].sequence and batch[0].sequence.row >= 0:
                responses = zip(batch, execute_in_rows(model, self._spec, batch, requests), strict=True)
            else:
                responses = zip(batch, model.execute(requests), strict=True)
            return [piece for given, each in responses if each for piece in model.frame(given, each)], None
        # `sys.exit` and a cancelled coroutine are failures like any other.
        except BaseException as error:
            # The front decides what becomes of each.
            for request in requests:
                request.get_response_sender().is_closed = True
            return [], self._failed(error)
        finally:
            front.busy_thread = None

    def _failed(self, error: BaseException) -> Failed:
        failure = classify(error)
        # A message can quote a caller's text, which must not pass for the fault of a device that is not in use.
        if failure.kind == "out_of_memory" or (failure.kind == "fatal" and self.report.device != "cpu"):
            return Failed(failure.kind, failure.message, failure.needed_bytes)
        traceback.print_exc()
        text = f"Failed to process the request(s) for model '{self._spec.name}', message: {describe(error, self._spec)}"
        return Failed("internal", text)
