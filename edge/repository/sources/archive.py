"""TorchServe model archives: their manifest, and unpacking them safely."""

import errno
import gzip
import hashlib
import json
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import IO

import msgspec

from edge.core.errors import LoadError, quoted
from edge.repository.folders import MANIFEST_FILE
from edge.repository.names import name_problem, stays_inside
from edge.repository.scratch import scratch_folder
from edge.repository.text_file import read_bytes

UNPACKED_LIMIT_BYTES = 16 << 30
MOST_ENTRIES = 10_000
_SUFFIXES = (".mar", ".tar.gz", ".tgz")
_MANIFEST_LIMIT_BYTES = 1 << 20
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)
# zipfile raises RuntimeError for a password or an unknown compression method.
_DAMAGE = (
    zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError,
    ValueError,
)  # fmt: skip
_TAR_PADDING_LIMIT_BYTES = 16 << 20
_ZIP_ENTRY_MARK = b"PK\x01\x02"

#: A file's place in the archive, its size in bytes, and its content.
_Member = tuple[PurePosixPath, int, IO[bytes]]
#: An entry's name, its size in bytes, whether it is a plain file or a folder, and a file's content.
_Entry = tuple[str, int, bool, IO[bytes] | None]


class NoRoom(LoadError):
    """The fault is the disk's and not the archive's."""


class Manifest(msgspec.Struct, frozen=True, rename="camel"):
    model_name: str
    model_version: str
    handler: str | None = None
    serialized_file: str | None = None
    config_file: str | None = None
    requirements_file: str | None = None


class _ManifestFile(msgspec.Struct, frozen=True):
    model: Manifest


def archive_stem(path: Path) -> str | None:
    """The file's name without its suffix, if that is an archive's."""
    return next((path.name[: -len(end)] for end in _SUFFIXES if path.name.lower().endswith(end)), None)


def read_manifest(folder: Path) -> Manifest:
    manifest = _decode(read_bytes(folder / MANIFEST_FILE, MANIFEST_FILE))
    problem = name_problem(manifest.model_version, "modelVersion")
    if manifest.model_version == "all":
        problem = "modelVersion cannot be 'all', which the management API reserves"
    for file in (manifest.serialized_file, manifest.config_file):
        if file and not stays_inside(file):
            problem = f"{quoted(file)} is outside the archive"
    if problem:
        raise LoadError(f"{MANIFEST_FILE}: {problem}")
    return manifest


def declared_name(path: Path) -> str | None:
    """The model's name in an archive or an unpacked one. None if there is none to read; loading it will say why."""
    try:
        if path.is_dir():
            return read_manifest(path).model_name
        if path.is_file():
            with path.open("rb") as file, closing(_members(file, UNPACKED_LIMIT_BYTES)) as members:
                for place, _, content in members:
                    if len(place.parts) <= 3 and place.match(MANIFEST_FILE):
                        return _decode(content.read(_MANIFEST_LIMIT_BYTES)).model_name
    except (LoadError, OSError, *_DAMAGE):
        pass
    return None


def unpack(archive: Path, unpack_dir: Path, limit_bytes: int) -> Path:
    """The folder that holds the archive's manifest. It is named after the content, and appears whole or not at all."""
    label = quoted(archive.name)
    if not archive.is_file():
        raise LoadError(f"{label} is missing")
    try:
        with archive.open("rb") as file:
            before = os.fstat(file.fileno())
            target = unpack_dir / hashlib.file_digest(file, "sha256").hexdigest()[:40]
            if not (target / MANIFEST_FILE).exists():
                with scratch_folder(unpack_dir, ".unpacking-") as scratch:
                    root = _extract(file, scratch / "files", limit_bytes)
                    if os.fstat(file.fileno()).st_mtime_ns != before.st_mtime_ns:
                        raise LoadError("it changed while it was being read")
                    _publish(root, target)
    except LoadError as error:
        raise type(error)(f"{label}: {error}") from None
    except _DAMAGE as error:
        raise LoadError(f"{label} is damaged, half copied or not a model archive: {quoted(error)}") from None
    except OSError as error:
        kind = NoRoom if error.errno in _DISK_FAULTS else LoadError
        raise kind(f"{label} cannot be unpacked: {error.strerror or 'it is damaged'}") from None
    return target


