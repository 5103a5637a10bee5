"""A folder of numbered JSON Lines files with one writer, as captures and spools both are."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

_NAME = re.compile(r"payloads-(\d+)-\d{8}T\d{6}Z\.jsonl")
_MAX_FILE_BYTES = 64 * 1024 * 1024
_LEAST_FILES = 8
#: This much of the disk is left free, or a tenth of a smaller one, so that the server can still save its state.
_RESERVE_BYTES = 256 * 1024 * 1024
# The disk is not measured for each line: that is slow over a network, and some show a deleted file's room only later.
_MEASURES_PER_RESERVE = 8


class FolderInUse(Exception):
    pass


def make_private_folder(path: str | Path) -> None:
    """A folder that already exists keeps its mode."""
    folder = Path(path)
    if not folder.is_dir():
        if not folder.parent.exists():
            make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def list_files(folder: Path) -> list[tuple[int, str, int]]:
    """The number, name and size of each, oldest first."""
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if match := _NAME.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):
                    found.append((int(match[1]), entry.name, entry.stat().st_size))
    return sorted(found)


def lock_folder(fd: int) -> bool:
    """False if it has a writer already. The lock ends when the descriptor is closed."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # NFS cannot lock a folder.
    return True


class Segments:
    """Appends whole lines. A file is never reopened, so a line torn by a crash stays the last of its file.

    It leaves `reserve_share` of the disk's reserve free. `warn` is called once, when the disk first has less room than
    `max_bytes` would allow.
    """

    def __init__(
        self, folder: str, max_bytes: int, warn: Callable[[str], None] | None = None, reserve_share: float = 1.0
    ) -> None:
        self.folder = Path(folder)
        #: What its files may hold in all: `max_bytes`, or less if the disk had no room for that when last measured.
        self.capacity_bytes = max_bytes
        #: Of each file, oldest first. Numbers give the order, because a box may start with its clock far off.
        self.sizes: dict[str, int] = {}
        self.total_bytes = 0
        #: The file being written, if there is one.
        self.open_name = ""
        self._max_bytes, self._warn, self._reserve_share = max_bytes, warn, reserve_share
        self._measure_after_bytes = 0
        self._fd = self._folder_fd = -1
        self._number = 0
        self._lock_folder()
        self.rescan()

    @property
    def _file_bytes(self) -> int:
        return min(_MAX_FILE_BYTES, self.capacity_bytes // _LEAST_FILES)

    def rescan(self) -> None:
        """Takes note of files that someone has moved away."""
        found = list_files(self.folder)
        self.sizes = {name: size for _, name, size in found}
        self.total_bytes = sum(self.sizes.values())
        self._number = max([self._number, *(number for number, _, _ in found)])
        self._measure()
        if self.open_name not in self.sizes:
            self.finish_file()

    def has_room(self, size_bytes: int) -> bool:
        needed_bytes = self.total_bytes + size_bytes
        if size_bytes > self._measure_after_bytes or needed_bytes > self.capacity_bytes:
            self._measure()
        if self._warn and self.capacity_bytes < needed_bytes <= self._max_bytes:
            self._warn(f"its disk has room for only {self.capacity_bytes} bytes; max_bytes is {self._max_bytes}")
            self._warn = None
        return needed_bytes <= self.capacity_bytes

    def fits_open_file(self, size_bytes: int) -> bool:
        return self.has_room(size_bytes) and self.sizes.get(self.open_name, 0) + size_bytes <= self._file_bytes

    def append(self, line: bytes) -> None:
        """Raises OSError, and then the line is not stored."""
        rest = memoryview(line)
        try:
            if not self.open_name:
                self._start_file()
            while rest:
                rest = rest[os.write(self._fd, rest) :]
        except OSError:
            self._measure_after_bytes = 0
            if self.open_name:
                self._undo_line(len(line) - len(rest))
            raise
        self._grow(len(line))
        if self.sizes[self.open_name] >= self._file_bytes:
            self.finish_file()

    def sync(self) -> None:
        if self.open_name:
            os.fdatasync(self._fd)

    def notice_removal(self) -> None:
        """Lines would otherwise go on into a file that has been moved or deleted."""
        if self.open_name and not (self.folder / self.open_name).exists():
            self.rescan()

    def finish_file(self) -> None:
        if self.open_name:
            self.open_name = ""
            try:
                os.fdatasync(self._fd)
            finally:
                os.close(self._fd)

    def remove(self, name: str) -> None:
        if name == self.open_name:
            self.finish_file()
        (self.folder / name).unlink(missing_ok=True)
        self.total_bytes -= self.sizes.pop(name)

    def close(self) -> None:
        self.finish_file()
        os.close(self._folder_fd)

    def _grow(self, size_bytes: int) -> None:
        self.sizes[self.open_name] += size_bytes
        self.total_bytes += size_bytes
        self._measure_after_bytes -= size_bytes

    def _measure(self) -> None:
        self.capacity_bytes, reserve_bytes = self._max_bytes, _RESERVE_BYTES
        # Some file systems do not tell their size, or give it as zero.
        with contextlib.suppress(OSError):
            if (disk := os.fstatvfs(self._folder_fd)).f_blocks:
                reserve_bytes = int(min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 10) * self._reserve_share)
                spare_bytes = disk.f_bavail * disk.f_frsize - reserve_bytes
                self.capacity_bytes = max(0, min(self._max_bytes, self.total_bytes + spare_bytes))
        self._measure_after_bytes = reserve_bytes // _MEASURES_PER_RESERVE

    def _undo_line(self, written_bytes: int) -> None:
        size = self.sizes[self.open_name]
        try:
            os.ftruncate(self._fd, size)
        except OSError:
            self._grow(written_bytes)
            self.finish_file()

    def _lock_folder(self) -> None:
        make_private_folder(self.folder)
        fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        if self._folder_fd >= 0 and os.path.sameopenfile(fd, self._folder_fd):
            os.close(fd)
            return
        if not lock_folder(fd):
            os.close(fd)
            raise FolderInUse(f"another server is writing to {self.folder}")
        if self._folder_fd >= 0:
            os.close(self._folder_fd)
        self._folder_fd = fd

    def _start_file(self) -> None:
        self._lock_folder()
        self._number += 1
        name = f"payloads-{self._number:08}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}.jsonl"
        self._fd = os.open(self.folder / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
        self.open_name, self.sizes[name] = name, 0
        with contextlib.suppress(OSError):
            os.fsync(self._folder_fd)
