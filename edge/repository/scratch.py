"""Temporary folders in a place that servers share. Each is locked while its maker lives, so a dead one's can go."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder, which goes when the block ends. Raises OSError."""
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as held:
        # The parent is held for a moment, so that no folder is seen between its making and its locking.
        with _locked(parent, fcntl.LOCK_EX):
            folder = Path(tempfile.mkdtemp(dir=parent, prefix=prefix))
            held.callback(shutil.rmtree, folder, ignore_errors=True)
            held.enter_context(_locked(folder, fcntl.LOCK_EX))
        yield folder


def remove_abandoned(parent: Path, prefix: str) -> None:
    """Removes the folders with this prefix that no process has locked. It never raises."""
    folders = []
    with suppress(OSError), _locked(parent, fcntl.LOCK_EX):
        folders = list(parent.glob(f"{prefix}*"))
    for folder in folders:
        with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[bool]:
    """False if another holds it, or if its file system cannot lock a folder, as NFS cannot."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        is_held = False
        with suppress(OSError):
            fcntl.flock(descriptor, mode)
            is_held = True
        yield is_held
    finally:
        os.close(descriptor)
