"""Libraries of custom operators: which names `customOps` may hold, and the files that they mean.

A library is code, so it comes only from where a handler could. The one addition is an absolute path in a config that
the operator keeps on disk, which is how Triton's configs name theirs.
"""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from edge.core.errors import LoadError, quoted
from edge.repository.folders import find_file
from edge.repository.names import stays_inside

#: Stands for the library of the package onnxruntime-extensions.
EXTENSIONS = "extensions"
_LIBRARY = re.compile(r".+\.so(\.\d+)*")


def is_library(path: PurePath) -> bool:
    return bool(_LIBRARY.fullmatch(path.name))


def library_problem(name: str, folders: Sequence[str]) -> str | None:
    """Why `name` means no library, or None if it means one."""
    if name == EXTENSIONS:
        return None
    if not is_library(PurePath(name)) or not (stays_inside(name) or os.path.isabs(name)):
        return (
            f"expected {EXTENSIONS}, a .so file beside the model or the absolute path of one, got {quoted(name, 200)}"
        )
    if find_file(name, folders) is None:
        return f"{quoted(name, 200)} is {'missing' if os.path.isabs(name) else 'not in the folder of the model'}"
    return None


def library_paths(names: Iterable[str], folders: Sequence[str]) -> tuple[str, ...]:
    """The absolute path of each file that is named, once."""
    paths = (find_file(name, folders) for name in names if name != EXTENSIONS)
    return tuple(dict.fromkeys(os.path.abspath(path) for path in paths if path))


def refuse_absolute(names: Iterable[object], subject: str) -> None:
    """For a config that came in an archive or a call. It is refused before any file is looked for."""
    for name in names:
        if isinstance(name, str) and os.path.isabs(name):
            raise LoadError(f"{subject} may name only libraries inside the model's folder, not {quoted(name, 200)}")
