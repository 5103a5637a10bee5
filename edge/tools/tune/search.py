"""Which settings are worth trying, and when one has really done better than another."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from edge.core.errors import BadRequest
from edge.core.spec import ModelSpec
from edge.repository.config.settings import BATCH_KEYS, with_overrides
from edge.tools.tune.load import Point
from edge.tools.tune.server import Changes

#: Two identical servers differ by up to this factor.
NOISE = 1.1
#: After a promising run: the challenger, the leader, and the challenger again.
CONFIRMING_TRIALS = 3
_KEEPING_UP = 1.05
_MOST_WORKERS = 8
#: These are chosen together, so one layout replaces another whole.
_LAYOUT_KEYS = {"minWorkers", "maxWorkers", "intraOpThreads"}


class Trial(Struct, frozen=True):
    changes: dict[str, Any]
    #: Its best level of closed-loop load; None if `problem` says why it could not be measured.
    best: Point | None
    problem: str = ""


class Situation(Struct, frozen=True, kw_only=True):
    """The machine, and how the model runs on it under its own settings."""

    cores: int
    on_gpu: bool
    #: How many workers the memory holds.
    room_for_workers: int
    #: 0 when batching is off, by the probe or by the user.
    batch_size: int


class Outcome(Struct, frozen=True):
    changes: dict[str, Any]
    #: Candidates that the time did not allow for.
    untried: int
    #: Those that did better once, with no time left to repeat it.
    unconfirmed: list[dict[str, Any]] = []


class Laboratory(Protocol):
    def affords(self, trials: int, for_other_settings: bool) -> bool:
        """Whether there is time for these, and then to measure the winner, which takes longer if it is not the own."""

    def trial(self, changes: Changes) -> Trial: ...


def candidates(spec: ModelSpec, situation: Situation, target_ms: float) -> list[dict[str, Any]]:
    """The likeliest gains first. None of them turns batching on."""
    layouts = list(_layouts(spec, situation))
    batches: list[dict[str, Any]] = []
    if situation.batch_size:
        delay_ms = 0 if spec.settings.max_batch_delay_ms else round(min(2, target_ms / 10), 3)
        batches = [{"batchSize": size} for size in (128, 8, 32) if size != situation.batch_size]
        batches.insert(2 if delay_ms else 0, {"maxBatchDelay": delay_ms})
    ordered = [*layouts[:1], *batches[:1], *layouts[1:2], *batches[1:], *layouts[2:]]
    if spec.backend == "python":
        # Its threads are its own affair, and its config caps its batches.
        usable = [changes for changes in ordered if "intraOpThreads" not in changes]
        ordered = [changes for changes in usable if changes.get("batchSize", 0) <= situation.batch_size]
    return [changes for changes in ordered if _is_valid(spec, changes)]


def _layouts(spec: ModelSpec, situation: Situation) -> Iterator[dict[str, Any]]:
    """Ways to share the cores among workers and threads."""
    settings, cores = spec.settings, situation.cores
    workers_now = max(1, settings.min_workers)
    seen = {(workers_now, settings.intra_op_threads or max(1, cores // settings.worker_limit))}
    if situation.on_gpu:
        wanted = [(workers, 0) for workers in (2, 1) if workers != workers_now]
    else:
        # With a core left over for the front, a worker's threads may spin.
        wanted = [(2, 0), (1, cores - 1), (1, 0), (4, 0), (1, 1), (_MOST_WORKERS, 0)]
    for workers, threads in wanted:
        # A model that loads on demand stays so.
        most = min(situation.room_for_workers, 2 if situation.on_gpu else cores) if settings.min_workers else 1
        limit = max(workers, settings.max_workers or 0)
        share = max(1, cores // limit)
        if workers > most or (workers, threads or share) in seen:
            continue
        seen.add((workers, threads or share))
        changes: dict[str, Any] = {}
        if workers != workers_now:
            changes["minWorkers"] = workers
        if settings.max_workers and limit > settings.max_workers:
            changes["maxWorkers"] = limit
        if not situation.on_gpu and (threads or share) != (settings.intra_op_threads or share):
            changes["intraOpThreads"] = threads or share
        yield changes


def _is_valid(spec: ModelSpec, changes: Changes) -> bool:
    try:
        with_overrides(spec, changes)
    except BadRequest:
        return False
    return True


def without_batching(spec: ModelSpec) -> dict[str, Any]:
    """A value of None removes the key."""
    values = msgspec.to_builtins(spec.settings)
    return {"batchSize": 0} | {key: None for key in BATCH_KEYS if values[key]}


def best_of(points: Sequence[Point], target_ms: float) -> Point:
    """The most throughput within the target, or else the nearest miss."""
    if meeting := [point for point in points if point.meets(target_ms)]:
        return max(meeting, key=lambda point: point.replies_per_s)
    return min(points, key=lambda point: (bool(point.errors), point.p99_ms or float("inf")))


def highest_held(curve: Sequence[Point], scheduled: Sequence[Point], target_ms: float) -> float | None:
    """The highest fixed rate on target whose queue was not growing, which a short run can hide under a lax target."""
    usual_s = (best_of(curve, target_ms).p99_ms or 0) / 1e3
    rates = []
    for point in scheduled:
        if point.meets(target_ms) and point.offered_per_s:
            sending_s, answering_s = point.replies / point.offered_per_s, point.replies / point.replies_per_s
            if answering_s <= _KEEPING_UP * sending_s + usual_s:
                rates.append(point.offered_per_s)
    return max(rates, default=None)


def beats(one: Point | None, other: Point | None, target_ms: float) -> bool:
    """Whether `one` is better by more than noise."""
    if one is None or one.errors or one.p99_ms is None:
        return False
    if other is None or other.errors or other.p99_ms is None:
        return True
    if other.meets(target_ms):
        return one.meets(target_ms) and one.replies_per_s > NOISE * other.replies_per_s
    return one.p99_ms * NOISE < other.p99_ms


def search(laboratory: Laboratory, own: Trial, steps: Sequence[Changes], target_ms: float) -> Outcome:
    """Lays each step over the best settings so far. Each must earn its place, so none rides on another's gain."""
    leader, untried, unconfirmed = [own], len(steps), []
    for step in steps:
        if not laboratory.affords(1, leader[0].changes != own.changes):
            break
        untried -= 1
        replaced = _LAYOUT_KEYS if _LAYOUT_KEYS & step.keys() else set()
        changes = {key: value for key, value in leader[0].changes.items() if key not in replaced} | dict(step)
        first = laboratory.trial(changes)
        if not all(beats(first.best, other.best, target_ms) for other in leader):
            continue
        if laboratory.affords(CONFIRMING_TRIALS, True):
            leader = _contest(laboratory, leader, first, target_ms)
        else:
            unconfirmed.append(changes)
    return Outcome(leader[0].changes, untried, unconfirmed)


def _contest(laboratory: Laboratory, leader: list[Trial], first: Trial, target_ms: float) -> list[Trial]:
    """The runs of the winner. They take turns, and every run of the challenger must beat every run of the leader."""
    leader, challenger = list(leader), [first]
    for runs in (challenger, leader, challenger):
        runs.append(laboratory.trial(runs[0].changes))
        if not all(beats(one.best, other.best, target_ms) for one in challenger for other in leader):
            return leader
    return challenger
