"""Finds and reads what a handler is configured with: the files beside the model, and `handlerOptions`."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from edge.core.errors import LoadError, quoted
from edge.core.spec import ModelSpec

T = TypeVar("T")


class Sidecars:
    """The files beside a model. The first of its folders that holds a name wins."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self.folders = tuple(folders)

    @classmethod
    def of(cls, spec: ModelSpec) -> "Sidecars":
        return cls(map(Path, spec.folders) if spec.folders else [Path(spec.path).parent])

    def under(self, name: str) -> "Sidecars":
        return Sidecars(folder / name for folder in self.folders)

    def find(self, name: str) -> Path | None:
        """None if there is no such file. Raises LoadError if there was meant to be one, lest defaults stand in."""
        paths = [folder / name for folder in self.folders]
        if found := next((path for path in paths if path.is_file()), None):
            return found
        for path in paths:
            if path.is_symlink():
                raise LoadError(f"{name} is a broken link")
            for other in os.listdir(path.parent) if path.parent.is_dir() else ():
                # Editors on Windows add an ending, and then hide it.
                if other.lower() in (path.name.lower() + ending for ending in ("", ".txt", path.suffix)):
                    raise LoadError(f"{quoted(other)} is not read; expected a file named {name}")
        return None

    def read_json(self, name: str, schema: type[T]) -> T | None:
        """None if there is no such file."""
        path = self.find(name)
        if path is None:
            return None
        try:
            # Unlike msgspec, this takes a byte-order mark, UTF-16, and the NaN that Python programs write.
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise LoadError(f"{name} cannot be read: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise LoadError(f"{name} is not valid {error.encoding.upper()}; save the file as UTF-8") from error
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{name} is not valid JSON: {error}") from error
        return converted(content, schema, name)


def converted(content: object, schema: type[T], file_name: str) -> T:
    try:
        return msgspec.convert(content, schema)
    except msgspec.ValidationError as error:
        raise LoadError(f"{file_name}: {error}") from error


def cannot_apply(file_name: str, key: str, value: object) -> LoadError:
    """The refusal of a setting that changes the answer, and that the built-in handlers do not implement."""
    return LoadError(
        f"{file_name}: {quoted(key)} is {quoted(value)}, which a built-in handler cannot apply; "
        "serve this model with a handler of your own"
    )


def read_options(spec: ModelSpec, schema: type[T]) -> T:
    try:
        return msgspec.convert(spec.settings.handler_options, schema)
    except msgspec.ValidationError as error:
        keys = ", ".join(field.encode_name for field in msgspec.structs.fields(schema))  # type: ignore[arg-type]
        raise LoadError(f"handlerOptions: {error}; {spec.settings.handler} takes {keys}") from error
