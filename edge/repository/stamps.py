"""Notices that files have changed, from their names, sizes and times."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from edge.repository.folders import CONFIG_FILES, entries, holds_graph, is_graph, is_version

# Also ends a loop of links.
_DEPTH = 5
_COMPANION_SUFFIXES = (".json", ".yaml", ".yml", ".pbtxt", ".py", ".txt", ".bin", ".data", ".pb", ".weights")


def stamp_of(paths: Iterable[Path]) -> str:
    """Covers files, and folders with all that they hold. It never raises: a missing file has a stamp too."""
    lines = [line for path in paths for line in _describe(path, _DEPTH)]
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()[:16]


def version_files(root: Path, folder: Path) -> list[Path]:
    """What one version depends on. Config files are left out, because the spec holds what they say."""
    shared = [entry for entry in entries(root) if not is_version(entry) and entry.name not in CONFIG_FILES]
    if folder == root:
        return shared
    return [folder, *(entry for entry in shared if not is_graph(entry) and not holds_graph(entry))]


def companions(graph: Path) -> list[Path]:
    """A lone `.onnx` file and what may belong to it, in a folder that can hold anything else too."""
    found = [graph]
    for folder in sidecar_folders(graph):
        try:
            beside = entries(folder)
        except OSError:
            continue
        for entry in beside:
            named_after_it = entry != graph and entry.name.startswith(graph.name)
            if named_after_it or (entry.suffix in _COMPANION_SUFFIXES and ".onnx" not in entry.name):
                found.append(entry)
    return found


def sidecar_folders(graph: Path) -> list[Path]:
    """A Hugging Face export keeps its graphs in `onnx/` and everything else above."""
    return [graph.parent, graph.parent.parent] if graph.parent.name == "onnx" else [graph.parent]


def _describe(path: Path, depth: int) -> Iterator[str]:
    try:
        if not path.is_dir():
            status = path.stat()
            # The change time gives away a copy that kept the size and the modification time.
            yield f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        elif depth:
            yield f"{path}/"
            for entry in entries(path):
                yield from _describe(entry, depth - 1)
    except OSError as error:
        yield f"{path} error {error.errno}"
