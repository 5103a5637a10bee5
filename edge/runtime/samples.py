"""Makes up input that a model accepts, knowing only its signature."""

import re
from collections.abc import Iterator
from math import prod
from random import Random
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from edge.core.tensors import Datatype, Shape, Signature, TensorSpec, numpy_dtype
from edge.runtime.model import Arrays, RunFailure
from edge.runtime.session import Session

#: Sizes to try for dynamic axes: tokens and features, then small and usual images, then audio.
_LENGTHS = (16, 64, 224, 4096, 1)
_MOST_ELEMENTS = 1 << 22
_STEP_ELEMENTS = 1 << 14
#: One for each row. Quantisation and normalisation across rows show only when the rows differ in scale.
_SCALES = (1.0, 100.0, 0.1, 10.0, 30.0, 3.0, 100.0, 0.3)
_EVERYDAY_ROWS = (2, 7)
#: Integers are often indices. These are tried for all inputs at once, and then each input is widened by itself.
_NARROW_RANGES = (range(2), range(1), range(1, 2))
_WIDE_RANGES = (range(100), range(10), range(4))
_MOST_WIDENED_INPUTS = 8
#: A model accepts any number in these, but means nothing by it, and on a GPU may read outside a table.
_BINARY_NAME = re.compile("mask|token_type|segment", re.IGNORECASE)
_WORDS = "the good bad time people new not very first water day work great small world 12".split()  # noqa: SIM905


class Recipe(Struct, frozen=True):
    """How to make rows for the required inputs."""

    signature: Signature
    shapes: dict[str, Shape]
    ranges: dict[str, range]

    def row(self, index: int) -> Arrays:
        """The same index always gives the same row."""
        random = Random(index)
        return {
            spec.name: _made_up(spec, self.shapes[spec.name], self.ranges[spec.name], index, random)
            for spec in required_inputs(self.signature)
        }


def required_inputs(signature: Signature) -> list[TensorSpec]:
    return [spec for spec in signature.inputs if not spec.optional]


def find_recipe(session: Session, shapes: dict[str, Shape] | None = None) -> Recipe | RunFailure:
    """The first recipe whose input the model runs, or else the failure that says most about why there is none."""
    signature = session.signature
    inputs = required_inputs(signature)
    failures = []
    for candidate in [shapes] if shapes else _candidate_shapes(inputs):
        for values in _NARROW_RANGES if any("INT" in spec.datatype for spec in inputs) else _NARROW_RANGES[:1]:
            recipe = Recipe(signature, candidate, {spec.name: values for spec in inputs})
            if not isinstance(result := session.attempt(recipe.row(0)), RunFailure):
                return recipe
            failures.append(result)
    return next((failure for failure in failures if failure.kind != "rejected"), failures[0])


def widen(session: Session, recipe: Recipe) -> Recipe:
    """Lets each integer input vary as widely as the model allows."""
    inputs = required_inputs(recipe.signature)
    names = [spec.name for spec in inputs if "INT" in spec.datatype and not _BINARY_NAME.search(spec.name)]
    for name in names[:_MOST_WIDENED_INPUTS]:
        for values in _WIDE_RANGES:
            wider = Recipe(recipe.signature, recipe.shapes, recipe.ranges | {name: values})
            if not isinstance(session.attempt(wider.row(0)), RunFailure):
                recipe = wider
                break
    return recipe


def varied_inputs(session: Session) -> list[Arrays]:
    """The canary, and up to two other inputs of its shapes that the model accepts, all of everyday magnitude."""
    if session.canary is None:
        return []
    first = {spec.name: session.canary[spec.name] for spec in required_inputs(session.signature)}
    recipe = find_recipe(session, {name: array.shape for name, array in first.items()})
    others = list(map(widen(session, recipe).row, _EVERYDAY_ROWS)) if isinstance(recipe, Recipe) else []
    return [inputs for inputs in (first, *others) if not isinstance(session.attempt(inputs), RunFailure)]


def random_array(datatype: Datatype, shape: Shape) -> NDArray[Any]:
    return _made_up(TensorSpec("", datatype, shape), shape, range(2), 0, Random(0))


def _candidate_shapes(inputs: list[TensorSpec]) -> Iterator[dict[str, Shape]]:
    seen: list[dict[str, Shape]] = []
    for length in _LENGTHS:
        for channels in (None, 3, 1):
            shapes = {spec.name: _one_row(spec.shape, length, channels) for spec in inputs}
            affordable = all(prod(shape) <= _MOST_ELEMENTS for shape in shapes.values())
            if shapes not in seen and (affordable or length == 1 or not seen):
                seen.append(shapes)
                yield shapes


def _one_row(declared: Shape | None, length: int, channels: int | None) -> Shape:
    if declared is None:
        return (1, length)
    sizes = [length if size == -1 else size for size in declared]
    if declared[:1] == (-1,):
        sizes[0] = 1
    if channels and len(declared) >= 4 and declared[1] == -1:
        sizes[1] = channels
    return tuple(sizes)


def _made_up(spec: TensorSpec, shape: Shape, values: range, index: int, random: Random) -> NDArray[Any]:
    count = prod(shape)
    if spec.datatype == "BYTES":
        texts = [" ".join(random.choices(_WORDS, k=index + 1)) for _ in range(count)]
        return np.array(texts, dtype=object).reshape(shape)
    flat = np.empty(count, numpy_dtype(spec.datatype))
    # In steps, because copies of a large input would be the peak of a worker's memory.
    for start in range(0, count, _STEP_ELEMENTS):
        # numpy.random takes longer to import than a small model does to load.
        bits = np.frombuffer(random.randbytes(2 * min(_STEP_ELEMENTS, count - start)), np.uint16)
        flat[start : start + len(bits)] = _values_from(bits, spec, values, index)
    if "INT" in spec.datatype and "mask" not in spec.name.lower():
        # Row 0 holds the largest value, so trying it tries the range, and the rows differ wherever they can.
        flat[:1] = values[-1 - index % len(values)]
    return flat.reshape(shape)


def _values_from(bits: NDArray[np.uint16], spec: TensorSpec, values: range, index: int) -> NDArray[Any]:
    if "mask" in spec.name.lower():
        return np.ones(len(bits))
    if spec.datatype == "BOOL":
        return bits % 2
    if "INT" in spec.datatype:
        return values.start + bits % len(values)
    unit = (bits.astype(np.float32) + 0.5) / 65536
    # Many features are never negative, so half of the rows are not.
    return (unit if index % 4 in (0, 3) else 2 * unit - 1) * _SCALES[index % len(_SCALES)]
