"""Runs the batches that the front sends: from the input slot, through the model, into the output slot."""

import time
import traceback

import numpy as np

from edge.ipc.messages import Done, Failed, Placement, decode_run, encode
from edge.ipc.parent import Parent
from edge.ipc.slot import ALIGNMENT_BYTES, Slot
from edge.runtime.arrays import text_array
from edge.runtime.failures import classify
from edge.runtime.loading import Ready
from edge.runtime.model import Arrays, RunFailure
from edge.tensors import Tensor, numpy_dtype, pack_strings


def serve(parent: Parent, ready: Ready, max_output_bytes: int, may_spin: bool) -> bool:
    """Until the front says to stop (True) or the device breaks (False)."""
    slots = list(map(Slot, parent.fds))
    runners = [_Runner(ready, max_output_bytes, *pair) for pair in zip(slots[::2], slots[1::2], strict=True)]
    runs = [runner.run_files if ready.handled else runner.run_tensors for runner in runners]
    row = parent.row
    report: Done | Failed
    expects_next = False
    while (message := parent.receive(may_spin and expects_next)) is not None:
        is_wanted = row.begin_run()
        try:
            batch = decode_run(message)
            expects_next = batch.expects_next
            report = runs[batch.slots](batch.inputs) if is_wanted else Done([], 0.0)
        except Exception as error:
            failure = classify(error)
            if failure.kind == "internal" and not isinstance(error, RunFailure):
                traceback.print_exc()
            report = Failed(failure.kind, failure.message)
        row.end_run()
        parent.send(encode(report))
        if type(report) is Failed and report.kind == "fatal":
            return False
    return True


class _Runner:
    def __init__(self, ready: Ready, max_output_bytes: int, input_slot: Slot, output_slot: Slot) -> None:
        self._max_output_bytes = max_output_bytes
        self._model = ready.model
        self._handled = ready.handled
        self._input_slot = input_slot
        self._output_slot = output_slot
        #: None for text.
        self._dtypes = {
            spec.name: None if spec.datatype == "BYTES" else numpy_dtype(spec.datatype)
            for spec in ready.model.signature.inputs
        }

    def run_tensors(self, placements: list[Placement]) -> Done:
        inputs: Arrays = {}
        for name, shape, offset, size_bytes in placements:
            view = self._input_slot.readable(offset + size_bytes)
            if (dtype := self._dtypes[name]) is None:
                inputs[name] = text_array(view[offset : offset + size_bytes], shape)
            else:
                inputs[name] = np.ndarray(shape, dtype, view, offset)
        began = time.perf_counter()
        outputs = self._model.run(inputs)
        run_s = time.perf_counter() - began

        placed, offset = [], 0
        for name, array in outputs.items():
            if array.dtype.hasobject:
                size_bytes = self._write(pack_strings(text.encode() for text in array.flat), offset)
            else:
                size_bytes = array.nbytes
                view = self._room_for(offset + size_bytes)
                np.ndarray(array.shape, array.dtype, view, offset)[...] = array
            placed.append((name, array.shape, offset, size_bytes))
            offset += size_bytes + -size_bytes % ALIGNMENT_BYTES
        return Done(placed, run_s)

    def run_files(self, placements: list[Placement]) -> Done:
        assert self._handled is not None
        inputs = [
            Tensor(name, "BYTES", shape, self._input_slot.readable(offset + size_bytes)[offset : offset + size_bytes])
            for name, shape, offset, size_bytes in placements
        ]
        began = time.perf_counter()
        outputs, row_failures = self._handled.answer(inputs)
        run_s = time.perf_counter() - began

        placed, offset = [], 0
        for tensor in outputs:
            size_bytes = self._write(tensor.data, offset)
            placed.append((tensor.name, tensor.shape, offset, size_bytes))
            offset += size_bytes + -size_bytes % ALIGNMENT_BYTES
        return Done(placed, run_s, row_failures)

    def _write(self, data: bytes | memoryview, offset: int) -> int:
        self._room_for(offset + len(data))[offset : offset + len(data)] = data
        return len(data)

    def _room_for(self, size_bytes: int) -> memoryview:
        if size_bytes > self._max_output_bytes:
            raise RunFailure("rejected", f"its outputs would be over the limit of {self._max_output_bytes >> 20} MiB")
        return self._output_slot.writable(size_bytes)
