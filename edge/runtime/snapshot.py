"""A private copy of a version's files, so that every worker loads the same ones whatever happens to the originals.

The deployment's first worker makes it, and the front removes it with the deployment. Each file lies under its whole
original path, behind the same links, so that paths relative to one another hold.
"""

import contextlib
import errno
import hashlib
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from edge.core.errors import LoadError, quoted
from edge.core.spec import ModelSpec
from edge.repository.config.op_libraries import is_library
from edge.repository.folders import BASE_MODEL_FOLDER, PYTHON_FILE, entries, is_graph, is_version

#: Of the files in a handler's folders, the smallest are copied first, up to these. The rest are linked.
_OWN_HANDLER_BYTES, _BUILT_IN_HANDLER_BYTES, _MOST_FILES = 1 << 30, 128 << 20, 10_000
#: What a task that was found from the files may read. Its folder may hold anything else too.
_TASK_FILES = (
    "*config*.json", "*token*.json", "modules.json", "index_to_name.json", "vocab.txt", "[0-9]*_*/*.json",
    "[0-9]*_*/vocab.txt", "[1-9]*_*/model.safetensors", f"{BASE_MODEL_FOLDER}/**/*",
)  # fmt: skip
#: A copy leaves this much of its disk free, or a tenth of a smaller one.
_RESERVE_BYTES = 2 << 30
_CHUNK_BYTES = 1 << 20
CALIBRATION_TABLE = "trt_int8_calibration_table_name"


