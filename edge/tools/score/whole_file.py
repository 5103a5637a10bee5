"""A file that appears under its name only once it is whole."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from edge.core.errors import StartupError


@contextlib.contextmanager
def whole_file(path: Path, source: os.stat_result) -> Iterator[IO[bytes]]:
    """After an error, what was at `path` is still there. `source` is a file that must not be replaced."""
    old = path.stat() if path.exists() else None
    if old and os.path.samestat(old, source):
        raise StartupError(f"{path} is the input; give OUT another name")
    if path.name == "-" or (old and not stat.S_ISREG(old.st_mode)):
        raise StartupError(f"{path} is not a file, so a part of the answers could pass for all; give OUT a file's name")
    if old and not os.access(path, os.W_OK):
        raise StartupError(f"{path} is read-only; give OUT another name")
    target = path.resolve()
    partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
    # The rows are shown to nobody who could not read the file that they replace, or else the one that they came from.
    mode = old.st_mode if old else source.st_mode | 0o600 if stat.S_ISREG(source.st_mode) else 0o666
    try:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o666)
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None
    try:
        with open(descriptor, "wb") as file:
            if old:
                with contextlib.suppress(OSError):
                    os.fchmod(descriptor, mode & 0o666)
            yield file
            file.flush()
            os.fsync(descriptor)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
