"""Identifies a model by the contents of its files."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from edge.core.errors import LoadError, quoted

_CHUNK_BYTES = 1 << 20


def content_hash(folder: Path, files: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for name in files:
        if not (folder / name).is_file():
            raise LoadError(f"the file {quoted(name)} is missing")
        with (folder / name).open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()


def stamp(path: Path) -> tuple[int, int, int, int]:
    """The inode, the size and the times of modification and change, which differ once the file is written."""
    if not path.is_file():
        raise LoadError(f"the file {quoted(path.name)} is missing")
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
