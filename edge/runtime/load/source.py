"""Finds the files that a worker must load, and what is known of the model before it has a session."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from edge.core.errors import LoadError
from edge.core.inference import Batching, GraphTraits, ModelFacts
from edge.core.spec import ModelSpec
from edge.core.tensors import Signature
from edge.ipc.messages import Start
from edge.repository.config.triton_files import verify
from edge.runtime.load.declared import check_padding, served_signature
from edge.runtime.load.graph import Graph, read_graph
from edge.runtime.load.rewrites import move_weights
from edge.runtime.model_file import onnx_schema, read_model_file
from edge.runtime.snapshot import Snapshot, content_hash, file_stamp, sidecar_files


class Source(Struct, frozen=True):
    #: Its paths lead into the snapshot, if there is one.
    spec: ModelSpec
    signature: Signature
    traits: GraphTraits
    #: As in `ModelFacts`.
    files: tuple[str, ...]
    content_hash: str
    rewritten: bytes | None
    #: The first worker's verdict.
    batching: Batching | None = None
    row_mixing: str = ""
    snapshot: Snapshot | None = None
    warnings: tuple[str, ...] = ()
    #: The originals of what else a worker may read. Only the first worker lists them.
    sidecars: tuple[Path, ...] = ()

    @property
    def paths(self) -> list[Path]:
        """The graph, then its weight files."""
        return [Path(self.spec.path).parent / name for name in self.files]

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def read_model(self) -> Any:
        """The `ModelProto` that is run, without its external weights. Raises LoadError."""
        return onnx_schema().ModelProto.FromString(self.rewritten) if self.rewritten else read_model_file(self.paths[0])


def open_source(start: Start) -> Source:
    """Raises LoadError."""
    snapshot = Snapshot(start.snapshot_dir) if start.snapshot_dir else None
    return _past_links(_later(start.spec, start.facts, snapshot) if start.facts else _first(start.spec, snapshot))


def sidecar_hashes(source: Source, read_by_handler: set[Path] | None) -> dict[str, str]:
    """For `ModelFacts`. Of a user's handler's folder, only code and what it read count: the rest may be logs."""
    hashes = {}
    for original in source.sidecars:
        path = source.snapshot.place(original) if source.snapshot else original
        counts = read_by_handler is None or path.resolve() in read_by_handler or path.suffix in (".py", ".so")
        if counts and path.is_file():
            hashes[str(original)] = _hash_of(path)
    return hashes


def _first(spec: ModelSpec, snapshot: Snapshot | None) -> Source:
    """For a deployment's first worker, which makes the snapshot."""
    path, sidecars = Path(spec.path), tuple(sidecar_files(spec))
    problem = "its state folder cannot be written"
    if snapshot:
        try:
            snapshot.begin()
            snapshot.add([path])
            graph = _read_graph(spec, snapshot.place(path))
            snapshot.add(others := [*(path.parent / name for name in (graph.weight_files if graph else ())), *sidecars])
            _verify_checksums(spec, [path, *others], snapshot.place)
            snapshot.finish(spec)
        except OSError as error:
            snapshot.discard()
            problem = error.strerror or problem
        else:
            return replace(_read(snapshot.view(spec), graph), snapshot=snapshot, sidecars=sidecars)
    file_stamp(path)
    source = _read(spec, _read_graph(spec, path))
    _verify_checksums(spec, [*source.paths, *sidecars], Path)
    warning = f"Edge cannot keep a copy of its files ({problem}), so no worker can start again if they change"
    return replace(source, warnings=(warning,), sidecars=sidecars)


def _later(spec: ModelSpec, facts: ModelFacts, snapshot: Snapshot | None) -> Source:
    """For any other worker: the snapshot, or else the originals if they have not changed."""
    if snapshot and snapshot.is_complete and (copy := snapshot.view(spec)) and Path(copy.path).exists():
        return replace(_recall(copy, facts), snapshot=snapshot)
    changed = [Path(path).name for path, known in facts.sidecar_hashes.items() if _hash_of(Path(path)) != known]
    if changed or content_hash(Path(spec.path).parent, facts.files) != facts.content_hash:
        raise LoadError(
            f"{changed[0] if changed else Path(spec.path).name} has changed since the model was loaded, and Edge "
            "has no copy of the old one; put it back, or load the model again to serve the new one"
        )
    return _recall(spec, facts)


