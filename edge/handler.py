"""The public interface for handlers, which turn a posted file into tensors and the model's outputs into a reply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["BadInput", "Context", "Handler"]


class BadInput(Exception):
    """Raise this when the caller is at fault. That caller gets a 400 with this message; its batch-mates are served."""


class Context(Struct, frozen=True, kw_only=True):
    #: The folder that holds the handler's file, and the other files that go with the model.
    folder: Path
    #: `handlerOptions` of `model-config.yaml`.
    options: Mapping[str, Any] = {}


class Handler(ABC):
    """Subclass this once in the file that `handler:` names. Each worker calls its own instance, from one thread.

    Both methods see one request, as if it ran alone. Edge does the batching, so `preprocess` may be called for several
    requests before `postprocess` is called for the first: keep nothing about a request on `self`.
    """

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def preprocess(self, data: bytes) -> Mapping[str, Any]:
        """The model's inputs by name, as numpy arrays of the model's datatypes and shapes, batch axis included.

        Any other entry whose name starts with an underscore is handed to `postprocess` unchanged, among the outputs.
        """

    @abstractmethod
    def postprocess(self, outputs: Mapping[str, NDArray[Any]]) -> object:
        """The reply: `bytes` or `str` are sent as they are; anything else, numpy values included, as JSON."""
