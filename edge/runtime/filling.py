"""`padBatchTo`: fills each batch up to one of a few fixed sizes, because GPU kernels are planned per shape."""

import sys

import numpy as np

from edge.core.inference import Batching
from edge.runtime.model import Arrays
from edge.runtime.samples import required_inputs
from edge.runtime.session import Session


class FilledModel:
    """A `Model`. With no sizes, it is the session itself."""

    def __init__(self, session: Session, batching: Batching, sizes: tuple[int, ...]) -> None:
        self.signature = session.signature
        self.batching = batching
        self._session = session
        self._sizes = sorted(sizes)
        self._required_count = len(required_inputs(session.signature))

    def filled_size(self, inputs: Arrays) -> int:
        """The rows that this batch is filled up to; 0 if it runs as it is."""
        # An optional input was never probed, and need not have rows.
        if not self._sizes or len(inputs) != self._required_count:
            return 0
        rows, *others = row_counts(inputs)
        size = next((size for size in self._sizes if size >= rows), rows)
        return 0 if others or rows in (0, size) else size

    def run(self, inputs: Arrays) -> Arrays:
        if not (size := self.filled_size(inputs)):
            return self._session.run(inputs)
        (rows,) = row_counts(inputs)
        outputs = self._session.run(repeat_rows(inputs, size))
        if all(array.shape[:1] == (size,) for array in outputs.values()):
            return {name: array[:rows] for name, array in outputs.items()}
        print("padBatchTo is now off: the model's outputs do not have a row for each input row", file=sys.stderr)
        self._sizes = []
        return self._session.run(inputs)


def row_counts(inputs: Arrays) -> set[int]:
    """The lengths of the first axes. All rows share a scalar."""
    return {len(array) for array in inputs.values() if array.ndim}


def repeat_rows(inputs: Arrays, size: int) -> Arrays:
    """Copies of real rows are sure to be as acceptable to the model as those are, which zeros are not."""
    return {name: array[np.arange(size) % len(array)] if array.ndim else array for name, array in inputs.items()}
