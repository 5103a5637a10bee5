"""What a reader must know before trusting the figures."""

from collections import Counter
from collections.abc import Iterator, Sequence

from edge.tools.tune.load import Point
from edge.tools.tune.result import Note
from edge.tools.tune.search import Trial, best_of, highest_held

_REPLIES_FOR_P99 = 100
_UNSTEADY = 1.3


def caveats(
    curve: Sequence[Point], scheduled: Sequence[Point], trials: Sequence[Trial], errors: Counter[str], target_ms: float
) -> Iterator[Note]:
    best = best_of(curve, target_ms)
    if not any(point.meets(target_ms) for point in (*curve, *scheduled)):
        nearest = best_of([*curve, *scheduled], target_ms)
        detail = "every level had errors" if nearest.errors else f"the nearest was {nearest.p99_ms:g} ms"
        how = " reliably" * any(trial.best.meets(target_ms) for trial in trials if trial.best)
        yield Note("target_missed", f"No setting was found to meet a p99 of {target_ms:g} ms{how}: {detail}.")
    elif not highest_held(curve, scheduled, target_ms):
        yield Note("target_missed", "The target was met in a closed loop, but held at none of the fixed rates.")
    if errors:
        counts = ", ".join(f"{count} x {status}" for status, count in errors.most_common())
        yield Note("errors", f"Some replies were errors ({counts}). A level with errors never meets the target.")
    if any(point.generator_limited for point in (*curve, *scheduled)):
        text = "The load generator was the limit at the levels marked so. There the server can do better than is shown"
        unseen = ", and better settings may have gone unnoticed" * best.generator_limited
        yield Note("generator_limited", f"{text}{unseen}.")
    if 0 < best.replies < _REPLIES_FOR_P99:
        text = f"The best level had only {best.replies} replies, so its p99 is the slowest one; raise --budget-secs."
        yield Note("few_replies", text)
    runs = [(trial.changes, trial.best.replies_per_s) for trial in trials if trial.best and trial.best.meets(target_ms)]
    ratio = max((one / other for changes, one in runs for same, other in runs if same == changes), default=1)
    if ratio > _UNSTEADY:
        yield Note("unsteady", f"Runs with the same settings differed by {ratio:.1f} times. Is the machine busy?")
