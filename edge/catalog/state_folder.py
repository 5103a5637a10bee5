"""The state folder, which several servers may share: who may save in it, and which archives in it are still needed."""

import fcntl
import os
import shutil
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from edge.catalog.saved_state import PARTIAL_PREFIX, SavedState, StateFile, cannot_save
from edge.core.errors import EdgeError, StartupError
from edge.repository.scratch import remove_abandoned

# Two locks, as bytes of one file. POSIX locks end with their process, are not inherited by workers, and go from shared
# to exclusive without being let go in between.
_SAVING_BYTE = 0
_ARCHIVES_BYTE = 1
#: Where temporary folders are made, and how their names begin. Their makers lock them, as `scratch_folder` does.
_SCRATCH_PREFIXES = {"archives": ".", "downloads": ".", "unsaved-downloads": ".", ".snapshots": "tmp"}


class StateFolder:
    """Reads and writes the state folder. Every method blocks, so call it on a thread.

    With `saves` off, the saved state is neither read nor written.
    """

    def __init__(self, directory: str, *, saves: bool) -> None:
        self._directory = Path(os.path.abspath(directory))
        self._file = StateFile(directory) if saves else None
        self.unpack_dir = str(self._directory / "archives")
        # Kept apart, so that a server that does not read the saved state never removes what that names.
        self.download_dir = str(self._directory / ("downloads" if saves else "unsaved-downloads"))
        self._state_is_whole = True
        self._lock_descriptor: int | None = None
        self._opening = threading.Lock()

    def remove_leftovers(self) -> None:
        """Removes what killed servers were writing, whichever mode they ran in. It precedes this server's own saves."""
        for name, prefix in _SCRATCH_PREFIXES.items():
            remove_abandoned(self._directory / name, prefix)
        with suppress(OSError):
            if partials := list(self._directory.glob(f"{PARTIAL_PREFIX}*")):
                # A writer holds the lock for life, so if it is free now, theirs is dead. It is only tested: taking it
                # could turn away a server that is starting. This raises if it is held.
                descriptor = self._open_lock()
                os.lseek(descriptor, _SAVING_BYTE, os.SEEK_SET)
                os.lockf(descriptor, os.F_TEST, 1)
                for partial in partials:
                    partial.unlink(missing_ok=True)

    def restore(self) -> tuple[SavedState, str | None]:
        """As `StateFile.load`. Raises StartupError if another server saves here."""
        if self._file is None:
            return SavedState(), None
        # A read-only folder can still be restored from, and `save` reports it.
        with suppress(OSError):
            if not self._lock(_SAVING_BYTE):
                raise StartupError(
                    f"another Edge keeps its state in {self._directory}; "
                    "give this one its own --state-dir, or --no-config-snapshots"
                )
        state, problem = self._file.load()
        self._state_is_whole = problem is None
        return state, problem

    def save(self, state: SavedState) -> None:
        """Raises EdgeError."""
        if self._file is None:
            return
        try:
            if not self._lock(_SAVING_BYTE):
                raise EdgeError("the change cannot be saved: another Edge keeps its state in this --state-dir")
        except OSError as error:
            raise cannot_save(error) from None
        self._file.save(state)

    def use_archives(self) -> None:
        """From now on no other server prunes here. It precedes unpacking and downloading, which report a bad folder."""
        with suppress(OSError):
            self._lock(_ARCHIVES_BYTE, fcntl.LOCK_SH)

    def prune(self, needed_paths: Iterable[str]) -> None:
        """Removes each unpacked archive and download that holds none of these. Nothing may be added meanwhile."""
        folders = [self.unpack_dir]
        # A state file that could not be read may name any download, and may yet be mended.
        if self._state_is_whole and not (self._file and self._file.has_damaged_copy()):
            folders.append(self.download_dir)
        needed = {parent for path in needed_paths for parent in Path(path).parents}
        unneeded = [entry for folder in folders for entry in Path(folder).glob("*") if entry not in needed]
        with suppress(OSError):
            if not unneeded or not self._lock(_ARCHIVES_BYTE):
                return
            try:
                for entry in unneeded:
                    # An unpacked archive is trusted by its name, so it loses that before it loses any file.
                    shutil.rmtree(entry.rename(entry.with_name(f".removing-{os.urandom(8).hex()}")), ignore_errors=True)
            finally:
                self.use_archives()

    def _lock(self, byte: int, mode: int = fcntl.LOCK_EX | fcntl.LOCK_NB) -> bool:
        """False if another process holds it."""
        descriptor = self._open_lock()
        try:
            fcntl.lockf(descriptor, mode, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _open_lock(self) -> int:
        with self._opening:
            if self._lock_descriptor is None:
                self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._lock_descriptor = os.open(self._directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            return self._lock_descriptor
