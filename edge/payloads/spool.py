"""A queue of calls on disk, bounded in bytes, that outlives the process."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from edge.payloads.records import FORMAT, NewerFormat, Versioned
from edge.payloads.segments import Segments, list_files, lock_folder

_CURSOR_NAME = "cursor.json"
# Always this long and within one sector, so that one write replaces it whole.
_CURSOR_BYTES = 256
# Less than a capture leaves, so that on a disk that they share, old captures make way for unsent calls.
_RESERVE_SHARE = 0.5


class Cursor(Versioned, frozen=True):
    """A place between two lines of the spool."""

    file: str = ""
    offset: int = 0
    request_sent: bool = False


def is_left_unsent(folder: Path) -> bool:
    """Whether it is a spool that has calls to send and no server to send them. Changes nothing."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            sizes = {name: size for _, name, size in list_files(folder)} if lock_folder(fd) else {}
        finally:
            os.close(fd)
    except OSError:
        return False
    cursor = Cursor(FORMAT)
    with contextlib.suppress(OSError, ValueError):
        cursor = msgspec.json.decode((folder / _CURSOR_NAME).read_bytes(), type=Cursor)
    return sum(sizes.values()) > (cursor.offset if cursor.file in sizes else 0)


class Spool:
    """The cursor marks the oldest unsent call. Losing it can only repeat calls. Not safe for two threads at once."""

    def __init__(self, folder: str, max_bytes: int, warn: Callable[[str], None] | None = None) -> None:
        self._segments = Segments(folder, max_bytes, warn, _RESERVE_SHARE)
        self._cursor_fd = os.open(os.path.join(folder, _CURSOR_NAME), os.O_RDWR | os.O_CREAT, 0o600)
        stored, cursor = os.read(self._cursor_fd, 4096), Cursor(FORMAT)
        with contextlib.suppress(ValueError):
            if (found := msgspec.json.decode(stored, type=Versioned).format) > FORMAT:
                raise NewerFormat(found)
            cursor = msgspec.json.decode(stored, type=Cursor)
        is_valid = 0 <= cursor.offset <= self._segments.sizes.get(cursor.file, -1)
        # Written now, so that a full disk later has no block to refuse.
        self._move(cursor if is_valid else Cursor(FORMAT))
        os.ftruncate(self._cursor_fd, _CURSOR_BYTES)

    @property
    def waiting_bytes(self) -> int:
        return self._segments.total_bytes - self._cursor.offset

    @property
    def request_sent(self) -> bool:
        """The receiver has the first half of the oldest call."""
        return self._cursor.request_sent

    def add(self, line: bytes) -> bool:
        """False if it or its disk is full. What is already spooled is never given up for something newer."""
        if not self._segments.has_room(len(line)):
            if self.waiting_bytes or len(line) > self._segments.capacity_bytes:
                return False
            self._remove_sent()
        self._segments.append(line)
        return True

    def oldest(self) -> tuple[bytes, Cursor] | None:
        """The oldest unsent line, and the place after it."""
        sizes = self._segments.sizes
        while name := next(iter(sizes), ""):
            if self._cursor.file != name:
                self._move(Cursor(FORMAT, name))
            if found := self._read(name, self._cursor.offset):
                return found
            if name == self._segments.open_name and self._cursor.offset == sizes[name]:
                break
            self._segments.remove(name)
            self._move(Cursor(FORMAT))
        return None

    def after(self, place: Cursor) -> Iterator[bytes]:
        """The lines from this place on, without moving the cursor."""
        names = list(self._segments.sizes)
        offset = place.offset
        for name in names[names.index(place.file) :]:
            while found := self._read(name, offset):
                offset = found[1].offset
                yield found[0]
            offset = 0

    def mark_request_sent(self) -> None:
        self._move(msgspec.structs.replace(self._cursor, request_sent=True))

    def mark_done(self, place: Cursor) -> None:
        self._move(place)

    def sync(self) -> None:
        self._segments.sync()

    def close(self) -> None:
        if not self.waiting_bytes:
            self._remove_sent()
        os.fsync(self._cursor_fd)
        os.close(self._cursor_fd)
        self._segments.close()

    def _remove_sent(self) -> None:
        for name in list(self._segments.sizes):
            self._segments.remove(name)
        self._move(Cursor(FORMAT))

    def _read(self, name: str, offset: int) -> tuple[bytes, Cursor] | None:
        """None at the end of the file, or at a torn last line."""
        try:
            with (self._segments.folder / name).open("rb") as file:
                file.seek(offset)
                line = file.readline()
        except FileNotFoundError:
            return None
        return (line, Cursor(FORMAT, name, offset + len(line))) if line.endswith(b"\n") else None

    def _move(self, cursor: Cursor) -> None:
        self._cursor = cursor
        # A disk that takes no more writes must not stop the sending that would free it.
        with contextlib.suppress(OSError):
            os.pwrite(self._cursor_fd, msgspec.json.encode(cursor).ljust(_CURSOR_BYTES - 1) + b"\n", 0)
