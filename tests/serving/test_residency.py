"""The residency policy, with a made-up clock and pools that have no processes."""

from types import SimpleNamespace

from edge.core.spec import ModelSettings, ModelSpec
from edge.serving.memory import MemoryBudget
from edge.serving.memory.ledger import Footprint
from edge.serving.residency import RETRY_EVICTION_S, RETRY_LOAD_S, STANDING_QUEUE_S, TURN_S, Residency

ROOMY = MemoryBudget(1 << 40).loads
NOW = 4


class FakePool:
    label, load_error, closed, awaited_by, called_at = "fake", "", False, 0, float("inf")

    def __init__(self, workers=0, queued=0, last_used=0, **settings):
        self.spec = ModelSpec(name="m", version="1", path="", settings=ModelSettings(**settings))
        self.dispatcher = SimpleNamespace(free=[], last_used=last_used, batcher=SimpleNamespace(waiting=queued))
        self.footprint = Footprint(self.spec)
        self.exiting, self.is_loading = [], False
        self.resize(workers)

    def leaving(self):
        return self.exiting

    def resting_bytes(self):
        return 100 * len(self.workers)

    def has_work(self):
        return self.dispatcher.batcher.waiting > 0

    def has_called_since(self, when):
        return self.called_at <= when

    def loaded_workers(self):
        return 0 if self.is_loading else len(self.workers)

    def resize(self, count):
        self.workers = [SimpleNamespace(idle_since=0, working_since=0) for _ in range(count)]


def counts_at(times, pool, residency=None, others=()):
    residency, counts = residency or Residency(0, ROOMY, lambda _: None), []
    for now in times:
        residency.review([pool, *others], now)
        residency.make_room(now)
        counts.append(len(pool.workers))
    return counts


def test_each_second_of_a_standing_queue_adds_one_worker_up_to_the_limit():
    pool = FakePool(workers=1, queued=5, max_workers=3)
    assert counts_at([0, STANDING_QUEUE_S - 1e-6, STANDING_QUEUE_S, 10, 11, 20, 30], pool) == [1, 1, 2, 2, 3, 3, 3]


def test_a_queue_behind_a_loading_worker_adds_none():
    pool = FakePool(workers=1, queued=5, max_workers=3)
    pool.is_loading = True
    assert counts_at([0, 100], pool) == [1, 1]


def test_idle_workers_go_one_at_a_time_down_to_the_minimum():
    pool = FakePool(workers=3, max_workers=3, idle_timeout_s=60)
    assert counts_at([60 - 1e-6, 60, 61, 62], pool) == [3, 2, 1, 1]


def test_the_least_recently_used_idle_model_makes_room_once_its_process_is_gone():
    wakes = []
    residency = Residency(3, ROOMY, wakes.append)
    busy, old, recent = (FakePool(1, queued=used == 1, last_used=used, min_workers=0) for used in (1, 2, 3))
    new = FakePool(queued=1, min_workers=0)
    residency.review([busy, old, recent], 4)
    residency.demand(new)
    assert wakes == [0]
    old.exiting = ["its process"]
    for _ in range(2):
        residency.make_room(NOW)
        assert [len(pool.workers) for pool in (busy, old, recent, new)] == [1, 0, 1, 0]
    old.exiting = []
    residency.make_room(NOW)
    assert (len(new.workers), len(wakes)) == (1, 3)


def test_one_more_model_is_let_in_while_all_that_are_loaded_wait_for_their_calls():
    residency, caller = Residency(1, ROOMY, lambda _: None), FakePool(1, queued=1, min_workers=0)
    caller.called_at, caller.exiting = 0, ["a process that waits"]
    callee, other = FakePool(queued=1, min_workers=0), FakePool(queued=1, min_workers=0)
    assert counts_at([0, TURN_S - 1e-6, TURN_S, TURN_S + 1], callee, residency, [caller, other]) == [0, 0, 1, 1]
    assert not other.workers


def broken(residency):
    pool = FakePool(workers=1, min_workers=0)
    pool.load_error = "bad file"
    residency.load_failed(pool, 0)
    return pool


def test_a_failed_load_is_tried_again_after_as_long_as_it_has_been_failing():
    residency = Residency(0, ROOMY, lambda _: None)
    pool = broken(residency)
    assert counts_at([0, RETRY_LOAD_S - 1e-6, RETRY_LOAD_S], pool, residency) == [0, 0, 1]
    residency.load_failed(pool, 4)
    assert counts_at([7.9, 8], pool, residency) == [0, 1]


def test_a_failed_load_waits_much_longer_before_it_evicts():
    residency, healthy = Residency(1, ROOMY, lambda _: None), FakePool(workers=1, min_workers=0)
    pool = broken(residency)
    assert counts_at([0, RETRY_EVICTION_S - 1], pool, residency, [healthy]) == [0, 0]
    assert healthy.workers
    assert counts_at([RETRY_EVICTION_S] * 2, pool, residency, [healthy]) == [0, 1]
    assert not healthy.workers


def test_a_model_that_is_never_idle_gives_way_after_its_turn_and_then_waits_for_its_next():
    residency = Residency(1, ROOMY, lambda _: None)
    busy, waiting = FakePool(1, queued=1, min_workers=0), FakePool(queued=1, min_workers=0)
    assert counts_at([0, TURN_S - 1e-6, TURN_S, TURN_S + 1], busy, residency, [waiting]) == [1, 1, 0, 0]
    assert len(waiting.workers) == 1
    assert counts_at([10, 20, 21], busy, residency, [waiting]) == [0, 0, 1]