def _verify_checksums(spec: ModelSpec, originals: list[Path], place: Callable[[Path], Path]) -> None:
    """The front has verified them too, but the files may have changed since: an on-demand model can wait for days."""
    for original in originals:
        for checksum in spec.checksums:
            if os.path.realpath(checksum.path) == os.path.realpath(original):
                verify(checksum, place(original))


def _past_links(source: Source) -> Source:
    """Sets the spec's `weights_folder`.

    ONNX Runtime refuses a weight file that is a link out of the graph's folder, as in the hub's cache. So such a graph
    is made to name the files that its links lead to.
    """
    graph, *weights = source.paths
    targets = [path.resolve() for path in weights]
    if all(target.is_relative_to(graph.parent.resolve()) for target in targets):
        return replace(source, spec=replace(source.spec, weights_folder=str(graph.parent)))
    folder = os.path.commonpath([target.parent for target in targets])
    places = {name: str(target.relative_to(folder)) for name, target in zip(source.files[1:], targets, strict=True)}
    rewritten = move_weights(source.rewritten or graph.read_bytes(), places)
    return replace(source, spec=replace(source.spec, weights_folder=folder), rewritten=rewritten)


def _hash_of(path: Path) -> str:
    return content_hash(path.parent, [path.name])


def _read_graph(spec: ModelSpec, path: Path) -> Graph | None:
    return None if spec.backend == "python" else read_graph(path, spec)


def _read(spec: ModelSpec, graph: Graph | None, known_hash: str = "") -> Source:
    """A Python model has no graph, and its signature is known only once its code has run."""
    if graph is None:
        path = Path(spec.path)
        return Source(spec, Signature((), ()), GraphTraits(), (path.name,), _hash_of(path), None)
    signature = served_signature(graph, spec)
    if spec.settings.padding:
        check_padding(spec.settings.padding, signature)
    files = (Path(spec.path).name, *graph.weight_files)
    model_hash = known_hash or content_hash(Path(spec.path).parent, files)
    traits = graph.traits
    # A library may add operators to any domain, the standard one too.
    if spec.op_libraries and not traits.shaping_node:
        traits = replace(traits, shaping_node="custom")
    return Source(spec, signature, traits, files, model_hash, graph.rewritten, row_mixing=graph.row_mixing)


def _recall(spec: ModelSpec, facts: ModelFacts) -> Source:
    path = Path(spec.path)
    # A handler's facts say nothing of the graph inside it.
    if spec.settings.handler:
        return _read(spec, read_graph(path), facts.content_hash)
    rewritten = read_graph(path, spec).rewritten if facts.is_rewritten else None
    return Source(spec, facts.signature, facts.traits, facts.files, facts.content_hash, rewritten, facts.batching)


class HandlerFiles:
    """Follows the files that a user's handler opens, through Python's audit events.

    It notes what is read while the handler loads, and keeps what it writes from vanishing with the snapshot.
    """

    def __init__(self, snapshot: Snapshot | None) -> None:
        self._snapshot = snapshot
        self._read: set[Path] | None = set()
        sys.addaudithook(self._on_event)

    def files_read(self) -> set[Path]:
        """So far. Later ones are not noted."""
        read, self._read = self._read or set(), None
        return read

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "sqlite3.connect") or not isinstance(arguments[0], str | os.PathLike):
            return
        flags = arguments[2] if event == "open" else os.O_RDWR
        if flags & os.O_ACCMODE == os.O_RDONLY:
            if self._read is not None:
                self._read.add(Path(os.path.realpath(arguments[0])))
        elif self._snapshot and not flags & os.O_EXCL:
            path = Path(os.path.realpath(arguments[0]))
            if (original := self._snapshot.original_of(path)) and path.parent.is_dir():
                # The open that is about to happen follows this link.
                with contextlib.suppress(OSError):
                    original.parent.mkdir(parents=True, exist_ok=True)
                    (link := path.with_name(f".link-{os.getpid()}")).symlink_to(original)
                    link.replace(path)
