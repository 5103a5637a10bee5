"""The states of a supervised process, the one function that changes them, and what they say of its health."""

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
#: A process with no heartbeat for this long gets no traffic. It is killed only later, since a restart costs more.
SILENT_S = 2.0


def change_state(row: Row, state: int) -> None:
    if state not in _NEXT[row.state]:
        raise RuntimeError(f"a process cannot go from {NAMES[row.state]} to {NAMES[state]}")
    row.state = state


def can_infer(row: Row, now: float) -> bool:
    return row.state in (READY, BUSY) and not row.has_died and now - row.heartbeat < SILENT_S


def why_cannot_infer(row: Row) -> str:
    if row.state in (READY, BUSY):
        return "dying" if row.has_died else "frozen"
    return NAMES[row.state]


def is_active(row: Row, now: float, max_retry_s: float) -> bool:
    """Whether `/ping` counts this worker: loaded, on its first start, or within its time to recover."""
    return row.state in (READY, BUSY) or not row.recovering_since or now - row.recovering_since < max_retry_s
