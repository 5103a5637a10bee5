"""Whether what a version has done in one stage is within the bounds. It has no clock and no I/O."""

import math
import operator

from msgspec import Struct, structs

#: A version with work that answers nothing for this long is stuck, unless ten times its allowed latency is longer.
_STUCK_S = 5.0


class Bounds(Struct, frozen=True, kw_only=True):
    min_calls: int
    max_errors_percent: float
    max_differing_percent: float
    max_slowdown: float
    latency_slack_ms: float


class Tally(Struct, frozen=True):
    """One version's calls over some time."""

    answered: int = 0
    failed: int = 0
    #: Of those answered.
    differing: int = 0
    latency_s: float = 0.0
    #: Of those that differ.
    not_finite: int = 0

    def __sub__(self, earlier: "Tally") -> "Tally":
        return Tally(*map(operator.sub, structs.astuple(self), structs.astuple(earlier)))

    @property
    def calls(self) -> int:
        return self.answered + self.failed

    @property
    def mean_ms(self) -> float:
        return 1e3 * self.latency_s / self.answered if self.answered else 0.0


def fault(new: Tally, old: Tally, silent_s: float, bounds: Bounds) -> str:
    """Why to go back, or "". `silent_s` is how long the new version has had work and ended none.

    Before there are `min_calls`, it speaks only once no further calls up to that number could make up for these.
    """
    calls, answered = max(new.calls, bounds.min_calls), max(new.answered, bounds.min_calls)
    # Callers' own mistakes fail on both versions, and chance deals them out unevenly.
    usual = old.failed / old.calls if old.calls else 0.0
    chance = 3 * math.sqrt(calls * usual * (1 - usual))
    if new.failed > calls * (usual + bounds.max_errors_percent / 100) + chance:
        return f"{new.failed} of {new.calls} calls failed, against {usual:.1%} before (--max-errors)"
    # What may differ is a retrained model's opinion, and NaN is none.
    if new.not_finite and bounds.max_differing_percent < 100:
        return f"{new.not_finite} of {new.answered} answers are not finite"
    if 100 * new.differing > bounds.max_differing_percent * answered:
        return f"{new.differing} of {new.answered} answers differ (--max-differing, --tolerance)"
    allowed_ms = max(old.mean_ms * bounds.max_slowdown, old.mean_ms + bounds.latency_slack_ms)
    if old.answered and 1e3 * new.latency_s > allowed_ms * answered:
        return f"it is slow: {new.mean_ms:.1f} ms a call, against {old.mean_ms:.1f} ms (--max-slowdown)"
    if old.answered and silent_s > max(_STUCK_S, 10 * allowed_ms / 1e3):
        return f"it is stuck: it has had work for {silent_s:.0f} s, and has answered none"
    return ""
