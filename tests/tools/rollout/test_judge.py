import pytest

from edge.tools.rollout.judge import Bounds, Tally, fault

BOUNDS = Bounds(min_calls=100, max_errors_percent=1, max_differing_percent=2, max_slowdown=2, latency_slack_ms=5)
QUICK, SLOW, SLOPPY = Tally(1000, 0, 0, 1.0), Tally(1000, 0, 0, 1000.0), Tally(800, 200, 0, 0.8)


@pytest.mark.parametrize(
    ("new", "old", "silent_s", "fragment"),
    [
        (Tally(0, 1), QUICK, 0, ""),
        (Tally(0, 2), QUICK, 0, "2 of 2 calls failed"),
        (Tally(990, 10), QUICK, 0, ""),
        (Tally(70, 30), SLOPPY, 0, ""),
        (Tally(60, 40), SLOPPY, 0, "against 20.0% before"),
        (Tally(3, 0, 2), QUICK, 0, ""),
        (Tally(3, 0, 3), QUICK, 0, "3 of 3 answers differ"),
        (Tally(100, 0, 0, 0.59), QUICK, 0, ""),
        (Tally(100, 0, 0, 0.61), QUICK, 0, "slow: 6.1 ms a call, against 1.0 ms"),
        (Tally(1, 0, 0, 0.5), QUICK, 0, ""),
        (Tally(2, 0, 0, 1.0), QUICK, 0, "slow"),
        (Tally(100, 0, 0, 199), SLOW, 19, ""),
        (Tally(100, 0, 0, 201), SLOW, 0, "slow"),
        (Tally(), QUICK, 6, "stuck"),
        (Tally(100, 0, 0, 99), Tally(), 99, ""),
    ],
)
def test_a_fault_is_named_as_soon_as_it_is_certain_and_no_sooner(new, old, silent_s, fragment):
    found = fault(new, old, silent_s, BOUNDS)
    assert fragment in found and bool(found) == bool(fragment)
