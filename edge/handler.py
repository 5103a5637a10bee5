"""The public interface for handlers, which turn a posted file into tensors and the model's outputs into a reply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import Struct

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["BadInput", "Context", "Field", "Form", "Handler", "Query", "Response"]


class BadInput(Exception):
    """Raise this when the caller is at fault. That caller gets a 400 with this message; its batch-mates are served."""


class Context(Struct, frozen=True, kw_only=True):
    #: The folder that holds the handler's file, and the other files that go with the model.
    folder: Path
    #: `handlerOptions` of `model-config.yaml`.
    options: Mapping[str, Any] = {}


class Field(Struct, frozen=True):
    """One field of a form."""

    name: str
    data: bytes
    #: As the caller gave it, so never a path to trust. None for a field that is no file.
    filename: str | None = None
    content_type: str = ""


class Form(Struct, frozen=True):
    """The fields of a request's form, in the order sent. It is empty for a request that is no form."""

    _NOUN: ClassVar[str] = "form field"

    fields: tuple[Field, ...] = ()

    def files(self, name: str) -> list[bytes]:
        """The contents of every field of that name."""
        return [field.data for field in self.fields if field.name == name]

    def file(self, name: str) -> bytes:
        """The contents of the one field of that name. Raises `BadInput` if there are none or several."""
        found = self.files(name)
        if len(found) != 1:
            raise BadInput(f"expected one {self._NOUN} called {name!r}; found {len(found)}")
        return found[0]

    def text(self, name: str, default: str | None = None) -> str:
        """Like `file`, as UTF-8 text. `default` stands in for a field that was not sent."""
        if default is not None and not self.files(name):
            return default
        try:
            return self.file(name).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise BadInput(f"the {self._NOUN} {name!r} is not UTF-8 text") from None


class Query(Form, frozen=True):
    """The parameters of a request's URL, in the order sent. They are read like a form's fields."""

    _NOUN: ClassVar[str] = "query parameter"


class Response(Struct, frozen=True):
    """What `postprocess` returns to choose the reply's content type, such as `audio/wav`."""

    #: A `str` is sent as UTF-8.
    body: bytes | str
    content_type: str


class Handler(ABC):
    """Subclass this once in the file that `handler:` names. Each worker calls its own instance, from one thread.

    Both methods see one request, as if it ran alone. Edge does the batching, so `preprocess` may be called for several
    requests before `postprocess` is called for the first: keep nothing about a request on `self`.
    """

    #: Whether `/predictions` also takes GET, with empty `data`. Any web page can make a browser send one, so set this
    #: only if a request changes nothing.
    allow_get: bool = False

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def preprocess(self, data: bytes) -> Mapping[str, Any]:
        """The model's inputs by name, as numpy arrays of the model's datatypes and shapes, batch axis included.

        Any other entry whose name starts with an underscore is handed to `postprocess` unchanged, among the outputs.

        Add a parameter called `form` to get the request's whole `Form` as well. `data` is then empty for a multipart
        form in which no one field is the data. A parameter called `query` gets the URL's `Query`.
        """

    @abstractmethod
    def postprocess(self, outputs: Mapping[str, NDArray[Any]]) -> object:
        """The reply. `bytes`, a `str` or a `Response` is sent as it is; all else, numpy values included, as JSON."""
