"""A worker's pair of slots: where a batch's tensors lie in them, and the part of them that a GPU may have locked."""

import ctypes
import mmap
from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import numpy as np

from edge.core.tensors import ALIGNMENT_BYTES, ITEM_BYTES, Shape, TensorSpec, numpy_dtype, pack_strings
from edge.ipc.messages import Placement
from edge.ipc.slot import Slot
from edge.runtime.arrays import text_array
from edge.runtime.model import Arrays, RunFailure


class Lane:
    """The input slot and the output slot of one batch. A worker has two lanes, so that a second batch can wait."""

    def __init__(self, inputs: Slot, outputs: Slot, max_output_bytes: int) -> None:
        self.inputs = inputs
        self.outputs = outputs
        #: Second mappings of the start of each slot, once they are page-locked. CUDA refuses a copy that lies partly
        #: in locked memory, so a larger batch goes through the slots' own mappings.
        self.locked: tuple[memoryview, memoryview] | None = None
        #: Told how far the output slot is about to be written. It may raise RunFailure.
        self.on_fill: Callable[[Slot, int], None] = lambda *_: None
        self._max_output_bytes = max_output_bytes

    def map_again(self, input_bytes: int, output_bytes: int) -> tuple[memoryview, memoryview]:
        """For `locked`."""
        self.inputs.writable(input_bytes)
        self.outputs.writable(output_bytes)
        return memoryview(mmap.mmap(self.inputs.fd, input_bytes)), memoryview(mmap.mmap(self.outputs.fd, output_bytes))

    def memory_for(self, inputs: list[Placement], outputs: list[Placement]) -> tuple[memoryview, memoryview]:
        """Mappings that hold these tensors: the locked ones, if they are large enough."""
        input_bytes, output_bytes = end_of(inputs), end_of(outputs)
        writable = self.room_for(output_bytes)
        if self.locked and input_bytes <= len(self.locked[0]) and output_bytes <= len(self.locked[1]):
            return self.locked
        return self.inputs.readable(input_bytes), writable

    def room_for(self, size_bytes: int) -> memoryview:
        if size_bytes > self._max_output_bytes:
            raise RunFailure("rejected", f"its outputs would be over the limit of {self._max_output_bytes >> 20} MiB")
        self.on_fill(self.outputs, size_bytes)
        return self.outputs.writable(size_bytes)

    def write(self, tensors: Iterable[tuple[str, Shape, Any]]) -> list[Placement]:
        """Copies tensors into the output slot. The data of each is an array, or bytes."""
        placed, offset = [], 0
        for name, shape, data in tensors:
            if not isinstance(data, np.ndarray):
                size_bytes = len(data)
                self.room_for(offset + size_bytes)[offset : offset + size_bytes] = data
            elif data.dtype.hasobject:
                size_bytes = len(packed := pack_strings(text.encode() for text in data.flat))
                self.room_for(offset + size_bytes)[offset : offset + size_bytes] = packed
            else:
                size_bytes = data.nbytes
                np.ndarray(shape, data.dtype, self.room_for(offset + size_bytes), offset)[...] = data
            placed.append((name, shape, offset, size_bytes))
            offset += size_bytes + -size_bytes % ALIGNMENT_BYTES
        return placed


class Layout:
    """Places a model's inputs, or its outputs, in memory, and views them there."""

    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.datatypes = {spec.name: spec.datatype for spec in specs}
        self._dtypes = {name: numpy_dtype(datatype) for name, datatype in self.datatypes.items()}

    def place(self, shapes: Iterable[tuple[str, Shape]], alignment_bytes: int = ALIGNMENT_BYTES) -> list[Placement]:
        """For numeric tensors, one after another."""
        placed, offset = [], 0
        for name, shape in shapes:
            size_bytes = prod(shape) * ITEM_BYTES[self.datatypes[name]]
            placed.append((name, shape, offset, size_bytes))
            offset += size_bytes + -size_bytes % alignment_bytes
        return placed

    def view(self, memory: memoryview, placements: list[Placement]) -> Arrays:
        """Numbers are not copied."""
        arrays: Arrays = {}
        for name, shape, offset, size_bytes in placements:
            if (dtype := self._dtypes[name]).hasobject:
                arrays[name] = text_array(memory[offset : offset + size_bytes], shape)
            else:
                arrays[name] = np.ndarray(shape, dtype, memory, offset)
        return arrays


def end_of(placements: list[Placement]) -> int:
    return placements[-1][2] + placements[-1][3] if placements else 0


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
