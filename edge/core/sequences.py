"""What a model carries from one step of a sequence to the next, and the inputs that the server fills in for it."""

import struct
from math import prod
from typing import Literal

from msgspec import Struct

from edge.core.tensors import ITEM_BYTES, Datatype, Shape, Tensor, TensorSpec, pack_strings

ControlKind = Literal["START", "END", "READY", "CORRID"]


class Control(Struct, frozen=True):
    """An input that tells the model where in which sequence a step is."""

    name: str
    kind: ControlKind
    datatype: Datatype
    #: One element each. Empty for CORRID.
    false: bytes = b""
    true: bytes = b""

    def tensor(self, shape: Shape, sequence_id: int | str, is_start: bool, is_end: bool) -> Tensor:
        if self.kind != "CORRID":
            is_set = is_start if self.kind == "START" else is_end if self.kind == "END" else True
            element = self.true if is_set else self.false
        elif self.datatype == "BYTES":
            element = pack_strings([str(sequence_id).encode()])
        else:
            element = struct.pack("<Q", int(sequence_id))[: ITEM_BYTES[self.datatype]]
        return Tensor(self.name, self.datatype, shape, element * prod(shape))


class State(Struct, frozen=True):
    """An input that is fed from an output of the sequence's previous step."""

    input_name: str
    output_name: str
    #: As `config.pbtxt` declares them, with the batch axis. None where the graph alone decides.
    datatype: Datatype | None = None
    shape: Shape | None = None
    #: Of one row at the sequence's start. Its data is zeros unless it is given.
    initial_shape: Shape | None = None
    initial_data: bytes | None = None

    def initial(self, spec: TensorSpec, batch_axis: int) -> Tensor:
        """For the input that `spec` describes. An open axis besides the batch's starts empty, as a cache does."""
        shape = self.initial_shape
        if shape is None:
            shape = tuple(int(axis == batch_axis) if size == -1 else size for axis, size in enumerate(spec.shape or ()))
        # Four zero bytes are an empty string.
        data = self.initial_data or bytes(prod(shape) * (ITEM_BYTES[spec.datatype] or 4))
        return Tensor(spec.name, spec.datatype, shape, data)


class Sequencing(Struct, frozen=True):
    controls: tuple[Control, ...] = ()
    states: tuple[State, ...] = ()
    #: How many sequences one process of a Python model is written to hold at once.
    slots: int = 1
    #: Such a model may know a sequence by its place in the batch.
    keeps_rows: bool = False

    @property
    def input_names(self) -> set[str]:
        """Those that clients neither see nor send."""
        return {control.name for control in self.controls} | {state.input_name for state in self.states}

    def id_for(self, number: int) -> int | str:
        """A sequence id of the type that the model takes."""
        return str(number) if any(control.datatype == "BYTES" for control in self.controls) else number


def one_row(spec: TensorSpec) -> Shape:
    """The shape of a control input for one step."""
    return (1,) if spec.shape is None else tuple(map(abs, spec.shape))
