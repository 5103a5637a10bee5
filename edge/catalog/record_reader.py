"""Reads a model's record from its files: those in the repository, and those that were registered."""

from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec import structs

from edge.catalog.records import ModelRecord, VersionRecord, chosen_versions, default_version, version_settings
from edge.catalog.saved_state import Choices, Registered
from edge.catalog.state_folder import StateFolder
from edge.core.errors import LoadError
from edge.core.traffic import Traffic
from edge.repository.sources.archive import NoRoom, archive_stem
from edge.repository.sources.layout import ModelSource, names_version, read_model, stamp
from edge.repository.sources.model_reader import SomeVersionsUnreadable

_Sources = list[tuple[ModelSource, tuple[str, ...]]]


def stamp_of(listed: ModelSource | None, registered: Sequence[Registered]) -> str:
    """Changes whenever a file of these sources does. It reads the disk, so call it on a thread."""
    return " ".join(stamp(source) for source, _ in _sources(listed, registered))


class RecordReader:
    """Reads models from disk. Every method blocks, so call it on a thread."""

    def __init__(self, folder: StateFolder, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes

    def read_source(
        self, source: ModelSource, config_json: str | None = None, among: Collection[str] = (), saved_default: str = ""
    ) -> dict[str, VersionRecord]:
        """Raises LoadError."""
        if any(archive_stem(Path(path)) is not None for path in source.paths):
            self._folder.use_archives()
        specs = read_model(
            source,
            unpack_dir=self._folder.unpack_dir,
            config_json=config_json,
            limit_bytes=self._limit_bytes,
            among=among,
            saved_default=saved_default,
        )
        return {spec.version: VersionRecord(source, spec) for spec in specs if not among or spec.version in among}

    def read(self, record: ModelRecord, choices: Choices, among: Collection[str] = ()) -> ModelRecord:
        """The record with its versions read anew, or only those `among` these. A bad one spoils no other."""
        sources = _sources(record.listed, choices.registered)
        roots = {Path(source.path).parent for source, _ in sources if source.is_version}
        beside = _chosen_beside(sources, choices, roots)
        found = self._read(record, choices, among, sources + beside)
        if record.listed and choices.default_version and (found.lacks_default or not found.versions):
            # The default's folder may be there after all, and left out by the policy.
            wider = _chosen_beside(sources, choices, roots | {Path(record.listed.path)})
            if wider != beside:
                return self._read(record, choices, among, sources + wider)
        return found

    def _read(self, record: ModelRecord, choices: Choices, among: Collection[str], sources: _Sources) -> ModelRecord:
        new_stamp = stamp_of(record.listed, choices.registered)
        versions: dict[str, VersionRecord] = {}
        for source, expected in sources:
            if source.is_version and versions.keys() >= set(expected):
                continue
            try:
                versions = self.read_source(source, record.config_json, among, choices.default_version) | versions
            except SomeVersionsUnreadable as error:
                specs = [structs.replace(spec, origin=source.origin) for spec in error.specs]
                read = {spec.version: VersionRecord(source, spec) for spec in specs}
                read |= {version: VersionRecord(source, None, why) for version, why in error.problems.items()}
                versions = {version: each for version, each in read.items() if not among or version in among} | versions
            except LoadError as error:
                unread = VersionRecord(source, None, str(error), isinstance(error, NoRoom))
                versions = dict.fromkeys(expected or ("",), unread) | versions
        kept = {name: version for name, version in versions.items() if name not in choices.unregistered_versions}
        return _with_missing_default(
            structs.replace(record, versions=kept, stamp=new_stamp, is_held_back=False), choices
        )


def _with_missing_default(record: ModelRecord, choices: Choices) -> ModelRecord:
    """A registered version waits to be made the default, so it must not take over from one whose files have gone."""
    saved = choices.default_version
    named = {saved, "", *(settings.default_version for settings in version_settings(record))}
    if not saved or not named.isdisjoint(record.versions):
        return record
    # The store, and the source that held the default, say for themselves which version follows it.
    waiting = {each.path for each in choices.registered if saved not in each.versions}
    waiting -= set(record.listed.paths if record.listed else ())
    if not record.versions or record.versions[default_version(record, choices)].source.path not in waiting:
        return record
    problem = f"its default version, {saved}, is not in the repository; put it back, or make another the default"
    missing = VersionRecord(ModelSource(record.name, "", record.name), None, problem, is_missing=True)
    return structs.replace(record, versions=record.versions | {saved: missing})


def _sources(listed: ModelSource | None, registered: Sequence[Registered]) -> _Sources:
    """Each with the versions that it is known to have had. Of two that hold one version, the earlier wins."""
    sources = [(_source_of(each), each.versions) for each in registered]
    taken = {each.path for each in registered}
    if listed and (rest := [path for path in listed.paths if path not in taken]):
        origin = listed.origin if rest[0] == listed.path else Path(rest[0]).name
        sources.append((ModelSource(listed.name, rest[0], origin, tuple(rest[1:])), ()))
    return sources


def _chosen_beside(sources: _Sources, choices: Choices, roots: Collection[Path]) -> _Sources:
    """The folders in `roots` of versions that a call has given traffic. `latest` would leave them out."""
    chosen = chosen_versions(choices.default_version, choices.traffic or Traffic())
    return [
        (structs.replace(source, path=str(folder), namesakes=(), is_version=True), (version,))
        for source, _ in sources
        for version in chosen
        if Path(source.path) in roots and (folder := Path(source.path, version)).is_dir()
    ]


def _source_of(registered: Registered) -> ModelSource:
    place = Path(registered.path)
    is_version = registered.versions == (place.name,) and names_version(place, registered.origin)
    return ModelSource(registered.name, registered.path, registered.origin, is_version=is_version)
