"""A loaded model as the rest of the worker sees it: arrays in, arrays out."""

from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from edge.core.inference import Batching
from edge.core.tensors import Signature

#: Tensors by name, in the shapes that clients see. Strings are `str` elements of an object array, in and out.
Arrays = dict[str, NDArray[Any]]
#: As in `edge.ipc.messages.Failed`.
FailureKind = Literal["rejected", "out_of_memory", "unsplittable", "internal", "fatal"]


class RunFailure(Exception):
    """A run failed as a whole. The message is fit to show a caller."""

    def __init__(self, kind: FailureKind, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.kind: FailureKind = kind
        self.message = message
        self.needed_bytes = needed_bytes


class Model(Protocol):
    @property
    def signature(self) -> Signature: ...

    @property
    def batching(self) -> Batching:
        """Rows may be run together only when its size is above 0."""

    def run(self, inputs: Arrays) -> Arrays:
        """Gives every output, in signature order, or raises `RunFailure`. Off the CPU, it is for one thread."""
