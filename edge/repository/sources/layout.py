"""Finds models on disk, and reads each into one specification per version."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath

from msgspec import Struct, structs

from edge.core.errors import LoadError, StartupError, quoted
from edge.core.spec import ModelSpec
from edge.host.logs import log
from edge.repository import folders
from edge.repository.names import name_problem, safe_name, version_order
from edge.repository.sources import archive, hub, hub_address, stamps
from edge.repository.sources.model_reader import cannot_read, read_archived, read_folder, read_graph


class ModelSource(Struct, frozen=True):
    name: str
    #: Absolute: a model's folder, a graph or an archive.
    path: str
    #: What the user gave; for a repository's model, its file name there. TorchServe shows it as `modelUrl`.
    origin: str
    #: Other entries of the same repository that have this name. Archives add their versions; the rest is an error.
    namesakes: tuple[str, ...] = ()
    #: `path` is one version's folder, and the model's other files are in the folder above it.
    is_version: bool = False

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path, *self.namesakes)


def examples_path() -> str:
    package = Path(__file__).resolve().parents[2]
    packaged = package / "examples"
    return str(packaged if packaged.is_dir() else package.parent / "models")


def resolve(*paths: str) -> list[ModelSource]:
    """The models that PATHs of the command line stand for. It downloads `hf://` ones. Raises StartupError."""
    return [source for found in resolve_each(paths) for source in found]


def resolve_each(paths: Sequence[str]) -> list[list[ModelSource]]:
    """As `resolve`, with a list for each PATH."""
    addresses = [hub_address.parse(path) for path in paths if path.startswith(hub.SCHEME)]
    found = {path: _discover_local(path) for path in paths if not path.startswith(hub.SCHEME)}
    for repo, revision in dict.fromkeys((each.repo, each.revision) for each in addresses):
        together = [each for each in addresses if (each.repo, each.revision) == (repo, revision)]
        for address, graph in zip(together, hub.download(together), strict=True):
            found[address.text] = [ModelSource(hub_address.model_name(address, addresses), str(graph), address.text)]
    return [found[path] for path in paths]


def _discover_local(path: str) -> list[ModelSource]:
    if "://" in path and not os.path.exists(path):
        raise StartupError(f"{path}: expected a folder, an .onnx, .ort or .mar file, or hf://owner/repo[/file]")
    return discover(path)


def discover(path: str, known_names: Mapping[str, str] = {}) -> list[ModelSource]:
    """The models at a local path, by name, each name once. Their faults are left for `read_model` to report.

    An archive that is being overwritten has no manifest to read, and keeps its name in `known_names`, by path.
    """
    place = Path(os.path.abspath(os.path.expanduser(path)))
    try:
        if not path or not place.exists():
            raise StartupError(f"{path or repr(path)}: no such file or folder")
        if not place.is_dir() and not folders.is_graph(place) and archive.archive_stem(place) is None:
            raise StartupError(f"{path}: expected a folder, an .onnx or .ort file or a model archive (.mar, .tar.gz)")
        if not place.is_dir() or folders.is_one_model(place):
            return [source_at(place, path, known_names)]
        inside = folders.entries(place)
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None
    graphs = set(folders.distinct_graphs(inside))
    found = _with_namesakes(
        source_at(entry, entry.name, known_names)
        for entry in inside
        if entry in graphs or entry.suffix.lower() == ".mar" or folders.is_meant_as_model(entry)
    )
    return [found[name] for name in sorted(found)]


def _with_namesakes(sources: Iterable[ModelSource]) -> dict[str, ModelSource]:
    """The first of each name, with the paths of the others."""
    found: dict[str, ModelSource] = {}
    for source in sources:
        first = found.get(source.name)
        found[source.name] = structs.replace(first, namesakes=first.namesakes + source.paths) if first else source
    return found


def source_at(place: Path, origin: str, known_names: Mapping[str, str] = {}) -> ModelSource:
    """The one model at an absolute path, named by its manifest, or else after its file or folder."""
    stem = place.name if os.path.isdir(place) else archive.archive_stem(place)
    name = place.stem if stem is None else archive.declared_name(place) or known_names.get(str(place)) or stem
    return ModelSource(safe_name(name), str(place), origin)


def registered_source(place: Path, origin: str) -> ModelSource:
    """As `source_at`, but a register call's `ranker/2` is version 2 of `ranker`, and not a model named `2`."""
    if names_version(place, origin):
        return ModelSource(safe_name(place.parent.name), str(place), origin, is_version=True)
    return source_at(place, origin)


