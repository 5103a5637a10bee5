import pytest

from edge.ipc.polling import front_polls, rest_s, worker_polls

EAGER = {"cores": 2, "is_lone": True, "last_gap_s": 0.0001, "now": 10.0, "rests_until": 9.0}


def test_a_worker_polls_for_a_caller_that_asks_again_at_once():
    assert worker_polls(**EAGER)


@pytest.mark.parametrize("change", [{"cores": 1}, {"is_lone": False}, {"last_gap_s": 0.002}, {"rests_until": 11.0}])
def test_a_worker_sleeps_on_one_core_under_load_after_a_gap_and_while_it_rests(change):
    assert not worker_polls(**EAGER | change)


@pytest.mark.parametrize(("polled_s", "expected_s"), [(0.00001, 0), (0.0006, 0), (0.003, 0.3), (3600, 5)])
def test_a_poll_that_lost_its_core_is_followed_by_a_rest(polled_s, expected_s):
    assert rest_s(polled_s) == pytest.approx(expected_s)


def test_the_front_polls_only_for_a_lone_quick_run_on_another_core():
    assert front_polls(True, 0.00002, True)
    assert not front_polls(False, 0.00002, True)
    assert not front_polls(True, 0.001, True)
    assert not front_polls(True, 0.00002, False)
