"""Names that are safe: of models and versions in URLs, labels and logs, and of files inside a folder."""

import re
import unicodedata
from pathlib import PurePosixPath

from edge.core.errors import quoted

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def name_problem(text: str, what: str = "model name") -> str | None:
    """Why `text` cannot name a model or a version, or None if it can."""
    if _NAME.fullmatch(text):
        return None
    return (
        f"{what} {quoted(text)} is not allowed: use 1 to 128 ASCII letters, digits, '_', '-' and '.', "
        "starting with a letter, a digit or '_'"
    )


def safe_name(file_name: str) -> str:
    """The model name for a file or folder: accents are dropped, and each run of other characters becomes `_`."""
    if _NAME.fullmatch(file_name):
        return file_name
    plain = "".join(c for c in unicodedata.normalize("NFKD", file_name) if not unicodedata.combining(c))
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", plain)[:128].strip("_.-") or "model"


def version_order(version: str) -> tuple[tuple[tuple[int, str], ...], str]:
    """Sorts numbers as numbers, so that 10 follows 9 and 1.10 follows 1.9."""
    parts = re.findall(r"([0-9]+)|([^0-9]+)", version)
    return tuple((int(digits) if digits else -1, letters) for digits, letters in parts), version


def stays_inside(file_name: str) -> bool:
    """Whether a relative name, with either kind of slash, leads nowhere above the folder that it starts in."""
    place = PurePosixPath(file_name.replace("\\", "/"))
    return not place.is_absolute() and ".." not in place.parts and "\0" not in file_name
