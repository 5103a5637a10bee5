"""The states of a supervised process, and the one function that changes them."""

from typing import Final

from edge._native.state_table import Row

STOPPED: Final = 0
STARTING: Final = 1
READY: Final = 2
BUSY: Final = 3
DRAINING: Final = 4
#: Stopped, after a start that did not reach READY.
FAILED: Final = 5

NAMES: Final = ("stopped", "starting", "ready", "busy", "draining", "failed")
_NEXT: Final = {
    STOPPED: {STARTING},
    STARTING: {READY, FAILED, STOPPED},
    READY: {BUSY, DRAINING, STOPPED},
    BUSY: {READY, DRAINING, STOPPED},
    DRAINING: {STOPPED},
    FAILED: {STARTING, STOPPED},
}


def change_state(row: Row, state: int) -> None:
    if state not in _NEXT[row.state]:
        raise RuntimeError(f"a process cannot go from {NAMES[row.state]} to {NAMES[state]}")
    row.state = state