class Snapshot:
    """One deployment's folder. It is made with `begin`, `add` and `finish`, and used through `view`."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).resolve()
        self._files, self._earlier, self._complete = (self.folder / name for name in ("files", "earlier", "complete"))
        self._real_paths = {Path("/"): Path("/")}

    @property
    def is_complete(self) -> bool:
        return self._complete.exists()

    def place(self, original: str | Path) -> Path:
        return self._files / os.path.abspath(original).lstrip("/")

    def original_of(self, path: Path) -> Path | None:
        return "/" / path.relative_to(self._files) if path.is_relative_to(self._files) else None

    def view(self, spec: ModelSpec) -> ModelSpec:
        """The spec, with every path leading into the copy."""
        warmups = []
        for warmup in spec.warmups:
            inputs = [
                replace(x, source=str(self.place(x.source))) if os.path.isabs(x.source) else x for x in warmup.inputs
            ]
            warmups.append(replace(warmup, inputs=tuple(inputs)))
        return replace(
            spec,
            path=str(self.place(spec.path)),
            folders=tuple(str(self.place(folder)) for folder in spec.folders),
            op_libraries=tuple(str(self.place(library)) for library in spec.op_libraries),
            warmups=tuple(warmups),
        )

    def begin(self) -> None:
        """What an attempt that failed has copied is set aside, so that a broken model is not copied at every try."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._complete.unlink(missing_ok=True)
        for entry in self.folder.iterdir():
            if entry != self._files:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        with contextlib.suppress(FileNotFoundError):
            self._files.rename(self._earlier)

    def add(self, originals: Iterable[Path]) -> None:
        """Raises OSError if there is no room, and LoadError for a file that is missing or being written."""
        for original in originals:
            stamp, target = file_stamp(original), self._follow(original)
            if target.exists():
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            # A copy's modification time is the change time of its original.
            earlier = self._earlier / target.relative_to(self._files)
            if not earlier.is_symlink() and earlier.is_file() and file_stamp(earlier)[1:3] == (stamp[1], stamp[3]):
                earlier.rename(target)
                continue
            self.check_room(stamp[1])
            shutil.copy(original, target)
            if file_stamp(original) != stamp:
                raise LoadError(f"{original.name} changed while it was being loaded")
            os.utime(target, ns=(stamp[3], stamp[3]))

    def finish(self, spec: ModelSpec) -> None:
        """A handler or an operator library may read anything near it, `../` too, so what was not copied is linked."""
        for folder in spec.folders:
            self._follow(Path(folder)).mkdir(parents=True, exist_ok=True)
        for copy, _, _ in list(os.walk(self._files)) if _code_of(spec) or spec.task or spec.op_libraries else ():
            original = Path("/", os.path.relpath(copy, self._files))
            with contextlib.suppress(PermissionError), os.scandir(original) as listing:
                for entry in listing:
                    with contextlib.suppress(FileExistsError):
                        Path(copy, entry.name).symlink_to(entry.path)
        shutil.rmtree(self._earlier, ignore_errors=True)
        self._complete.touch()

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def check_room(self, size_bytes: int) -> None:
        disk = shutil.disk_usage(self.folder)
        if disk.free - size_bytes < min(_RESERVE_BYTES, disk.total // 10):
            raise OSError(errno.ENOSPC, "its disk is nearly full")

    def _follow(self, original: Path) -> Path:
        """Makes each link on the way to a file again in the copy, and gives the place that they lead to."""
        return self.place(self._real(Path(os.path.abspath(original))))

    def _real(self, path: Path) -> Path:
        if path not in self._real_paths:
            real = self._real(path.parent) / path.name
            if real.is_symlink():
                link, real = self.place(real), real.resolve()
                link.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    link.symlink_to(self.place(real))
            self._real_paths[path] = real
        return self._real_paths[path]


def content_hash(folder: Path, files: Sequence[str]) -> str:
    """Identifies a model by the contents of its files."""
    digest = hashlib.sha256()
    for name in files:
        if not (folder / name).is_file():
            raise LoadError(f"the file {quoted(name)} is missing")
        with (folder / name).open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()


def file_stamp(path: Path) -> tuple[int, int, int, int]:
    """The inode, the size and the times of modification and change, which differ once the file is written."""
    if not path.is_file():
        raise LoadError(f"the file {quoted(path.name)} is missing")
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def sidecar_files(spec: ModelSpec) -> list[Path]:
    """What a worker may read besides the graph and its weights."""
    names = ["warmup.json"]
    if spec.settings.tensorrt and (table := spec.settings.tensorrt.options.get(CALIBRATION_TABLE)):
        names.append(Path(str(table)).name)
    files = {Path(folder, name) for folder in spec.folders for name in names}
    files |= {Path(each.source) for warmup in spec.warmups for each in warmup.inputs if os.path.isabs(each.source)}
    if homes := {Path(library).parent for library in spec.op_libraries}:
        # A library may need others that lie beside it, or one folder down.
        found = (path for _, path in islice(_walk(spec), _MOST_FILES) if is_library(path))
        files |= {path for path in found if not homes.isdisjoint(path.parents[:2])}
    if handler := _code_of(spec):
        is_own = handler.endswith(".py")
        room_bytes = _OWN_HANDLER_BYTES if is_own else _BUILT_IN_HANDLER_BYTES
        for size_bytes, path in sorted(islice(_walk(spec), _MOST_FILES)):
            if (is_own or not is_graph(path)) and (room_bytes := room_bytes - size_bytes) >= 0:
                files.add(path)
    elif spec.task:
        found = (path for folder in spec.folders for pattern in _TASK_FILES for path in Path(folder).glob(pattern))
        files |= {path for path in found if os.access(path, os.R_OK)}
    return sorted({path for path in files - {Path(spec.path)} if path.is_file()} | set(map(Path, spec.op_libraries)))


def _code_of(spec: ModelSpec) -> str | None:
    """The handler, or the file of a Python model, which may read just as much."""
    return PYTHON_FILE if spec.backend == "python" else spec.settings.handler


def _walk(spec: ModelSpec) -> Iterator[tuple[int, Path]]:
    """The readable files in a version's folders, with their sizes, nearest first. Other versions are passed over."""
    own = [Path(folder) for folder in spec.folders]
    waiting, seen = deque(own), set[Path]()
    while waiting and len(seen) < _MOST_FILES:
        folder = waiting.popleft()
        with contextlib.suppress(OSError):
            if (real := folder.resolve()) in seen:
                continue
            seen.add(real)
            for entry in entries(folder):
                if entry.is_dir():
                    waiting += [] if folder == own[-1] and is_version(entry) else [entry]
                elif entry.is_file() and os.access(entry, os.R_OK):
                    yield entry.stat().st_size, entry
