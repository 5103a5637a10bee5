"""Reads a small text file in whichever encoding an editor saved it."""

import codecs
from pathlib import Path

from edge.errors import LoadError

_LIMIT_BYTES = 8 << 20
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, label: str) -> str:
    """The text with `\\n` line ends and no byte-order mark. `label` names the file in errors."""
    if not path.is_file():
        raise LoadError(
            f"{label}: {'not a file, or a broken link' if path.is_symlink() or path.exists() else 'missing'}"
        )
    try:
        with path.open("rb") as file:
            raw = file.read(_LIMIT_BYTES + 1)
    except OSError as error:
        raise LoadError(f"{label}: cannot be read: {error.strerror}") from None
    if len(raw) > _LIMIT_BYTES:
        raise LoadError(f"{label}: larger than {_LIMIT_BYTES >> 20} MiB")
    try:
        text = raw.decode(_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{label}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    if raw[:2].count(0) == 1:
        return "utf-16-be" if raw[0] == 0 else "utf-16-le"
    return "utf-8"
