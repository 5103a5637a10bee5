"""The owner of the desired state, and the only caller of the engine's deploy methods."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from time import monotonic
from typing import TypeVar
from weakref import WeakValueDictionary

from msgspec import Struct

from edge.catalog.differences import Routed, log_update
from edge.catalog.interruptions import Interruptions
from edge.catalog.last_served import LastServed
from edge.catalog.record_reader import RecordReader
from edge.catalog.records import ModelRecord, plan, traffic_of, without_stale_default
from edge.catalog.saved_state import Choices, SavedState
from edge.catalog.state_folder import StateFolder
from edge.core.errors import EdgeError, Unavailable
from edge.core.settings import Settings
from edge.host.logs import log
from edge.repository.sources.layout import Listing, ModelSource
from edge.serving.engine import Engine
from edge.serving.router import SHUTTING_DOWN

_T = TypeVar("_T")


class PendingLoad(Struct, frozen=True):
    #: Those that will be served once it ends.
    versions: tuple[str, ...]
    #: On the clock of `time.monotonic`.
    since: float


class FailedLoad(Struct, frozen=True):
    reason: str
    since: float


class Reconciler:
    """Keeps the models' records, the saved state and the engine in step: a change reaches all three or none.

    Others read its attributes, and never write them. They ask for a change with `apply`, inside `edit` or `change`.
    """

    def __init__(self, settings: Settings, engine: Engine, sources: Sequence[ModelSource]) -> None:
        saves = settings.config_snapshots and settings.model_control_mode == "explicit"
        self.engine = engine
        self.folder = StateFolder(settings.state_dir, saves=saves)
        self.reader = RecordReader(self.folder, settings.max_archive_size)
        self.listing = Listing(settings.model_repository, sources)
        self.state = SavedState()
        self.last_served = LastServed(settings.state_dir)
        self.interruptions = Interruptions()
        self.records: dict[str, ModelRecord] = {}
        #: By name: the latest load or reload, if it failed.
        self.failures: dict[str, FailedLoad] = {}
        #: By name: those that have new workers loading.
        self.loading: dict[str, PendingLoad] = {}
        self.closed = False
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[object]] = set()
        self._changes_in_hand = 0
        self._listing_turn, self._saving_turn, self._pruning_turn = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()

    def restore(self) -> None:
        """Reads the saved state. Raises StartupError."""
        # First, because unpacking may need the room.
        self.folder.remove_leftovers()
        self.state, problem = self.folder.restore()
        if problem:
            log.error("%s", problem)

    def close(self) -> None:
        self.closed = True
        self.interruptions.close()

    async def listed(self) -> dict[str, ModelSource]:
        async with self._listing_turn:
            return await asyncio.to_thread(self.listing.refresh)

    def turn(self, name: str) -> asyncio.Lock:
        """Held for the whole of a change to this model."""
        return self._turns.setdefault(name, asyncio.Lock())

    def change(self, work: Callable[[], Awaitable[_T]]) -> "asyncio.Future[_T]":
        """Runs `work` to its end, even if the caller stops waiting, and then removes the archives left unused."""
        if self.closed:
            raise Unavailable(SHUTTING_DOWN)
        task = asyncio.create_task(self._run(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # A failure has been logged where it happened, so it is no fault if nobody is left to hear of it.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return asyncio.shield(task)

    def edit(
        self, name: str, work: Callable[[], Awaitable[_T]], *, cancels_loads: bool = False
    ) -> "asyncio.Future[_T]":
        """A `change` that waits for this model's turn. With `cancels_loads`, the loads that are ahead of it fail."""

        async def in_turn() -> _T:
            turn = self.turn(name)
            with self.interruptions.cancelling(name) if cancels_loads else nullcontext():
                await turn.acquire()
            try:
                return await work()
            finally:
                turn.release()

        return self.change(in_turn)

    def start(self, record: ModelRecord) -> None:
        """Serves a model from now on, without waiting for it to load."""
        choices = self.state.choices(record.name)
        self.engine.start(record.name, *plan(record, choices), traffic_of(record, choices))
        self._record(record)
        if record.problem:
            log.error("%s cannot load: %s", record.name, record.problem)

    async def apply(
        self,
        record: ModelRecord,
        choices: Choices,
        *,
        retry_failed: bool = False,
        force: bool = False,
        ends_lease: bool = False,
    ) -> None:
        """Loads what is new, saves, switches, and waits for what is old to exit. On EdgeError nothing has changed."""
        name, lacked_default = record.name, record.lacks_default
        record = without_stale_default(record, choices)
        specs, default = plan(record, choices)
        before = Routed.of(self.engine, name)
        if specs:
            self.loading[name] = PendingLoad(tuple(spec.version for spec in specs), monotonic())
        try:
            async with self.interruptions.allowed(name) as disallow:

                async def commit() -> None:
                    disallow()
                    await self._save(name, choices)
                    if ends_lease:
                        self.engine.traffic.end_lease(name)

                traffic = traffic_of(record, choices)
                await self.engine.deploy(
                    name, specs, default, traffic, retry_failed=retry_failed, force=force, commit=commit
                )
        finally:
            self.loading.pop(name, None)
        self._record(record)
        if lacked_default and not record.problem:
            self.forget_failures([name])
        after = Routed.of(self.engine, name)
        log_update(name, before, after)
        if not record.versions:
            await self.last_served.note(name, None)
        elif specs and all(each.facts or not each.spec.settings.min_workers for each in after.versions.values()):
            await self.last_served.note(name, after.versions)
        await self.engine.drained(name)

    async def apply_early(self, record: ModelRecord, choices: Choices, on_saved: Callable[[], None]) -> None:
        """`apply`, except that the change is saved and shown before it loads, and undone if it then fails."""
        name = record.name
        old_record, old_choices = self.records.get(name), self.state.choices(name)
        await self._save(name, choices)
        self.records[name] = record
        on_saved()
        try:
            await self.apply(record, choices)
        except EdgeError:
            # A load that shutdown cut short has not failed, and goes on at the next start.
            if not self.closed:
                del self.records[name]
                self.records |= {name: old_record} if old_record else {}
                try:
                    await self._save(name, old_choices)
                except EdgeError as error:
                    log.error("%s will be tried again at the next start: %s", name, error)
            raise

    def forget_failures(self, names: Collection[str]) -> None:
        self.failures = {name: failure for name, failure in self.failures.items() if name not in names}

    def report_failure(self, name: str, reason: str) -> None:
        """For a load or reload that changed nothing."""
        if name not in self.failures or self.failures[name].reason != reason:
            kept = "; what was loaded before is still served" if self.engine.versions(name) else ""
            log.error("%s cannot load: %s%s", name, reason, kept)
            self.failures[name] = FailedLoad(reason, monotonic())
        if name in self.engine.unreadable:
            self.engine.unreadable[name] = reason

    async def prune(self) -> None:
        async with self._pruning_turn:
            # A change in hand may have files that no record names yet. The last one to end prunes for all.
            if self._changes_in_hand or self.closed:
                return
            needed = [each.path for each in self.state.registered]
            for record in self.records.values():
                if not record.unloaded or self.state.choices(record.name).registered:
                    needed += [version.spec.path for version in record.versions.values() if version.spec]
            with suppress(OSError):
                await asyncio.to_thread(self.folder.prune, needed)

    async def _save(self, name: str, choices: Choices) -> None:
        if choices != self.state.choices(name):
            async with self._saving_turn:
                state = self.state.with_choices(name, choices)
                await asyncio.to_thread(self.folder.save, state)
                self.state = state

    def _record(self, record: ModelRecord) -> None:
        self.records.pop(record.name, None)
        if record.versions:
            self.records[record.name] = record
        if not record.problem or record.unloaded:
            return
        if not self.engine.versions(record.name):
            self.engine.unreadable[record.name] = record.problem
        else:
            # A registered source that has gone missing is only left out.
            self.engine.unreadable_versions[record.name] = {
                version: each.problem
                for version, each in record.versions.items()
                if version and each.problem and record.listed and each.source.path == record.listed.path
            }

    async def _run(self, work: Callable[[], Awaitable[_T]]) -> _T:
        async with self._pruning_turn:
            self._changes_in_hand += 1
        try:
            return await work()
        finally:
            self._changes_in_hand -= 1
            await self.prune()
