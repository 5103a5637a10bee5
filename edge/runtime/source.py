"""Finds the files that a worker must load, and what is known of the model before it has a session."""

import os
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edge.errors import LoadError
from edge.inference import Batching, GraphTraits, ModelFacts
from edge.ipc.messages import Start
from edge.repository.spec import ModelSpec
from edge.repository.triton_files import verify
from edge.runtime import contents
from edge.runtime.declared import served_signature
from edge.runtime.graph import Graph, read_graph
from edge.runtime.padding_probe import check_padding
from edge.runtime.rewrites import move_weights
from edge.runtime.snapshot import Snapshot, sidecar_files
from edge.tensors import Signature


class Source(Struct, frozen=True):
    #: Its paths lead into the snapshot, if there is one.
    spec: ModelSpec
    signature: Signature
    traits: GraphTraits
    #: As in `ModelFacts`.
    files: tuple[str, ...]
    content_hash: str
    sidecar_hash: str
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


def open_source(start: Start) -> Source:
    """Raises LoadError."""
    snapshot = Snapshot(start.snapshot_dir) if start.snapshot_dir else None
    if start.facts is None:
        return _first(start.spec, snapshot)
    if snapshot and snapshot.is_complete and (copy := snapshot.view(start.spec)) and Path(copy.path).exists():
        return replace(_recall(copy, start.facts), snapshot=snapshot)
    if _hashes(start.spec, start.facts.files) != (start.facts.content_hash, start.facts.sidecar_hash):
        raise LoadError(
            "its files have changed since it was loaded, and Edge has no copy of the old ones; "
            "put them back, or load the model again to serve the new ones"
        )
    return _past_links(_recall(start.spec, start.facts))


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
            return replace(_read(copy, graph, _hashes(copy, (path.name, *graph.weight_files))), snapshot=snapshot)
    contents.stamp(path)
    graph = read_graph(path)
    source = _read(spec, graph, _hashes(spec, (path.name, *graph.weight_files)))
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

    A snapshot has no such links. Without one, the graph is made to name the files that they lead to.
    """
    graph, *weights = source.paths
    targets = [path.resolve() for path in weights]
    if all(target.is_relative_to(graph.parent.resolve()) for target in targets):
        return source
    folder = os.path.commonpath([target.parent for target in targets])
    places = {name: str(target.relative_to(folder)) for name, target in zip(source.files[1:], targets, strict=True)}
    rewritten = move_weights(source.rewritten or graph.read_bytes(), places)
    return replace(source, spec=replace(source.spec, weights_folder=folder), rewritten=rewritten)


def _hashes(spec: ModelSpec, files: tuple[str, ...]) -> tuple[str, str]:
    """Of the graph with its weights, and of the other files."""
    sidecars = [str(path) for path in sidecar_files(spec)]
    content_hash = contents.content_hash(Path(spec.path).parent, files)
    return content_hash, contents.content_hash(Path("/"), sidecars) if sidecars else ""


def _read(spec: ModelSpec, graph: Graph, hashes: tuple[str, str]) -> Source:
    signature = served_signature(graph, spec)
    if spec.settings.padding:
        check_padding(spec.settings.padding, signature)
    files = (Path(spec.path).name, *graph.weight_files)
    traits = graph.traits
    # A library may add operators to any domain, the standard one too.
    if spec.op_libraries and not traits.shaping_node:
        traits = replace(traits, shaping_node="custom")
    return Source(spec, signature, traits, files, *hashes, graph.rewritten, graph.row_mixing)


def _recall(spec: ModelSpec, facts: ModelFacts) -> Source:
    path, hashes = Path(spec.path), (facts.content_hash, facts.sidecar_hash)
    # A handler's facts say nothing of the graph inside it.
    if spec.settings.handler:
        return _read(spec, read_graph(path), hashes)
    rewritten = read_graph(path).rewritten if facts.is_rewritten else None
    return Source(spec, facts.signature, facts.traits, facts.files, *hashes, rewritten, batching=facts.batching)
