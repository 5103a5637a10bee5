import pytest

from edge.ipc.polling import front_polls, rest_after, worker_polls

EAGER = {"cores": 2, "is_lone": True, "last_gap_s": 0.0001, "now": 10.0, "rests_until": 9.0}


def test_a_worker_polls_for_a_caller_that_asks_again_at_once():
    assert worker_polls(**EAGER)


@pytest.mark.parametrize("change", [{"cores": 1}, {"is_lone": False}, {"last_gap_s": 0.002}, {"rests_until": 11.0}])
def test_a_worker_sleeps_on_one_core_under_load_after_a_gap_and_while_it_rests(change):
    assert not worker_polls(**EAGER | change)


def test_only_polls_that_keep_losing_their_core_are_followed_by_a_rest():
    assert rest_after(10, 10.0006, rests_until=9.999) == 9.999
    assert rest_after(10, 10.003, rests_until=9) == 10.003
    assert rest_after(10, 10.003, rests_until=9.999) == pytest.approx(10.303)
    assert rest_after(10, 3600, rests_until=9) == 3605


def test_the_front_polls_only_for_a_lone_quick_run_on_another_core():
    assert front_polls(True, 0.00002, True)
    assert not front_polls(False, 0.00002, True)
    assert not front_polls(True, 0.001, True)
    assert not front_polls(True, 0.00002, False)
