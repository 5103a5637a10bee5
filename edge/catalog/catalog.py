"""Which of the models on disk are served: at start, and as calls and files change that."""

import asyncio
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Annotated, Literal

from msgspec import Meta, Struct

from edge.catalog import fallback
from edge.catalog.loads import Loads
from edge.catalog.management import Management
from edge.catalog.reconciler import Reconciler
from edge.catalog.records import ModelRecord, chosen_versions, traffic_of
from edge.catalog.saved_state import Choices
from edge.catalog.traffic import TrafficChanges
from edge.catalog.watcher import Watcher
from edge.core.errors import StartupError, Unavailable
from edge.core.settings import Settings
from edge.host.logs import log
from edge.repository.names import version_order
from edge.repository.sources.layout import ModelSource
from edge.serving.engine import Engine
from edge.serving.servable import ModelSnapshot


class IndexEntry(Struct, frozen=True, omit_defaults=True):
    """A model that has never been loaded has only its name."""

    name: str
    version: str = ""
    state: Literal["", "READY", "LOADING", "UNAVAILABLE"] = ""
    reason: str = ""


class Update(Struct, frozen=True):
    """A change to one model that has not taken effect: it is still loading, or it failed and so changed nothing."""

    name: str
    state: Literal["loading", "failed"]
    reason: Annotated[str, Meta(description="Why it failed; empty while it loads.")]
    age_s: Annotated[float, Meta(description="Since it began to load, or first failed for this reason.")]
    served_versions: Annotated[tuple[str, ...], Meta(description="Those that are served meanwhile.")]
    versions: Annotated[tuple[str, ...], Meta(description="While it loads, those that it will serve.")] = ()


