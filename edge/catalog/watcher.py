"""Follows the files: every model's in poll mode, and in every mode those of a model that could not load."""

import asyncio
import math
from collections.abc import Mapping
from functools import partial
from time import monotonic

from msgspec import Struct, structs

from edge.catalog.interruptions import LoadCancelled
from edge.catalog.reconciler import Reconciler
from edge.catalog.record_reader import stamp_of
from edge.catalog.records import ModelRecord
from edge.catalog.saved_state import SavedState
from edge.core.errors import EdgeError, LoadError
from edge.host.logs import log
from edge.repository.sources.layout import ModelSource

#: Files are read once they have not changed for this long, or for the poll interval if that is shorter.
SETTLE_S = 2.0
_MEND_CHECK_S = 1.0
#: Files that could not be read are tried again this often even if they look the same.
_REREAD_S = 60.0
#: An archive that the disk would not take is tried again after this long, and then twice as long, up to `_REREAD_S`.
_FIRST_BACKOFF_S = 1.0
_MEMBER_CHECK_S = 0.02
_GONE = ""


class Failure(Struct, frozen=True):
    """Files that could not be served, and when to try them again if they stay as they are."""

    stamp: str
    retry_at: float = math.inf
    #: The length of that wait if the fault is the disk's, and otherwise 0.
    backoff_s: float = 0.0
    #: Of an ensemble, whose fault may pass with a change to a member: the router's generation.
    generation: int | None = None


def after_unreadable(record: ModelRecord, previous: Failure | None, now: float) -> Failure:
    """When to read again a model whose record has a problem."""
    if not record.lacks_room:
        return Failure(record.stamp, now + _REREAD_S)
    last_s = previous.backoff_s if previous and previous.stamp == record.stamp else 0.0
    backoff_s = min(_REREAD_S, 2 * last_s or _FIRST_BACKOFF_S)
    return Failure(record.stamp, now + backoff_s, backoff_s)


