"""Keeps the engine, the saved state and the record of each model in step: a change reaches all three or none."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar
from weakref import WeakValueDictionary

from edge.catalog.holdings import Holding, Reader, plan
from edge.catalog.saved_state import Choices, SavedState
from edge.catalog.state_folder import StateFolder
from edge.core.errors import Unavailable
from edge.core.settings import Settings
from edge.host.logs import log
from edge.repository.sources.layout import ModelSource
from edge.repository.sources.listing import Listing
from edge.serving.engine import Engine

_T = TypeVar("_T")
_DRAIN_CHECK_S = 0.005


class Ledger:
    """`apply` and `save` are called only inside `change`."""

    def __init__(self, settings: Settings, engine: Engine, sources: Sequence[ModelSource]) -> None:
        saves = settings.config_snapshots and settings.model_control_mode == "explicit"
        self.engine = engine
        self.folder = StateFolder(settings.state_dir, saves=saves)
        self.reader = Reader(self.folder, settings.max_archive_size)
        self.listing = Listing(settings.model_repository, sources)
        self.state = SavedState()
        self.holdings: dict[str, Holding] = {}
        #: By name: why the latest load or reload failed.
        self.failures: dict[str, str] = {}
        #: The names that have new workers loading.
        self.loading: set[str] = set()
        self.closed = False
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[object]] = set()
        self._changes_in_hand = 0
        self._listing_turn, self._saving_turn, self._pruning_turn = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()

    async def listed(self) -> dict[str, ModelSource]:
        async with self._listing_turn:
            return await asyncio.to_thread(self.listing.refresh)

    def turn(self, name: str) -> asyncio.Lock:
        """Held for the whole of a change to this model."""
        return self._turns.setdefault(name, asyncio.Lock())

    def change(self, work: Callable[[], Awaitable[_T]]) -> "asyncio.Future[_T]":
        """Runs `work` to its end, even if the caller stops waiting, and then removes the archives left unused."""
        if self.closed:
            raise Unavailable("Server exiting: it is shutting down")
        task = asyncio.create_task(self._run(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # A failure has been logged where it happened, so it is no fault if nobody is left to hear of it.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return asyncio.shield(task)

    def start(self, holding: Holding) -> None:
        """Serves a model from now on, without waiting for it to load."""
        wanted = plan(holding, self.state.choices(holding.name))
        self.engine.start(holding.name, wanted.specs, wanted.default)
        self._record(holding)
        if holding.problem:
            log.error("%s cannot load: %s", holding.name, holding.problem)

    async def apply(self, holding: Holding, choices: Choices, *, retry_failed: bool = False) -> None:
        """Loads what is new, saves, switches, and waits for what is old to exit. On EdgeError nothing has changed."""
        name, wanted = holding.name, plan(holding, choices)
        before = self.engine.versions(name).values()
        if wanted.specs:
            self.loading.add(name)
        try:
            await self.engine.deploy(
                name, wanted.specs, wanted.default, retry_failed=retry_failed, commit=lambda: self.save(name, choices)
            )
        finally:
            self.loading.discard(name)
        self._record(holding)
        # Not `engine.drained`, which would also wait for a slow request to some other model.
        for deployment in set(before) - set(self.engine.versions(name).values()):
            while not deployment.closed or deployment.pool.leaving:
                await asyncio.sleep(_DRAIN_CHECK_S)

    async def save(self, name: str, choices: Choices) -> None:
        if choices != self.state.choices(name):
            async with self._saving_turn:
                state = self.state.with_choices(name, choices)
                await asyncio.to_thread(self.folder.save, state)
                self.state = state

    def report_failure(self, name: str, reason: str) -> None:
        """For a load or reload that changed nothing."""
        if self.failures.get(name) != reason:
            kept = "; what was loaded before is still served" if self.engine.versions(name) else ""
            log.error("%s cannot load: %s%s", name, reason, kept)
        self.failures[name] = reason
        if name in self.engine.unreadable:
            self.engine.unreadable[name] = reason

    def _record(self, holding: Holding) -> None:
        self.holdings.pop(holding.name, None)
        if holding.versions:
            self.holdings[holding.name] = holding
        if holding.problem and not holding.unloaded and not self.engine.versions(holding.name):
            self.engine.unreadable[holding.name] = holding.problem

    async def _run(self, work: Callable[[], Awaitable[_T]]) -> _T:
        async with self._pruning_turn:
            self._changes_in_hand += 1
        try:
            return await work()
        finally:
            self._changes_in_hand -= 1
            await self.prune()

    async def prune(self) -> None:
        async with self._pruning_turn:
            # A change in hand may have files that no holding names yet. The last one to end prunes for all.
            if self._changes_in_hand or self.closed:
                return
            needed = [each.path for each in self.state.registered]
            for holding in self.holdings.values():
                if not holding.unloaded or self.state.choices(holding.name).registered:
                    needed += [version.spec.path for version in holding.versions.values() if version.spec]
            with suppress(OSError):
                await asyncio.to_thread(self.folder.prune, needed)
