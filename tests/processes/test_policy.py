import os
import signal
from types import SimpleNamespace

import pytest
from msgspec import structs

from edge._native.state_table import ROW_BYTES, Row
from edge.ipc.slot import create_memory
from edge.processes.policy import Vitals, describe_exit, reason_to_kill, restart_delay_s
from edge.processes.states import BUSY, DRAINING, FAILED, READY, STARTING, STOPPED, can_infer, change_state, is_active

TICK = 1e-6
IDLE = Vitals(READY, started=100, heartbeat=0, working_since=0, startup_timeout_s=30, response_timeout_s=2)


def cause(now, **changes):
    death = reason_to_kill(structs.replace(IDLE, **{"heartbeat": now} | changes), now)
    return death and death.cause


@pytest.mark.parametrize(
    ("changes", "due", "expected"),
    [
        ({"state": STARTING}, 130, "startup_timeout"),
        ({"state": STARTING, "heartbeat": 0}, 130, "startup_timeout"),
        ({"state": STARTING, "heartbeat": 101}, 106, "frozen"),
        ({"heartbeat": 200}, 205, "frozen"),
        ({"state": BUSY, "working_since": 200}, 202, "hang"),
        ({"state": DRAINING, "working_since": 200}, 202, "hang"),
        ({"state": BUSY, "working_since": 200, "heartbeat": 200}, 202, "frozen"),
    ],
)
def test_a_process_is_killed_when_its_time_is_up_and_not_before(changes, due, expected):
    assert cause(due - TICK, **changes) is None
    assert cause(due, **changes) == expected


def test_an_idle_process_with_a_heartbeat_is_never_killed():
    assert cause(1e9) is None


def test_the_first_restart_is_immediate_and_later_ones_back_off_to_ten_seconds_for_ever():
    assert [restart_delay_s(count) for count in range(1, 11)] == [0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10]
    assert restart_delay_s(10**9) == 10


def test_an_exit_is_described_by_its_code_or_signal():
    assert describe_exit(0) == "exited with code 0"
    assert describe_exit(-signal.SIGABRT) == "was killed by SIGABRT"
    assert describe_exit(-signal.SIGRTMIN - 1) == f"was killed by signal {signal.SIGRTMIN + 1}"
    assert "out of memory" in describe_exit(-signal.SIGKILL)


@pytest.mark.parametrize("state", [STOPPED, STARTING, READY, BUSY, DRAINING, FAILED])
def test_only_a_loaded_worker_that_was_heard_lately_can_infer(state):
    row = SimpleNamespace(state=state, heartbeat=100, has_died=False)
    assert can_infer(row, 102 - TICK) == (state in (READY, BUSY))
    assert not can_infer(row, 102)
    row.has_died = True
    assert not can_infer(row, 100)


@pytest.mark.parametrize("state", [STOPPED, STARTING, READY, BUSY, FAILED])
def test_a_recovering_worker_is_active_until_its_window_ends_and_then_only_while_loaded(state):
    row = SimpleNamespace(state=state, recovering_since=100)
    assert is_active(row, 400 - TICK, max_retry_s=300)
    assert is_active(row, 400, max_retry_s=300) == (state in (READY, BUSY))


def test_a_first_start_is_active_however_long_it_takes():
    assert is_active(SimpleNamespace(state=STARTING, recovering_since=0), 1e9, max_retry_s=0)


def test_a_state_changes_only_along_the_machine():
    table = create_memory("test", ROW_BYTES)
    row = Row(table, 0)
    os.close(table)
    for state in (STARTING, FAILED, STARTING, READY, BUSY, READY, BUSY, DRAINING, STOPPED):
        change_state(row, state)
    for before, after in [(STOPPED, READY), (STARTING, BUSY), (BUSY, BUSY), (DRAINING, READY), (READY, FAILED)]:
        row.state = before
        with pytest.raises(RuntimeError, match="cannot go from"):
            change_state(row, after)
        assert row.state == before
