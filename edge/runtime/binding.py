"""I/O binding: ONNX Runtime reads a batch from its input slot and writes the answer into its output slot."""

from typing import Any, Protocol

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import SessionIOBinding

from edge.ipc.messages import Placement
from edge.runtime.lanes import Lane, Layout, address_of
from edge.runtime.model import Arrays
from edge.runtime.session import Session

#: `TensorProto.DataType` of each datatype that can be bound. numpy has no name for BF16.
_ONNX_TYPES = {
    "FP32": 1, "UINT8": 2, "INT8": 3, "UINT16": 4, "INT16": 5, "INT32": 6, "INT64": 7, "BOOL": 9, "FP16": 10,
    "FP64": 11, "UINT32": 12, "UINT64": 13, "BF16": 16,
}  # fmt: skip


class Plan(Protocol):
    """Runs one lane's batches of one shape. Making one costs more than a small model's run, so it is kept."""

    #: As in `Done`.
    path: str
    outputs: list[Placement]
    #: Views of the input slot.
    inputs: Arrays

    def start(self) -> "Completion | None":
        """Runs what is in the slot now. Without a completion to wait for, the answer is there already."""


class Completion(Protocol):
    def is_reached(self) -> bool: ...

    def wait(self) -> None: ...


class Binder(Protocol):
    def plan(self, lane: Lane, inputs: list[Placement], outputs: list[Placement] | None) -> Plan | None:
        """None if it has no plan for these. `outputs` are those of a plain run of that shape, if there has been one."""


class Unbindable(Exception):
    """ONNX Runtime does not write this model's answer to the address that it is given."""


class Addresses:
    """Describes a model's tensors to ONNX Runtime as addresses on one device."""

    def __init__(self, session: Session, device_type: str, device_id: int = 0) -> None:
        self.inputs, self.outputs = Layout(session.signature.inputs), Layout(session.signature.outputs)
        self._session = session
        self._device = onnxruntime.OrtDevice.make(device_type, device_id)._get_c_device()

    def arguments(self, placements: list[Placement], base: int, *, is_input: bool) -> list[tuple[Any, ...]]:
        """For `bind_input` or `bind_output`."""
        datatypes = (self.inputs if is_input else self.outputs).datatypes
        arguments = []
        for name, shape, offset, _ in placements:
            try:
                inner = self._session.graph_shape(name, np.broadcast_to(0, shape), is_input=is_input)
            except ValueError:
                raise Unbindable(f"the graph's own shape of {name!r} cannot be told from its config") from None
            arguments.append((name, self._device, _ONNX_TYPES[datatypes[name]], inner, base + offset))
        return arguments

    def bind(self, inputs: list[Placement], input_base: int, outputs: list[Placement], output_base: int) -> Any:
        binding = SessionIOBinding(self._session.native)
        for arguments in self.arguments(inputs, input_base, is_input=True):
            binding.bind_input(*arguments)
        for arguments in self.arguments(outputs, output_base, is_input=False):
            binding.bind_output(*arguments)
        return binding


class SlotBinder:
    """A `Binder` for every provider. ONNX Runtime itself copies between the slots and a device's memory."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._addresses = Addresses(session, "cpu")

    def plan(self, lane: Lane, inputs: list[Placement], outputs: list[Placement] | None) -> Plan | None:
        # An empty tensor has no address of its own.
        if outputs is None or not all(size_bytes for *_, size_bytes in (*inputs, *outputs)):
            return None
        return _SlotPlan(self._session, self._addresses, lane.memory_for(inputs, outputs), inputs, outputs)


class _SlotPlan:
    path = "bound"

    def __init__(
        self,
        session: Session,
        addresses: Addresses,
        memory: tuple[memoryview, memoryview],
        inputs: list[Placement],
        outputs: list[Placement],
    ) -> None:
        self.outputs = outputs
        self.inputs = addresses.inputs.view(memory[0], inputs)
        # A slot that grows is mapped anew. These mappings show the same pages, and stay while they are held.
        self._memory = memory
        source, target = map(address_of, memory)
        self._rebound = addresses.arguments(inputs, source, is_input=True) if session.copies_inputs else None
        self._binding = addresses.bind([] if session.copies_inputs else inputs, source, outputs, target)
        self._unconfirmed = [target + offset for _, _, offset, _ in outputs]
        self._run, self._options = session.native.run_with_iobinding, session.options

    def start(self) -> None:
        binding = self._binding
        if self._rebound is None:
            self._run(binding, self._options)
        else:
            try:
                for arguments in self._rebound:
                    binding.bind_input(*arguments)
                binding.synchronize_inputs()
                self._run(binding, self._options)
                binding.synchronize_outputs()
            finally:
                # Or every plan would hold its last inputs on the device.
                binding.clear_binding_inputs()
        if self._unconfirmed:
            values = binding.get_outputs()
            if [values[index].data_ptr() for index in range(len(values))] != self._unconfirmed:
                raise Unbindable("an output is one of the graph's inputs")
            self._unconfirmed = []
