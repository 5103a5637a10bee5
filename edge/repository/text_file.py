"""Reads the small files that people write beside a model."""

import codecs
from pathlib import Path

from edge.core.errors import LoadError, quoted
from edge.repository.folders import visible_entries

_LIMIT_BYTES = 8 << 20


def read_bytes(path: Path, label: str) -> bytes:
    """For a parser that decodes them itself. `label` names the file in errors."""
    if not path.is_file():
        if path.is_symlink() or path.exists():
            raise LoadError(f"{label}: not a file, or a broken link")
        name = path.name.lower()
        alike = [entry.name for entry in visible_entries(path.parent) if entry.name.lower() in (name, f"{name}.txt")]
        raise LoadError(f"{label}: missing" + (f"; the folder has {quoted(alike[0])}" if alike else ""))
    try:
        with path.open("rb") as file:
            raw = file.read(_LIMIT_BYTES + 1)
    except OSError as error:
        raise LoadError(f"{label}: cannot be read: {error.strerror}") from None
    if len(raw) > _LIMIT_BYTES:
        raise LoadError(f"{label}: larger than {_LIMIT_BYTES >> 20} MiB")
    return raw


def read_text(path: Path, label: str) -> str:
    """A UTF-8 file's text, with `\\n` line ends and no byte-order mark."""
    raw = read_bytes(path, label)
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise encoding_error(error.object, error.start, label) from None
    if "\0" in text:
        raise encoding_error(raw, 0, label)
    return with_plain_line_ends(text)


def with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_error(raw: bytes, position: int, label: str) -> LoadError:
    """Names what is wrong with a file that could not be decoded at this byte."""
    if b"\0" in raw or raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return LoadError(f"{label}: looks like UTF-16, UTF-32 or binary data; save the file as UTF-8")
    line = raw.count(b"\n", 0, position) + 1
    return LoadError(f"{label}, line {line}: not valid UTF-8; save the file as UTF-8")