class Watcher:
    """Looks at the files on a timer, and applies what has settled. `poll_s` is None outside poll mode."""

    def __init__(self, reconciler: Reconciler, poll_s: float | None) -> None:
        self._reconciler = reconciler
        self._polls = poll_s is not None
        self._interval_s = poll_s or _MEND_CHECK_S
        #: By name: the stamps that the previous look found changed.
        self._changing: dict[str, str] = {}
        self._failed: dict[str, Failure] = {
            name: after_unreadable(record, None, monotonic())
            for name, record in reconciler.records.items()
            if record.lacks_room
        }
        #: The models that are being changed, each with the members that it waits for.
        self._in_hand: dict[str, list[str]] = {}

    async def run(self) -> None:
        await self._reconciler.prune()
        while True:
            await asyncio.sleep(self._pause_s(monotonic()))
            try:
                await self.look()
            except Exception:
                log.exception("the models' files could not be checked")

    async def look(self) -> None:
        """Starts a change for each model whose files are new, and were the same at the previous look."""
        reconciler = self._reconciler
        if not self._polls and not any(map(self._needs_mending, reconciler.records.values())):
            self._changing, self._failed = {}, {}
            return
        listed = await reconciler.listed()
        held = dict(reconciler.records)
        watched = self._to_poll(listed) if self._polls else self._to_mend(listed)
        stamps = await asyncio.to_thread(_stamps, watched, reconciler.state)
        self._failed = {name: failure for name, failure in self._failed.items() if name in watched}
        if self._polls:
            reconciler.forget_failures(reconciler.failures.keys() - watched)
        previous, self._changing = self._changing, {}
        for name in self._in_hand.keys() - listed.keys() if self._polls else ():
            reconciler.interruptions.interrupt(name)
        for name, stamp in stamps.items():
            if name in self._in_hand or not self._is_news(name, stamp, held.get(name)):
                continue
            if previous.get(name) == stamp or (name in self._failed and self._failed[name].stamp == stamp):
                self.follow(watched[name], held.get(name), stamp)
            else:
                self._changing[name] = stamp

    def follow(self, wanted: ModelRecord, seen: ModelRecord | None, stamp: str) -> "asyncio.Future[None]":
        """Starts a change from `seen` to what `wanted`'s files hold, if they still have this stamp."""
        self._in_hand[wanted.name] = []
        return self._reconciler.edit(wanted.name, partial(self._follow, wanted, seen, stamp))

    def _pause_s(self, now: float) -> float:
        """A long poll interval holds up neither files that are settling nor an archive that waits for room."""
        retries = [max(_MEND_CHECK_S, each.retry_at - now) for each in self._failed.values() if each.backoff_s]
        return min(self._interval_s, SETTLE_S if self._changing else math.inf, *retries)

    def _is_news(self, name: str, stamp: str, held: ModelRecord | None) -> bool:
        if failure := self._failed.get(name):
            has_other_members = failure.generation not in (None, self._reconciler.engine.generation)
            return has_other_members or stamp != failure.stamp or monotonic() >= failure.retry_at
        return held is None or stamp != held.stamp or bool(held.problem)

    def _needs_mending(self, record: ModelRecord) -> bool:
        models = (each.status() for each in self._reconciler.engine.versions(record.name).values())
        # One that has loaded before is restarted by its supervisor, unless it loads on demand.
        is_stuck = any(model.load_error and (model.facts is None or not model.workers) for model in models)
        return not record.unloaded and (bool(record.problem) or record.is_held_back or is_stuck)

    def _to_poll(self, listed: Mapping[str, ModelSource]) -> dict[str, ModelRecord]:
        held = self._reconciler.records
        return {
            name: structs.replace(held.get(name, ModelRecord(name=name)), listed=listed.get(name))
            for name in listed.keys() | held.keys()
        }

    def _to_mend(self, listed: Mapping[str, ModelSource]) -> dict[str, ModelRecord]:
        held, watched = self._reconciler.records, {}
        by_path = {path: source for source in listed.values() for path in source.paths}
        for name, record in held.items():
            if not self._needs_mending(record):
                continue
            may_return = record.lacks_default and not self._reconciler.state.choices(name).withdrawn
            source = listed.get(name, record.listed) if record.listed or may_return else None
            if source and name not in listed and (renamed := by_path.get(source.path)):
                # A damaged archive was named after its file, and its manifest now tells its real name.
                rightful = held.get(renamed.name, ModelRecord(name=renamed.name, at_start=record.at_start))
                watched[renamed.name], source = structs.replace(rightful, listed=renamed), None
            watched[name] = structs.replace(record, listed=source)
        return watched

    async def _follow(self, wanted: ModelRecord, seen: ModelRecord | None, stamp: str) -> None:
        reconciler, name = self._reconciler, wanted.name
        failure = Failure(stamp)
        try:
            if reconciler.records.get(name) is not seen:
                return  # A call has changed it since.
            choices = reconciler.state.choices(name)
            record = await asyncio.to_thread(reconciler.reader.read, wanted, choices)
            if record.stamp != stamp:
                return
            if record.problem:
                failure = after_unreadable(record, self._failed.get(name), monotonic())
                raise LoadError(record.problem)
            if record.members:
                await self._wait_for_members(record)
                failure = Failure(stamp, generation=reconciler.engine.generation)
            await reconciler.apply(record, choices, retry_failed=True)
            if stamp == _GONE:
                log.info("%s is unloaded: its files are gone", name)
            self._failed.pop(name, None)
            reconciler.forget_failures([name])
        except LoadCancelled:
            pass
        except Exception as error:
            self._failed[name] = failure
            # A disk's fault is logged once, though its text changes with the file at which the room ran out.
            is_known = failure.backoff_s > _FIRST_BACKOFF_S or (
                seen and seen.stamp == stamp and seen.problem == str(error)
            )
            if not isinstance(error, EdgeError):
                log.exception("%s could not follow its files", name)
            elif not reconciler.closed and not is_known:
                if seen is None and self._polls:
                    await reconciler.last_served.note(name, ())
                reconciler.report_failure(name, str(error))
        finally:
            del self._in_hand[name]

    async def _wait_for_members(self, record: ModelRecord) -> None:
        """For those whose files changed with its own. In a circle, the last to come does not wait, and so fails."""
        awaited = [member for member in record.members if not self._waits_for(member, record.name)]
        self._in_hand[record.name] = awaited
        async with self._reconciler.interruptions.allowed(record.name):
            while not self._in_hand.keys().isdisjoint(awaited):
                await asyncio.sleep(_MEMBER_CHECK_S)

    def _waits_for(self, name: str, other: str) -> bool:
        return name == other or any(self._waits_for(member, other) for member in self._in_hand.get(name, ()))


def _stamps(watched: Mapping[str, ModelRecord], state: SavedState) -> dict[str, str]:
    return {name: stamp_of(record.listed, state.choices(name).registered) for name, record in watched.items()}
