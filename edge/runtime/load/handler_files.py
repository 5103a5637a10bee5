"""Follows the files that a user's handler opens, through Python's audit events."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from edge.runtime.snapshot import Snapshot


class HandlerFiles:
    """Notes what is read while the handler loads, and keeps what it writes from vanishing with the snapshot."""

    def __init__(self, snapshot: Snapshot | None) -> None:
        self._snapshot = snapshot
        self._read: set[Path] | None = set()
        sys.addaudithook(self._on_event)

    def files_read(self) -> set[Path]:
        """So far. Later ones are not noted."""
        read, self._read = self._read or set(), None
        return read

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "sqlite3.connect") or not isinstance(arguments[0], str | os.PathLike):
            return
        flags = arguments[2] if event == "open" else os.O_RDWR
        if flags & os.O_ACCMODE == os.O_RDONLY:
            if self._read is not None:
                self._read.add(Path(os.path.realpath(arguments[0])))
        elif self._snapshot and not flags & os.O_EXCL:
            path = Path(os.path.realpath(arguments[0]))
            if (original := self._snapshot.original_of(path)) and path.parent.is_dir():
                # The open that is about to happen follows this link.
                with contextlib.suppress(OSError):
                    original.parent.mkdir(parents=True, exist_ok=True)
                    (link := path.with_name(f".link-{os.getpid()}")).symlink_to(original)
                    link.replace(path)
