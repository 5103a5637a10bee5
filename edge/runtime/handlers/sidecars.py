"""Finds and reads what a handler is configured with: the files beside the model, and `handlerOptions`."""

from pathlib import Path
from typing import TypeVar

import msgspec

from edge.errors import LoadError
from edge.repository.spec import ModelSpec

T = TypeVar("T")


def find(spec: ModelSpec, name: str) -> Path | None:
    paths = (Path(folder, name) for folder in spec.folders or (Path(spec.path).parent,))
    return next((path for path in paths if path.is_file()), None)


def read_json(spec: ModelSpec, name: str, schema: type[T]) -> T | None:
    """None if there is no such file."""
    path = find(spec, name)
    if path is None:
        return None
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=schema)
    except OSError as error:
        raise LoadError(f"{name} cannot be read: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise LoadError(f"{name}: {error}") from error


def read_options(spec: ModelSpec, schema: type[T]) -> T:
    try:
        return msgspec.convert(spec.settings.handler_options, schema)
    except msgspec.ValidationError as error:
        keys = ", ".join(field.encode_name for field in msgspec.structs.fields(schema))  # type: ignore[arg-type]
        raise LoadError(f"handlerOptions: {error}; {spec.settings.handler} takes {keys}") from error
