"""Refuses input that a device would answer with garbage, or would stop to build an engine for."""

from msgspec import Struct

from edge.core.errors import quoted
from edge.core.tensors import Shape
from edge.runtime.model import Arrays, RunFailure

#: For each input, the smallest and the largest shape.
ShapeRanges = dict[str, tuple[Shape, Shape]]


class Limits(Struct, frozen=True):
    #: As in `GraphTraits`. CUDA's Gather raises nothing for an index outside its table.
    index_ranges: dict[str, tuple[int, int]] = {}
    #: TensorRT's profiles. Input must fit one of them, if there are any.
    profiles: tuple[ShapeRanges, ...] = ()

    def check_values(self, inputs: Arrays) -> None:
        for name, (least, greatest) in self.index_ranges.items():
            if (array := inputs.get(name)) is not None and array.size:
                for index in (int(array.max()), int(array.min())):
                    if not least <= index <= greatest:
                        problem = f"idx={index} is outside its table, which takes {least} to {greatest}"
                        raise RunFailure("rejected", f"input {quoted(name)}: {problem}")

    def check_shapes(self, inputs: Arrays) -> None:
        misfits = [_misfit(profile, inputs) for profile in self.profiles]
        if misfits and all(misfits):
            raise RunFailure("rejected", misfits[0])


def _misfit(profile: ShapeRanges, inputs: Arrays) -> str:
    for name, (least, greatest) in profile.items():
        # With another rank, the profile gives the values of a tensor that is itself a shape.
        shape = inputs[name].shape if name in inputs and inputs[name].ndim == len(least) else least
        if not all(low <= size <= high for low, size, high in zip(least, shape, greatest, strict=True)):
            built = f"the TensorRT engine is built for {list(least)} to {list(greatest)}"
            return f"input {quoted(name)} has shape {list(shape)}, but {built}"
    return ""
