"""Reads and checks the keys that an operator gives to a command."""

import re
from pathlib import Path

from edge.core.errors import StartupError


def read_key_file(kind: str, path: str) -> str:
    """`kind` is "api" or "admin". An editor's byte order mark and line ending are not part of the key."""
    try:
        return Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise StartupError(f"--{kind}-key-file {path}: {error.strerror}") from None


def check_key(kind: str, key: str) -> None:
    if not re.fullmatch(r"[\x21-\x7e]+", key):
        raise StartupError(f"the {kind} key is empty, or holds more than printable ASCII with no spaces")