class Catalog:
    """The way into this package: the start, Triton's index, load and unload, and TorchServe's `management`.

    `sources` are what the PATHs in `settings.model_repository` held at start. Changes to one model take turns, and
    each runs to its end even if its caller is cancelled.
    """

    def __init__(self, settings: Settings, engine: Engine, sources: Sequence[ModelSource]) -> None:
        self._settings = settings
        self._sources = sources
        self._reconciler = Reconciler(settings, engine, sources)
        self.management = Management(settings, self._reconciler)
        self._loads = Loads(self._reconciler)
        self.traffic = TrafficChanges(self._reconciler)
        self._watching: asyncio.Task[None] | None = None
        self._starting: list[asyncio.Future[None]] = []

    def start(self) -> None:
        """Routes every model that is served from the start, without waiting for any to load. Raises StartupError."""
        reconciler, settings = self._reconciler, self._settings
        reconciler.restore()
        registered = {each.name for each in reconciler.state.registered}
        records = self._read_at_start(registered)
        reconciler.last_served.restore(records.keys())
        poll_s = settings.repository_poll_secs if settings.model_control_mode == "poll" else None
        newcomers = []
        for name, record in sorted(records.items()):
            choices = reconciler.state.choices(name)
            if not record.versions:
                log.warning("%s is not served, because it was unregistered; register or load it to undo that", name)
                continue
            if choices.default_version and choices.default_version not in record.versions and not record.problem:
                log.warning("%s no longer has its default version, %s", name, choices.default_version)
            if poll_s and reconciler.last_served.versions(name) == ():
                # It came while the server ran, and never loaded. It did not count against readiness then either.
                newcomers.append(record)
            else:
                record = fallback.start(reconciler, record)
                self._starting.append(asyncio.create_task(fallback.see_through(reconciler, record)))
        if self._sources and not (reconciler.records or newcomers or settings.load_model):
            log.info("no model is loaded yet; --load-model '*' loads all of them at start")
        watcher = Watcher(reconciler, poll_s)
        self._starting += [watcher.follow(record, None, record.stamp) for record in newcomers]
        self._watching = asyncio.create_task(watcher.run())

    async def started(self) -> None:
        """Waits until each new version has loaded or failed, and what stands in for a failed one has too."""
        if self._starting:
            await asyncio.wait(self._starting)

    def close(self) -> None:
        """Shutdown has begun: nothing more is polled or loaded."""
        self._reconciler.close()
        if self._watching:
            self._watching.cancel()

    def updates(self) -> list[Update]:
        """By name. A model has two while a new attempt follows one that failed."""
        reconciler, now = self._reconciler, monotonic()

        def served(name: str) -> tuple[str, ...]:
            models = (each.status() for each in reconciler.engine.versions(name).values())
            return tuple(model.spec.version for model in models if model.state not in ("loading", "failed"))

        updates = [
            Update(name, "failed", each.reason, now - each.since, served(name))
            for name, each in reconciler.failures.items()
        ]
        updates += [
            Update(name, "loading", "", now - each.since, served(name), each.versions)
            for name, each in reconciler.loading.items()
        ]
        return sorted(updates, key=lambda update: update.name)

    async def index(self, ready_only: bool) -> list[IndexEntry]:
        """Every model that is served or could be, with its state."""
        reconciler = self._reconciler
        names = set(await reconciler.listed()) | {each.name for each in reconciler.state.registered}
        names |= reconciler.loading.keys() | {
            name for name, record in reconciler.records.items() if not record.unloaded
        }
        entries = [entry for name in sorted(names) for entry in _entries(reconciler, name)]
        return [entry for entry in entries if entry.state == "READY" or not ready_only]

    async def load(self, name: str, config_json: str | None = None, *, force: bool = False) -> None:
        """Serves what its files hold now; with `force`, from new workers in any case. On EdgeError nothing changed."""
        self._check_mode()
        await self._reconciler.change(lambda: self._loads.load(name, config_json, force))

    async def unload(self, name: str, *, with_members: bool = False) -> None:
        """Cancels its loads, and returns once its workers have answered what they hold and exited. Raises EdgeError."""
        self._check_mode()
        await self._reconciler.change(lambda: self._loads.unload(name, with_members))

    def _check_mode(self) -> None:
        """The status and the first words are Triton's."""
        if (mode := self._settings.model_control_mode) != "explicit":
            when = "if polling is enabled" if mode == "poll" else "in control mode none"
            raise Unavailable(
                f"explicit model load / unload is not allowed {when}; start Edge with --model-control-mode explicit"
            )

    def _read_at_start(self, registered: set[str]) -> dict[str, ModelRecord]:
        """The models that are asked for, and the members of those that are ensembles."""
        listed, present = self._chosen_at_start(registered), {source.name: source for source in self._sources}
        asked = listed.keys() | registered
        names, records = sorted(asked), {}
        for name in names:
            choices = self._reconciler.state.choices(name)
            source = None if choices.withdrawn else listed.get(name)
            record = ModelRecord(name=name, listed=source, at_start=True, is_only_a_member=name not in asked)
            records[name] = self._reconciler.reader.read(record, choices)
            wanted = records[name].members + ([name] if _lacks_a_chosen_version(records[name], choices) else [])
            # One that has been read for its registered versions alone is read again.
            added = {each: present[each] for each in wanted if each in present and each not in listed}
            listed = listed | added
            names += added
        return records

    def _chosen_at_start(self, registered: set[str]) -> dict[str, ModelSource]:
        by_name: dict[str, ModelSource] = {}
        for source in self._sources:
            if source.name in by_name:
                raise StartupError(f"two paths hold a model named '{source.name}'")
            by_name[source.name] = source
        wanted = set(self._settings.load_model)
        for name in sorted(wanted - by_name.keys() - registered - {"*"}):
            found = ", ".join(sorted(by_name)[:20]) or "none"
            raise StartupError(f"--load-model {name}: there is no such model (found: {found})")
        if self._settings.model_control_mode != "explicit" or "*" in wanted:
            return by_name
        return {name: source for name, source in by_name.items() if name in wanted}


def _lacks_a_chosen_version(record: ModelRecord, choices: Choices) -> bool:
    chosen = chosen_versions(choices.default_version, traffic_of(record, choices))
    return record.lacks_default or any(version not in record.versions for version in chosen)


def _entries(reconciler: Reconciler, name: str) -> Iterator[IndexEntry]:
    record = reconciler.records.get(name)
    failure = reconciler.failures[name].reason if name in reconciler.failures else ""
    served = reconciler.engine.versions(name)
    for version in sorted(record.versions, key=version_order) if record else ("",):
        if version in served:
            yield _served(served[version].status(), failure)
        elif name in reconciler.loading:
            yield IndexEntry(name, version, "LOADING")
        elif record:
            reason = "unloaded" if record.unloaded else record.versions[version].problem or record.problem
            yield IndexEntry(name, version, "UNAVAILABLE", failure or reason)
        else:
            yield IndexEntry(name, version, "UNAVAILABLE" if failure else "", failure)


def _served(model: ModelSnapshot, failure: str) -> IndexEntry:
    name, version = model.spec.name, model.spec.version
    if model.load_error and not model.loaded_workers:
        return IndexEntry(name, version, "UNAVAILABLE", model.load_error)
    if model.reason:
        return IndexEntry(name, version, *(("UNAVAILABLE", model.reason) if model.facts else ("LOADING", "")))
    return IndexEntry(name, version, "READY", failure and f"the latest load failed, so nothing changed: {failure}")