def _decode(raw: bytes) -> Manifest:
    try:
        return msgspec.convert(json.loads(raw), _ManifestFile).model
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise LoadError(f"{MANIFEST_FILE}: {error}") from None


def _extract(file: IO[bytes], folder: Path, limit_bytes: int) -> Path:
    folder.mkdir()
    with closing(_members(file, limit_bytes)) as members:
        for place, size_bytes, content in members:
            if size_bytes > shutil.disk_usage(folder).free:
                raise NoRoom(f"the disk has no room for {quoted(place)} ({size_bytes} bytes)")
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            with (folder / place).open("wb") as copy:
                shutil.copyfileobj(content, copy, 1 << 20)
                copy.flush()
                # The folder is trusted by its name after a power cut, so its files must be on disk first.
                os.fsync(copy.fileno())
    # The tgz format, and a folder zipped by hand, have one more level.
    for root in (folder, *sorted(folder.iterdir())):
        if (root / MANIFEST_FILE).is_file():
            return root
    raise LoadError(f"no {MANIFEST_FILE} inside; make the archive with torch-model-archiver")


def _publish(root: Path, target: Path) -> None:
    try:
        root.rename(target)
    except OSError:
        # Another load of the same content may have finished first.
        if not (target / MANIFEST_FILE).exists():
            raise


def _members(file: IO[bytes], limit_bytes: int) -> Generator[_Member, None, None]:
    """The plain files of a zip or tar archive. Both readers stop at a member's declared size, so sizes hold.

    A caller that reads each one's content, and all of them, has checked every checksum.
    """
    file.seek(0)
    listing = _tar_listing if os.pread(file.fileno(), 2, 0) == b"\x1f\x8b" else _zip_listing
    total_bytes = 0
    for count, (name, size_bytes, is_plain, content) in enumerate(listing(file), 1):
        total_bytes += size_bytes
        if count > MOST_ENTRIES:
            raise LoadError(f"more than {MOST_ENTRIES} entries")
        if total_bytes > limit_bytes:
            raise LoadError(f"larger than the limit of {limit_bytes} bytes when unpacked")
        if not stays_inside(name):
            raise LoadError(f"the entry {quoted(name)} points outside the archive")
        if not is_plain:
            raise LoadError(f"the entry {quoted(name)} is a link or a device; only plain files are allowed")
        if content is not None:
            yield PurePosixPath(name.replace("\\", "/")), size_bytes, content


def _tar_listing(file: IO[bytes]) -> Iterator[_Entry]:
    with gzip.GzipFile(fileobj=file, mode="rb") as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        for entry in tar:
            content = tar.extractfile(entry) if entry.isfile() else None
            yield entry.name, entry.size, entry.isfile() or entry.isdir(), content
        # tarfile stops short of gzip's checksum, and takes a damaged header for the end.
        padding = stream.read(_TAR_PADDING_LIMIT_BYTES)
        if padding.strip(b"\0") or stream.read(1):
            raise tarfile.ReadError("data follows its last readable entry")


def _zip_listing(file: IO[bytes]) -> Iterator[_Entry]:
    with zipfile.ZipFile(file) as zipped:
        for item in zipped.infolist():
            # The list of entries has no checksum, and a damaged length in it swallows those that follow.
            if _ZIP_ENTRY_MARK in item.comment:
                raise zipfile.BadZipFile("its list of entries is damaged")
            is_plain = stat.S_IFMT(item.external_attr >> 16) in (0, stat.S_IFREG, stat.S_IFDIR)
            with zipped.open(item) as opened:
                yield item.filename, item.file_size, is_plain, None if item.filename.endswith(("/", "\\")) else opened
