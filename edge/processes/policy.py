"""When to kill a supervised process and when to start it again, as pure functions."""

import signal
from typing import Literal

from msgspec import Struct

from edge.processes.states import STARTING

Cause = Literal["crash", "hang", "frozen", "startup_timeout", "load_failed", "device_error", "memory"]

#: A process sends four heartbeats a second. After this long with none, it counts as frozen.
FROZEN_S = 5.0
# When a short `responseTimeout` runs out first, this much silence puts the fault on the process, not on its work.
_MISSED_BEATS_S = 1.0
MAX_RESTART_DELAY_S = 10.0


class Death(Struct, frozen=True):
    cause: Cause
    #: For people: "was killed by SIGSEGV".
    detail: str


class Vitals(Struct, frozen=True):
    state: int
    started: float
    #: 0 before the first beat.
    heartbeat: float
    #: When it was given the work that it has not finished; 0 without any.
    working_since: float
    startup_timeout_s: float
    response_timeout_s: float


def reason_to_kill(process: Vitals, now: float) -> Death | None:
    if process.state == STARTING and now - process.started >= process.startup_timeout_s:
        return Death("startup_timeout", f"did not load within startupTimeout ({process.startup_timeout_s:g} s)")
    silent_s = now - process.heartbeat if process.heartbeat else 0
    if silent_s >= FROZEN_S:
        return Death("frozen", f"was frozen for {FROZEN_S:g} s")
    if process.working_since and now - process.working_since >= process.response_timeout_s:
        if silent_s >= _MISSED_BEATS_S:
            return Death("frozen", f"was frozen past responseTimeout ({process.response_timeout_s:g} s)")
        return Death("hang", f"did not answer within responseTimeout ({process.response_timeout_s:g} s)")
    return None


def restart_delay_s(failures_in_a_row: int) -> float:
    """Nothing after the first failure, then 0.1 s, doubling up to the cap. There is no last try."""
    if failures_in_a_row <= 1:
        return 0.0
    return min(MAX_RESTART_DELAY_S, 0.1 * 2.0 ** min(failures_in_a_row - 2, 10))


def death_of(outcome: int | OSError) -> Death:
    """From a process's return code, or from the error that kept it from starting."""
    if isinstance(outcome, OSError):
        return Death("load_failed", f"could not be started: {outcome.strerror}")
    return Death("crash", describe_exit(outcome))


def describe_exit(return_code: int) -> str:
    if return_code >= 0:
        return f"exited with code {return_code}"
    if return_code == -signal.SIGKILL:
        return "was killed by SIGKILL (if nobody sent it, the box or container ran out of memory)"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-return_code, f'signal {-return_code}')}"
