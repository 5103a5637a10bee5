"""Follows the files: every model's in poll mode, and in every mode those of a model that could not load."""

import asyncio
import math
from collections.abc import Mapping
from functools import partial
from time import monotonic

from msgspec import structs

from edge.catalog.holdings import Holding, stamp_of
from edge.catalog.ledger import Ledger
from edge.catalog.saved_state import SavedState
from edge.core.errors import EdgeError, LoadError
from edge.host.logs import log
from edge.repository.sources.layout import ModelSource

#: Files are read once they have not changed for this long, or for the poll interval if that is shorter.
SETTLE_S = 2.0
_MEND_CHECK_S = 1.0
#: Files that could not be read are tried again this often even if they look the same: the disk may have been full.
_REREAD_S = 60.0
_GONE = ""


class Watcher:
    """`poll_s` is None outside poll mode."""

    def __init__(self, ledger: Ledger, poll_s: float | None) -> None:
        self._ledger = ledger
        self._polls = poll_s is not None
        self._interval_s = poll_s or _MEND_CHECK_S
        #: By name: the stamps that the previous look found changed.
        self._changing: dict[str, str] = {}
        #: By name: a stamp that failed, and when to try it again.
        self._failed: dict[str, tuple[str, float]] = {}
        self._in_hand: set[str] = set()

    async def run(self) -> None:
        await self._ledger.prune()
        while True:
            await asyncio.sleep(min(self._interval_s, SETTLE_S) if self._changing else self._interval_s)
            try:
                await self._look()
            except Exception:
                log.exception("the models' files could not be checked")

    async def _look(self) -> None:
        ledger = self._ledger
        if not self._polls and not any(map(self._needs_mending, ledger.holdings.values())):
            self._changing, self._failed = {}, {}
            return
        listed = await ledger.listed()
        held = dict(ledger.holdings)
        watched = self._to_poll(listed) if self._polls else self._to_mend(listed)
        stamps = await asyncio.to_thread(_stamps, watched, ledger.state)
        self._failed = {name: failure for name, failure in self._failed.items() if name in watched}
        if self._polls:
            ledger.failures = {name: reason for name, reason in ledger.failures.items() if name in watched}
        previous, self._changing = self._changing, {}
        for name, stamp in stamps.items():
            if name in self._in_hand or not self._is_news(name, stamp, held.get(name)):
                continue
            if previous.get(name) == stamp:
                self._in_hand.add(name)
                ledger.change(partial(self._follow, watched[name], held.get(name), stamp))
            else:
                self._changing[name] = stamp

    def _is_news(self, name: str, stamp: str, held: Holding | None) -> bool:
        if name in self._failed:
            failed_stamp, retry_at = self._failed[name]
            return stamp != failed_stamp or monotonic() >= retry_at
        return held is None or stamp != held.stamp or bool(held.problem)

    def _needs_mending(self, holding: Holding) -> bool:
        # One that has loaded before is restarted by its supervisor, unless it loads on demand.
        return not holding.unloaded and (
            bool(holding.problem)
            or any(
                each.pool.load_error and (each.facts is None or not each.pool.workers)
                for each in self._ledger.engine.versions(holding.name).values()
            )
        )

    def _to_poll(self, listed: Mapping[str, ModelSource]) -> dict[str, Holding]:
        held = self._ledger.holdings
        return {
            name: structs.replace(held.get(name, Holding(name=name)), listed=listed.get(name))
            for name in listed.keys() | held.keys()
        }

    def _to_mend(self, listed: Mapping[str, ModelSource]) -> dict[str, Holding]:
        held, watched = self._ledger.holdings, {}
        by_path = {path: source for source in listed.values() for path in source.paths}
        for name, holding in held.items():
            if not self._needs_mending(holding):
                continue
            source = holding.listed and listed.get(name, holding.listed)
            if source and name not in listed and (renamed := by_path.get(source.path)):
                # A damaged archive was named after its file, and its manifest now tells its real name.
                rightful = held.get(renamed.name, Holding(name=renamed.name, at_start=holding.at_start))
                watched[renamed.name], source = structs.replace(rightful, listed=renamed), None
            watched[name] = structs.replace(holding, listed=source)
        return watched

    async def _follow(self, wanted: Holding, seen: Holding | None, stamp: str) -> None:
        ledger, name = self._ledger, wanted.name
        retry_at = math.inf
        try:
            async with ledger.turn(name):
                if ledger.holdings.get(name) is not seen:
                    return  # A call has changed it since.
                choices = ledger.state.choices(name)
                holding = await asyncio.to_thread(ledger.reader.read, wanted, choices)
                if holding.stamp != stamp:
                    return
                if holding.problem:
                    retry_at = monotonic() + _REREAD_S
                    raise LoadError(holding.problem)
                await ledger.apply(holding, choices, retry_failed=True)
                log.info("%s %s", name, "is unloaded: its files are gone" if stamp == _GONE else "follows its files")
                self._failed.pop(name, None)
                ledger.failures.pop(name, None)
        except Exception as error:
            self._failed[name] = (stamp, retry_at)
            if not isinstance(error, EdgeError):
                log.exception("%s could not follow its files", name)
            elif not ledger.closed and not (seen and seen.stamp == stamp and seen.problem == str(error)):
                ledger.report_failure(name, str(error))
        finally:
            self._in_hand.discard(name)


def _stamps(watched: Mapping[str, Holding], state: SavedState) -> dict[str, str]:
    return {name: stamp_of(holding.listed, state.choices(name).registered) for name, holding in watched.items()}
