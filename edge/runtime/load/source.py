"""Finds the files that a worker must load, and what is known of the model before it has a session."""

import os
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
from edge.runtime import contents
from edge.runtime.load.declared import served_signature
from edge.runtime.load.graph import Graph, read_graph
from edge.runtime.load.padding_probe import check_padding
from edge.runtime.load.rewrites import move_weights
from edge.runtime.model_file import onnx_schema, read_model_file
from edge.runtime.snapshot import Snapshot, sidecar_files


class Source(Struct, frozen=True):
    #: Its paths lead into the snapshot, if there is one.
    spec: ModelSpec
    signature: Signature
    traits: GraphTraits
    #: As in `ModelFacts`.
    files: tuple[str, ...]
    content_hash: str
    rewritten: bytes | None
    row_mixing: str = ""
    #: The first worker's verdict.
    batching: Batching | None = None
    snapshot: Snapshot | None = None
    warnings: tuple[str, ...] = ()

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
    if start.facts is None:
        return _first(start.spec, snapshot)
    if snapshot and snapshot.is_complete and (copy := snapshot.view(start.spec)) and Path(copy.path).exists():
        return _past_links(replace(_recall(copy, start.facts), snapshot=snapshot))
    changed = [Path(path).name for path, known in start.facts.sidecar_hashes.items() if _hash_of(Path(path)) != known]
    if changed or _content_hash(start.spec, start.facts.files) != start.facts.content_hash:
        raise LoadError(
            f"{changed[0] if changed else Path(start.spec.path).name} has changed since the model was loaded, and Edge "
            "has no copy of the old one; put it back, or load the model again to serve the new one"
        )
    return _past_links(_recall(start.spec, start.facts))


def sidecar_hashes(source: Source, read_by_handler: set[Path] | None) -> dict[str, str]:
    """For `ModelFacts`. Of a user's handler's folder, only code and what it read count: the rest may be logs."""
    hashes = {}
    for path in sidecar_files(source.spec):
        if read_by_handler is None or path.resolve() in read_by_handler or path.suffix in (".py", ".so"):
            hashes[str((source.snapshot and source.snapshot.original_of(path)) or path)] = _hash_of(path)
    return hashes


def _first(spec: ModelSpec, snapshot: Snapshot | None) -> Source:
    path = Path(spec.path)
    problem = "its state folder cannot be written"
    if snapshot:
        try:
            snapshot.begin()
            snapshot.add([path])
            graph = read_graph(snapshot.place(path))
            snapshot.add(others := _other_files(spec, graph))
            _verify_checksums(spec, [path, *others], snapshot.place)
            snapshot.finish(spec)
        except OSError as error:
            snapshot.discard()
            problem = error.strerror or problem
        else:
            copy = snapshot.view(spec)
            source = _read(copy, graph, _content_hash(copy, (path.name, *graph.weight_files)))
            return _past_links(replace(source, snapshot=snapshot))
    contents.stamp(path)
    graph = read_graph(path)
    source = _read(spec, graph, _content_hash(spec, (path.name, *graph.weight_files)))
    _verify_checksums(spec, [path, *_other_files(spec, graph)], Path)
    warning = f"Edge cannot keep a copy of its files ({problem}), so no worker can start again if they change"
    return _past_links(replace(source, warnings=(warning,)))


def _other_files(spec: ModelSpec, graph: Graph) -> list[Path]:
    return [*(Path(spec.path).parent / name for name in graph.weight_files), *sidecar_files(spec)]


def _verify_checksums(spec: ModelSpec, originals: list[Path], place: Callable[[Path], Path]) -> None:
    """The front has verified them too, but the files may have changed since: an on-demand model can wait for days."""
    for original in originals if spec.checksums else ():
        for checksum in spec.checksums:
            if os.path.realpath(checksum.path) == os.path.realpath(original):
                verify(checksum, place(original))


def _past_links(source: Source) -> Source:
    """ONNX Runtime refuses a weight file that is a link out of the graph's folder, as in the hub's cache.

    So the graph is made to name the files that they lead to.
    """
    graph, *weights = source.paths
    targets = [path.resolve() for path in weights]
    if all(target.is_relative_to(graph.parent.resolve()) for target in targets):
        return source
    folder = os.path.commonpath([target.parent for target in targets])
    places = {name: str(target.relative_to(folder)) for name, target in zip(source.files[1:], targets, strict=True)}
    rewritten = move_weights(source.rewritten or graph.read_bytes(), places)
    return replace(source, spec=replace(source.spec, weights_folder=folder), rewritten=rewritten)


def _content_hash(spec: ModelSpec, files: tuple[str, ...]) -> str:
    return contents.content_hash(Path(spec.path).parent, files)


def _hash_of(path: Path) -> str:
    return contents.content_hash(path.parent, [path.name])


def _read(spec: ModelSpec, graph: Graph, content_hash: str) -> Source:
    signature = served_signature(graph, spec)
    if spec.settings.padding:
        check_padding(spec.settings.padding, signature)
    files = (Path(spec.path).name, *graph.weight_files)
    traits = graph.traits
    # A library may add operators to any domain, the standard one too.
    if spec.op_libraries and not traits.shaping_node:
        traits = replace(traits, shaping_node="custom")
    return Source(spec, signature, traits, files, content_hash, graph.rewritten, graph.row_mixing)


def _recall(spec: ModelSpec, facts: ModelFacts) -> Source:
    path, content_hash = Path(spec.path), facts.content_hash
    # A handler's facts say nothing of the graph inside it.
    if spec.settings.handler:
        return _read(spec, read_graph(path), content_hash)
    rewritten = read_graph(path).rewritten if facts.is_rewritten else None
    return Source(spec, facts.signature, facts.traits, facts.files, content_hash, rewritten, batching=facts.batching)
