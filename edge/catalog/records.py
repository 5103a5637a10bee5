"""One model as its files last described it, and what that and the operator's choices mean should be served."""

from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec import Struct, structs

from edge.catalog.saved_state import Choices, Registered
from edge.catalog.state_folder import StateFolder
from edge.core.errors import BadRequest, LoadError
from edge.core.spec import ModelSettings, ModelSpec
from edge.core.traffic import Traffic
from edge.host.logs import log
from edge.repository.config.settings import with_overrides
from edge.repository.names import version_order
from edge.repository.sources.archive import NoRoom, archive_stem
from edge.repository.sources.layout import ModelSource, names_version, read_model, stamp
from edge.repository.sources.model_reader import SomeVersionsUnreadable

_Sources = list[tuple[ModelSource, tuple[str, ...]]]


class VersionRecord(Struct, frozen=True):
    #: The folder, file or archive that it comes from.
    source: ModelSource
    #: As the files have it, before any override. None if they cannot be read, and `problem` says why.
    spec: ModelSpec | None
    problem: str = ""
    #: The problem is that the disk would not take its unpacked files, so it may pass with no change to the source.
    lacks_room: bool = False
    #: No source holds it. It keeps the place of the saved default.
    is_missing: bool = False


class ModelRecord(Struct, frozen=True, kw_only=True):
    """One model that is served, or was until it was unloaded."""

    name: str
    #: The repository's model of this name, if that is served; registered sources may add versions to it.
    listed: ModelSource | None = None
    #: The config that a load call gave.
    config_json: str | None = None
    #: Where not even the versions can be read, the one key is empty.
    versions: dict[str, VersionRecord] = {}
    #: Of all its sources, from just before they were read.
    stamp: str = ""
    at_start: bool = False
    #: Remembered for the index, and for as long as it is registered.
    unloaded: bool = False
    #: Its files hold newer versions too, which could not load at start.
    is_held_back: bool = False
    #: It was loaded for an ensemble, and nobody has asked for it by name.
    is_only_a_member: bool = False

    @property
    def members(self) -> list[str]:
        """Empty unless it is an ensemble."""
        ensembles = [each.spec.ensemble for each in self.versions.values() if each.spec and each.spec.ensemble]
        return list(dict.fromkeys(member for ensemble in ensembles for member in ensemble.members))

    @property
    def problem(self) -> str:
        return "; ".join(dict.fromkeys(each.problem for each in self.versions.values() if each.problem))

    @property
    def lacks_room(self) -> bool:
        return any(each.lacks_room for each in self.versions.values())

    @property
    def lacks_default(self) -> bool:
        return any(each.is_missing for each in self.versions.values())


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
    named = {saved, "", *(settings.default_version for settings in _settings(record))}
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


def without_stale_default(record: ModelRecord, choices: Choices) -> ModelRecord:
    """A missing version is forgotten once another is the default."""
    saved = choices.default_version
    kept = {version: each for version, each in record.versions.items() if not each.is_missing or version == saved}
    return structs.replace(record, versions=kept) if record.lacks_default else record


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


def is_default_unread(record: ModelRecord, choices: Choices) -> bool:
    """Whether the saved default may be in a folder that cannot be read, so that its versions are not known."""
    return "" in record.versions and choices.default_version not in record.versions


def default_version(record: ModelRecord, choices: Choices) -> str:
    if is_default_unread(record, choices):
        return ""
    for version in (choices.default_version, *(settings.default_version for settings in _settings(record))):
        if version and version in record.versions:
            return version
    # The highest, except that a shadow or a version with no share must not get callers by being the newest.
    traffic = traffic_of(record, choices)
    weighted = [version for version in record.versions if traffic.weights.get(version)]
    live = weighted or [version for version in record.versions if version != traffic.shadow]
    return max(live or record.versions, key=version_order, default="")


def default_to_save(record: ModelRecord, choices: Choices) -> str:
    """The default as it stands, for a change that must not move it."""
    return choices.default_version if is_default_unread(record, choices) else default_version(record, choices)


def chosen_versions(default: str, traffic: Traffic) -> list[str]:
    """Those that get requests which name no version, or copies of them."""
    weighted = (version for version, weight in traffic.weights.items() if weight)
    return list(dict.fromkeys(filter(None, (default, *weighted, traffic.shadow))))


def traffic_of(record: ModelRecord, choices: Choices) -> Traffic:
    """What a call has saved, or else what the files say."""
    given = _settings(record)
    return choices.traffic or Traffic(
        weights=next((settings.traffic for settings in given if settings.traffic), {}),
        shadow=next((settings.shadow for settings in given if settings.shadow), None),
    )


def _settings(record: ModelRecord) -> list[ModelSettings]:
    """Highest version first: where their files disagree about the whole model, that one decides."""
    versions = sorted(record.versions, key=version_order, reverse=True)
    return [spec.settings for version in versions if (spec := record.versions[version].spec)]


def plan(record: ModelRecord, choices: Choices) -> tuple[list[ModelSpec], str]:
    """The versions to serve, in order, and the default among them."""
    default = default_version(record, choices)
    specs = [version.spec for version in record.versions.values() if version.spec]
    if record.versions and record.versions[default].spec is None:
        # Another version must not stand in for the default unasked, but one with a weight would get its share anyway.
        weights = traffic_of(record, choices).weights
        default = max((spec.version for spec in specs if weights.get(spec.version)), key=version_order, default="")
    if record.unloaded or not default:
        return [], ""
    return [adjusted(spec, choices) for spec in sorted(specs, key=lambda s: version_order(s.version))], default


def adjusted(spec: ModelSpec, choices: Choices) -> ModelSpec:
    """With its overrides, unless its config has since changed so that they contradict it."""
    if changes := choices.overrides.get(spec.version):
        try:
            return with_overrides(spec, changes)
        except BadRequest as error:
            log.warning("%s/%s: its saved settings are ignored: %s", spec.name, spec.version, error)
    return spec
