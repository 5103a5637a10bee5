"""Reads captured calls back, as they stood when the replay began."""

from collections.abc import Iterator
from pathlib import Path

from edge.payloads.messages import Call
from edge.payloads.records import NewerFormat, from_line


class Captures:
    def __init__(self, path: Path) -> None:
        files = [path] if path.is_file() else sorted(path.rglob("*.jsonl"))
        # The sizes are fixed now, or replaying to a server that captures here would never end.
        self._sizes = {file: file.stat().st_size for file in files if file.is_file()}
        self.total_bytes = sum(self._sizes.values())
        self.read_bytes = 0
        self.damaged_lines = 0

    def __iter__(self) -> Iterator[Call]:
        """Raises OSError, and ValueError for a file of a newer format."""
        for file, size in self._sizes.items():
            try:
                yield from self._read(file, size)
            except FileNotFoundError:
                continue  # Its server has since needed the room.
            except NewerFormat as error:
                raise ValueError(f"{file} {error}") from None

    def _read(self, file: Path, left_bytes: int) -> Iterator[Call]:
        with file.open("rb") as lines:
            while line := lines.readline(left_bytes):
                left_bytes -= len(line)
                self.read_bytes += len(line)
                try:
                    call = from_line(line)
                except ValueError:
                    # A last line with no end was torn by a crash, or is still being written.
                    self.damaged_lines += line.endswith(b"\n") and not line.isspace()
                else:
                    yield call
