"""One model as its files last described it, and what that and the operator's choices mean should be served."""

from msgspec import Struct, structs

from edge.catalog.saved_state import Choices
from edge.core.errors import BadRequest
from edge.core.spec import ModelSettings, ModelSpec
from edge.core.traffic import Traffic
from edge.host.logs import log
from edge.repository.config.settings import with_overrides
from edge.repository.names import version_order
from edge.repository.sources.layout import ModelSource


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


def without_stale_default(record: ModelRecord, choices: Choices) -> ModelRecord:
    """A missing version is forgotten once another is the default."""
    saved = choices.default_version
    kept = {version: each for version, each in record.versions.items() if not each.is_missing or version == saved}
    return structs.replace(record, versions=kept) if record.lacks_default else record


def is_default_unread(record: ModelRecord, choices: Choices) -> bool:
    """Whether the saved default may be in a folder that cannot be read, so that its versions are not known."""
    return "" in record.versions and choices.default_version not in record.versions


def default_version(record: ModelRecord, choices: Choices) -> str:
    if is_default_unread(record, choices):
        return ""
    for version in (choices.default_version, *(settings.default_version for settings in version_settings(record))):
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
    given = version_settings(record)
    return choices.traffic or Traffic(
        weights=next((settings.traffic for settings in given if settings.traffic), {}),
        shadow=next((settings.shadow for settings in given if settings.shadow), None),
    )


def version_settings(record: ModelRecord) -> list[ModelSettings]:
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
