"""The folders in which workers keep their copies of a model's files: whose they are, and when they go."""

import contextlib
import fcntl
import os
import tempfile
from itertools import count
from pathlib import Path


class CopyFolders:
    """Each server has a folder of its own under `root`, and holds a lock on it for as long as it lives.

    So servers can share a state folder, and what one leaves after `kill -9` is removed by the next at its start.
    """

    def __init__(self, root: str) -> None:
        self._root = Path(root)
        self._own: Path | None = None
        self._numbers = count(1)

    def new_folder(self) -> str:
        """A path that is not in use, for a worker to make. Empty if the state folder cannot be written."""
        if self._own is None:
            with contextlib.suppress(OSError):
                self._own = self._claim()
        return str(self._own / str(next(self._numbers))) if self._own else ""

    def _claim(self) -> Path:
        self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._root.mkdir(mode=0o700, exist_ok=True)
        # Held for a moment, so that no folder is seen between its making and its locking.
        turn = _lock(self._root, fcntl.LOCK_EX)
        try:
            own = Path(tempfile.mkdtemp(dir=self._root))
            _lock(own, fcntl.LOCK_EX)
        finally:
            os.close(turn)
        return own


def _lock(folder: Path, mode: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, mode)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