def names_version(place: Path, origin: str) -> bool:
    """A number alone is a model of the store, as it is in any repository."""
    if len(PurePosixPath(origin).parts) < 2 or not folders.is_version(place):
        return False
    try:
        return folders.is_one_model(place.parent) and not (place / folders.MANIFEST_FILE).exists()
    except OSError:
        return False


def stamp(source: ModelSource) -> str:
    """Changes when any of the model's files does. It reads no file, and never raises."""
    paths = [Path(source.path).parent] if source.is_version else [Path(path) for path in source.paths]
    if folders.is_graph(paths[0]) and not os.path.isdir(paths[0]):
        paths += stamps.companions(paths[0])
    return stamps.stamp_of(paths)


def read_model(
    source: ModelSource,
    *,
    unpack_dir: str,
    config_json: str | None = None,
    limit_bytes: int = archive.UNPACKED_LIMIT_BYTES,
    among: Collection[str] = (),
    saved_default: str = "",
) -> list[ModelSpec]:
    """The versions to serve, the default (highest) last. It blocks, and raises LoadError.

    `config_json` stands in for `config.pbtxt`, and wins over `model-config.yaml`. `limit_bytes` bounds an unpacked
    archive. With `among`, a folder's other versions are taken not to be there. A `saved_default` wins over the
    files' own, which then need not exist.
    """
    if problem := name_problem(source.name):
        raise LoadError(problem)
    paths = [Path(path) for path in source.paths]
    clash = f"{' and '.join(quoted(path.name) for path in paths)} are all named {source.name}"
    specs: list[ModelSpec] = []
    try:
        for path in paths:
            if not path.exists():
                raise LoadError(f"{quoted(path.name)} is {'a broken link' if path.is_symlink() else 'missing'}")
            if path.is_dir() and (path / folders.MANIFEST_FILE).exists():
                found = [read_archived(source.name, path, config_json)]
            elif not path.is_dir() and archive.archive_stem(path) is not None:
                unpacked = archive.unpack(path, Path(os.path.abspath(unpack_dir)), limit_bytes)
                found = [read_archived(source.name, unpacked, config_json)]
            elif source.namesakes:
                raise LoadError(f"{clash}; rename or remove all but one")
            elif source.is_version:
                found = read_folder(source.name, path.parent, config_json, only=path.name)
            elif path.is_dir():
                found = read_folder(source.name, path, config_json, among=among, saved_default=saved_default)
            else:
                # A config can name code to run, so one that reached the hub's cache by other means is not read.
                found = [read_graph(source.name, path, config_json, trusted=not source.origin.startswith(hub.SCHEME))]
            origin = source.origin if path is paths[0] else path.name
            specs += [structs.replace(spec, origin=origin) for spec in found]
    except OSError as error:
        raise LoadError(cannot_read(error, source.path)) from None
    if len({spec.version for spec in specs}) < len(specs):
        raise LoadError(f"{clash} and share a version; remove one, or give it another version")
    return sorted(specs, key=lambda spec: version_order(spec.version))


class Listing:
    """What the server's PATHs hold now. `sources` are what they held at start.

    `refresh` blocks, and must not run twice at once.
    """

    def __init__(self, paths: Sequence[str], sources: Sequence[ModelSource]) -> None:
        self._paths = [path for path in paths if not path.startswith(hub.SCHEME)]
        self._downloaded = [source for source in sources if source.origin.startswith(hub.SCHEME)]
        self._found = {path: [source for source in sources if _lies_in(source, path)] for path in self._paths}
        self._problems: dict[str, str] = {}

    def refresh(self) -> dict[str, ModelSource]:
        """By name. A PATH that cannot be listed, such as a lost mount, is taken to hold what it last did."""
        for path in self._paths:
            known_names = {place: source.name for source in self._found[path] for place in source.paths}
            try:
                self._found[path] = discover(path, known_names)
            except StartupError as error:
                if self._problems.get(path) != str(error):
                    log.error("%s; its models are left as they are", error)
                self._problems[path] = str(error)
            else:
                self._problems.pop(path, None)
        return _with_namesakes(chain(self._downloaded, *self._found.values()))

    def stores(self) -> list[str]:
        """The folders that a model may be registered from by name."""
        return [path for path in self._paths if os.path.isdir(os.path.expanduser(path))]


def _lies_in(source: ModelSource, path: str) -> bool:
    return os.path.abspath(os.path.expanduser(path)) in (source.path, os.path.dirname(source.path))
