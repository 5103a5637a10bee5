"""Notices that files have changed, from their names, sizes and times."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from edge.repository import folders
from edge.repository.config.op_libraries import is_library

# Also ends a loop of links.
_DEPTH = 5
_COMPANION_SUFFIXES = (".json", ".yaml", ".yml", ".pbtxt", ".py", ".txt", ".bin", ".data", ".pb", ".weights")
#: sentence-transformers' modules, such as `2_Dense`, Triton's warm-up data, and a hub model's base model.
_COMPANION_FOLDER = re.compile(rf"\d+_[A-Za-z]\w*|warmup|{folders.BASE_MODEL_FOLDER}")
#: Files for people, which change no answer.
_DOCUMENT = re.compile(
    r"(readme([-_.]\w\w)?|licen[cs]e|copying|notice|changelog|model[-_ ]?card)(\.(md|txt|rst|pdf|html))?", re.IGNORECASE
)


def stamp_of(paths: Iterable[Path]) -> str:
    """Covers files, and folders with all that they hold. It never raises: a missing file has a stamp too."""
    lines = [line for path in paths for line in _describe(path, _DEPTH)]
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()[:16]


def version_files(root: Path, folder: Path) -> list[Path]:
    """What one version depends on. Config files are left out, because the spec holds what they say."""
    unversioned = (entry for entry in folders.entries(root) if not folders.is_version(entry))
    shared = [entry for entry in unversioned if entry.name not in folders.CONFIG_FILES]
    if folder == root:
        return shared
    return [folder, *(entry for entry in shared if not folders.is_graph(entry) and not folders.holds_graph(entry))]


def companions(graph: Path) -> list[Path]:
    """A lone graph and what may belong to it, in a folder that can hold anything else too."""
    found = [graph]
    for folder in sidecar_folders(graph):
        beside = folders.visible_entries(folder)
        is_configured = any(entry.name in folders.CONFIG_FILES for entry in beside)
        for entry in beside:
            if (entry != graph and entry.name.startswith(graph.name)) or _is_companion(entry):
                found.append(entry)
            elif os.path.isdir(entry):
                found += _companions_in(entry, is_configured)
    return found


def _is_companion(path: Path) -> bool:
    return is_library(path) or (path.suffix in _COMPANION_SUFFIXES and ".onnx" not in path.name)


def _companions_in(folder: Path, is_configured: bool) -> list[Path]:
    """A config can name a file in any folder, but a folder may as well be a large data set or another model."""
    is_known = _COMPANION_FOLDER.fullmatch(folder.name) or (is_configured and os.path.exists(folder / "__init__.py"))
    if not (is_known or is_configured) or folders.is_meant_as_model(folder):
        return []
    return [folder] if is_known else list(filter(_is_companion, folders.visible_entries(folder)))


def sidecar_folders(graph: Path) -> list[Path]:
    """A Hugging Face export keeps its graphs in `onnx/` and everything else above."""
    return [graph.parent, graph.parent.parent] if graph.parent.name == "onnx" else [graph.parent]


def _describe(path: Path, depth: int) -> Iterator[str]:
    try:
        if _DOCUMENT.fullmatch(path.name) and not path.is_dir():
            return
        if not path.is_dir():
            status = path.stat()
            # The change time gives away a copy that kept the size and the modification time.
            yield f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        elif depth:
            yield f"{path}/"
            for entry in folders.entries(path):
                yield from _describe(entry, depth - 1)
    except OSError as error:
        yield f"{path} error {error.errno}"
