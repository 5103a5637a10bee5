"""The memory budget's policies, with a made-up clock and workers that have no processes."""

from types import SimpleNamespace

import pytest

from edge._native.account import Charge
from edge._native.state_table import ROW_BYTES, Row
from edge.core.errors import TooLarge, Unavailable
from edge.core.spec import ModelSettings, ModelSpec
from edge.ipc.slot import Slot, create_memory
from edge.serving.memory import MemoryBudget
from edge.serving.memory.ledger import Claim, Footprint
from edge.serving.memory.loads import LONGEST_WAIT_S, PATIENCE_S
from edge.serving.memory.runs import IDLE_S

MIB = 1 << 20
TABLE = create_memory("table", 8 * ROW_BYTES)


class Box:
    def __init__(self):
        self.budget, self._rows = MemoryBudget(1024 * MIB), iter(range(8))
        self.account, self.loads, self.runs = self.budget.account, self.budget.loads, self.budget.runs
        self.review(0)

    def review(self, now):
        self.budget.review(45 * MIB, 0, now)

    def claim(self, file_mib=0, **settings):
        spec = ModelSpec(name="m", version="1", path="", size_bytes=file_mib * MIB, settings=ModelSettings(**settings))
        row = Row(TABLE, next(self._rows))
        row.clear_child()
        return Claim(Footprint(spec), row)

    def loaded(self, mib, **settings):
        claim = self.claim(**settings)
        assert self.loads.may_begin(claim, 0) and not self.loads.begin(claim)
        assert not self.loads.end(claim, SimpleNamespace(private_bytes=mib * MIB, mapped_bytes=0))
        claim.slots = SimpleNamespace(input_bytes=0, held=[], output_bytes=lambda: 0, trim=lambda: None)
        return claim


@pytest.fixture
def box():
    return Box()


def test_a_charge_counts_while_it_lives_and_large_ones_leave_a_reserve(box):
    large, small = Charge(box.account), Charge(box.account)
    with pytest.raises(TooLarge, match="--memory-limit"):
        large.take(900 * MIB, "it")
    large.take(box.account.free_bytes(), "it")
    with pytest.raises(Unavailable, match="--memory-limit"):
        small.take(MIB, "it")
    small.take(60_000, "it")
    del large
    assert box.account.held_bytes == 60_000


def test_shares_and_loans_never_promise_more_than_is_spare_and_go_back_when_idle(box):
    claims = [box.loaded(20) for _ in range(6)]
    for claim in claims:
        claim.used_at = 1
        box.runs.wake(claim)
        assert claim.row.allowance_bytes > MIB and box.account.free_bytes() >= 0
    share_bytes = claims[0].row.applied_bytes = claims[0].row.allowance_bytes
    assert box.runs.lend(claims[0], 0, 0, 1) and claims[0].row.allowance_bytes > share_bytes + 16 * MIB
    assert box.account.free_bytes() >= 0
    box.review(1 + IDLE_S)
    assert box.budget.ledger.snapshot().run_bytes == 0


def test_memory_limit_mb_bounds_a_loan_with_the_model_included(box):
    claim = box.loaded(100, memory_limit_mb=200)
    box.runs.wake(claim)
    assert 0 < claim.row.allowance_bytes <= 100 * MIB and not box.runs.lend(claim, 101 * MIB, 0, 0)
    error = box.runs.refusal(claim, 101 * MIB, "")
    assert type(error) is TooLarge and "memoryLimitMB (200)" in str(error)


def test_a_load_that_waits_for_requests_keeps_new_ones_out_and_gives_up_in_the_end(box):
    held, claim = Charge(box.account), box.claim(200)
    held.set(box.account.free_bytes() - 100 * MIB)
    assert not box.loads.may_begin(claim, 0) and box.account.has_room(50 * MIB)
    box.review(PATIENCE_S)
    assert not box.account.has_room(50 * MIB) and box.account.has_room(1000)
    assert box.loads.may_begin(claim, LONGEST_WAIT_S) and "100 MiB of --memory-limit" in box.loads.begin(claim)


def test_a_restart_keeps_its_room_and_does_not_queue_behind_a_load(box):
    restarting, held = box.loaded(300), Charge(box.account)
    box.loads.stopped(restarting)
    held.set(box.account.free_bytes() - 100 * MIB)
    assert not box.loads.may_begin(box.claim(100), 0)
    assert box.loads.may_begin(restarting, 0)


def test_only_models_that_load_on_demand_are_counted_on_to_make_room(box):
    other = box.loaded(500)
    assert "not enough memory" in box.loads.begin(box.claim(400))
    other.footprint.is_on_demand = True
    assert not box.loads.may_begin(box.claim(400), 0) and 0 < box.loads.missing_bytes() <= 500 * MIB


def test_a_model_is_refused_that_would_leave_another_too_little_to_recover(box):
    first, second = box.loaded(100), box.claim()
    first.footprint.name, first.footprint.passing_bytes = "other", 300 * MIB
    assert not box.loads.begin(second)
    reason = box.loads.end(second, SimpleNamespace(private_bytes=450 * MIB, mapped_bytes=0))
    assert "needs 300 MiB more to load again" in reason


def test_slow_loads_give_back_the_room_that_they_do_not_use(box):
    for _ in range(6):
        assert not box.loads.begin(box.claim())
    assert not box.account.has_room(50 * MIB)
    box.review(1)
    assert box.account.has_room(500 * MIB)


def test_two_runs_that_fit_together_both_get_a_loan(box):
    claims = [box.loaded(10), box.loaded(10)]
    for claim in claims:
        box.runs.wake(claim)
        claim.row.applied_bytes = claim.row.allowance_bytes
    assert all(box.runs.lend(claim, 0, 0, 0) for claim in claims)
    assert all(claim.row.allowance_bytes > 300 * MIB for claim in claims)


def test_emptying_a_slot_spares_its_page_locked_start():
    slot = Slot()
    slot.writable(8 * MIB)[: 8 * MIB] = b"\1" * (8 * MIB)
    slot.empty(2 * MIB)
    assert slot.filled_bytes() == 2 * MIB and bytes(slot.view[: 2 * MIB]) == b"\1" * (2 * MIB)
    slot.close()
