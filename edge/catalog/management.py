"""TorchServe's management calls, which act on single versions. Unlike a load or an unload, each is saved.

Whoever asks for a change has checked that the control mode allows one.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from edge.catalog.reconciler import Reconciler
from edge.catalog.record_reader import stamp_of
from edge.catalog.records import (
    ModelRecord,
    VersionRecord,
    adjusted,
    default_to_save,
    default_version,
    is_default_unread,
)
from edge.catalog.saved_state import Choices, Registered
from edge.core.errors import (
    BadRequest,
    Conflict,
    EdgeError,
    Forbidden,
    LoadError,
    ModelNotFound,
    VersionNotFound,
    quoted,
)
from edge.core.settings import Settings
from edge.core.spec import ModelSpec
from edge.host.logs import log
from edge.repository.config.settings import with_overrides
from edge.repository.names import name_problem, version_order
from edge.repository.sources.archive import NoRoom
from edge.repository.sources.layout import ModelSource
from edge.serving.servable import ModelSnapshot, Servable

#: Model settings under their camelCase keys.
Changes = Mapping[str, Any]
# Slow downloads must leave threads for listing and saving.
_CONCURRENT_DOWNLOADS = 2


class InvalidModel(BadRequest):
    torchserve_type = "InvalidModelException"


class DefaultVersionInUse(Forbidden):
    torchserve_type = "InvalidModelVersionException"


class VersionEntry(Struct, frozen=True):
    """One version, as the management API sees it."""

    name: str
    version: str
    origin: str
    at_start: bool
    #: None if its files cannot be read.
    spec: ModelSpec | None
    #: None while it is not routed to.
    snapshot: ModelSnapshot | None
    problem: str


class Management:
    """Lists, registers, adjusts and unregisters versions. Calls raise EdgeError. An empty version is the default."""

    def __init__(self, settings: Settings, reconciler: Reconciler) -> None:
        self._settings = settings
        self._reconciler = reconciler
        self._downloads = asyncio.Semaphore(_CONCURRENT_DOWNLOADS)

    def names(self) -> list[str]:
        return sorted(name for name in self._reconciler.records if self._held(name))

    def entries(self, name: str) -> list[VersionEntry]:
        return [self.entry(name, version) for version in sorted(self._find(name, "")[0].versions, key=version_order)]

    def entry(self, name: str, version: str = "") -> VersionEntry:
        record, choices, version = self._find(name, version)
        held, servable = record.versions[version], self._reconciler.engine.versions(name).get(version)
        snapshot = servable.status() if servable else None
        spec = snapshot.spec if snapshot else held.spec and adjusted(held.spec, choices)
        problem = held.problem or (snapshot.load_error if snapshot else record.problem)
        origin = spec.origin if spec else held.source.origin
        return VersionEntry(name, version, origin, record.at_start, spec, snapshot, problem)

    async def register(self, url: str, name: str, changes: Changes, *, wait: bool) -> ModelSpec:
        """Adds the versions at `url`, and gives the highest. Without `wait`, it returns once they are saved."""
        if name and (problem := name_problem(name, "model_name")):
            raise BadRequest(problem)
        accepted: asyncio.Future[ModelSpec] = asyncio.get_running_loop().create_future()

        async def work() -> ModelSpec:
            async with self._reconciler.interruptions.allowed(), self._downloads:
                source = await asyncio.to_thread(self._locate, url)
            source = structs.replace(source, name=name or source.name)
            async with self._reconciler.turn(source.name):
                return await self._add(source, changes, None if wait else accepted)

        ended = self._reconciler.change(work)
        ended.add_done_callback(lambda _: ended.cancelled() or ended.exception())
        await asyncio.wait((accepted, ended), return_when=asyncio.FIRST_COMPLETED)
        return accepted.result() if accepted.done() else ended.result()

    async def adjust(self, name: str, version: str, changes: Changes) -> Servable | None:
        """Worker counts change in place, and new workers may still be loading on return. All else is a reload."""

        async def work() -> Servable | None:
            record, choices, found = self._find(name, version)
            overrides = choices.overrides.get(found, {}) | dict(changes)
            with_overrides(_readable(record, found), overrides)
            choices = structs.replace(choices, overrides=choices.overrides | {found: overrides})
            await self._reconciler.apply(structs.replace(record, unloaded=False), choices)
            log.info("%s/%s: its settings are changed", name, found, extra={"fields": dict(changes)})
            if "minWorkers" in changes:
                self._reconciler.engine.shed_spare_workers(name, found)
            return self._reconciler.engine.versions(name).get(found)

        return await self._reconciler.edit(name, work)

    async def set_default(self, name: str, version: str) -> None:
        async def work() -> None:
            record, choices, found = self._find(name, version)
            _readable(record, found)
            await self._reconciler.apply(record, structs.replace(choices, default_version=found))
            log.info("%s: version %s is now the default", name, found)
            if self._reconciler.engine.traffic.in_force(name).weights:
                log.warning("%s: its weights still decide where requests go; PUT {} to /models/%s/traffic", name, name)

        await self._reconciler.edit(name, work)

    async def unregister(self, name: str, version: str) -> None:
        """A version whose registration has been accepted, and is still loading, has that cancelled."""
        is_pending = self._is_pending(name, version)

        async def work() -> None:
            held = self._held(name)
            if is_pending and (held is None or version not in ("", *held.versions)):
                return
            record, choices, found = self._find(name, version)
            gone = {found} if is_default_unread(record, choices) else {found, ""}
            rest = {key: each for key, each in record.versions.items() if key not in gone}
            if all(each.is_missing for each in rest.values()):
                rest = {}
            if rest and found == default_version(record, choices):
                raise DefaultVersionInUse(
                    f"Cannot remove default version for model {name}; make another the default first"
                )
            is_listed = name in await self._reconciler.listed()
            if rest:
                choices = _without_version(choices, found, rest, is_listed)
            else:
                choices = Choices(withdrawn=is_listed and self._loads_at_start(name))
            await self._reconciler.apply(structs.replace(record, versions=rest), choices)
            self._reconciler.forget_failures([name])
            log.info("%s/%s is unregistered", name, found)

        await self._reconciler.edit(name, work, cancels_loads=is_pending)

    def _is_pending(self, name: str, version: str) -> bool:
        reconciler = self._reconciler
        if name not in reconciler.loading or (record := self._held(name)) is None:
            return False
        version = version or default_version(record, reconciler.state.choices(name))
        return version in record.versions and version not in reconciler.engine.versions(name)

    def _loads_at_start(self, name: str) -> bool:
        return not {"*", name}.isdisjoint(self._settings.load_model)

    def _held(self, name: str) -> ModelRecord | None:
        record = self._reconciler.records.get(name)
        return record if record and (not record.unloaded or self._reconciler.state.choices(name).registered) else None

    def _find(self, name: str, version: str) -> tuple[ModelRecord, Choices, str]:
        record, choices = self._held(name), self._reconciler.state.choices(name)
        if record is None:
            raise ModelNotFound(f"Model not found: {_shown(name)}")
        if version and version not in record.versions:
            raise VersionNotFound(f"Model version: {_shown(version)} does not exist for model: {name}")
        return record, choices, version or default_version(record, choices)

    def _locate(self, url: str) -> ModelSource:
        # urllib is slow to import.
        from edge.repository.sources.fetch import locate

        if "://" in url:
            self._reconciler.folder.use_archives()
        return locate(
            url,
            stores=self._reconciler.listing.stores(),
            allowed_urls=self._settings.allowed_urls,
            download_dir=self._reconciler.folder.download_dir,
            limit_bytes=self._settings.max_archive_size,
        )

    async def _add(
        self, source: ModelSource, changes: Changes, accepted: "asyncio.Future[ModelSpec] | None"
    ) -> ModelSpec:
        reconciler, name = self._reconciler, source.name
        old, old_choices = self._held(name) or ModelRecord(name=name), reconciler.state.choices(name)
        try:
            added = await asyncio.to_thread(reconciler.reader.read_source, source)
        except NoRoom:
            raise
        except LoadError as error:
            raise InvalidModel(str(error)) from None
        for version in added:
            if version in old.versions and old.versions[version].spec:
                raise Conflict(f"Model version {version} is already registered for model {name}")
        choices = _with_source(old, old_choices, source, added, changes)
        stamp = await asyncio.to_thread(stamp_of, old.listed, choices.registered)
        record = structs.replace(old, versions=old.versions | added, stamp=stamp, unloaded=False)
        highest = adjusted(_readable(record, max(added, key=version_order)), choices)
        try:
            if accepted is None:
                await reconciler.apply(record, choices)
            else:
                await reconciler.apply_early(record, choices, lambda: accepted.set_result(highest))
        except EdgeError as error:
            log.error("%s is not registered: %s", name, error)
            # A caller that did not wait has no other way to learn of it.
            if accepted and isinstance(error, LoadError):
                reconciler.report_failure(name, str(error))
            raise
        reconciler.forget_failures([name])
        log.info("%s is registered, with version %s", name, " and ".join(added))
        for version in added:
            # One that loads on demand was loaded only to prove it.
            reconciler.engine.shed_spare_workers(name, version)
        return highest


def _shown(text: str) -> str:
    return quoted(text) if name_problem(text) else text


def _readable(record: ModelRecord, version: str) -> ModelSpec:
    held = record.versions[version]
    if held.spec is None:
        raise LoadError(f"model '{record.name}' cannot load: {held.problem}")
    return held.spec


def _with_source(
    old: ModelRecord, choices: Choices, source: ModelSource, added: Mapping[str, VersionRecord], changes: Changes
) -> Choices:
    overrides = {version: values for version, values in choices.overrides.items() if version not in added}
    for version, held in added.items():
        assert held.spec
        values = dict(changes)
        if values.get("minWorkers", 0) > (held.spec.settings.max_workers or values.get("minWorkers", 0)):
            values["maxWorkers"] = None
        with_overrides(held.spec, values)
        overrides |= {version: values} if values else {}
    # What it replaces is a source that had gone missing.
    kept = (each for each in choices.registered if not added.keys() >= set(each.versions))
    return structs.replace(
        choices,
        registered=(*kept, Registered(source.name, source.path, source.origin, tuple(added))),
        unregistered_versions=choices.unregistered_versions.difference(added),
        default_version=default_to_save(old, choices) or max(added, key=version_order),
        overrides=overrides,
    )


def _without_version(choices: Choices, version: str, rest: Mapping[str, VersionRecord], is_listed: bool) -> Choices:
    in_use = {each.source.path for each in rest.values()}
    registered = tuple(each for each in choices.registered if each.path in in_use)
    could_return = is_listed or len(registered) == len(choices.registered)
    if traffic := choices.traffic:
        # Or a new file under the same number would get traffic as soon as it was registered.
        weights = {key: weight for key, weight in traffic.weights.items() if weight and key != version}
        traffic = structs.replace(
            traffic, weights=weights, shadow=None if traffic.shadow == version else traffic.shadow
        )
    return structs.replace(
        choices,
        traffic=traffic,
        registered=registered,
        unregistered_versions=choices.unregistered_versions | ({version} if could_return else set()),
        overrides={key: values for key, values in choices.overrides.items() if key != version},
    )
