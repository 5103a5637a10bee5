"""What the state table says about a worker's health, as pure functions."""

from edge._native.state_table import Row
from edge.processes.states import BUSY, NAMES, READY

#: Sooner than a frozen worker is killed, because taking traffic away is cheaper than a restart.
SILENT_S = 2.0


def can_infer(row: Row, now: float) -> bool:
    return row.state in (READY, BUSY) and not row.has_died and now - row.heartbeat < SILENT_S


def why_cannot_infer(row: Row) -> str:
    if row.state in (READY, BUSY):
        return "dying" if row.has_died else "frozen"
    return NAMES[row.state]


def is_active(row: Row, now: float, max_retry_s: float) -> bool:
    """Whether `/ping` counts this worker: loaded, on its first start, or within its time to recover."""
    if row.state in (READY, BUSY) or not row.recovering_since:
        return True
    return now - row.recovering_since < max_retry_s
