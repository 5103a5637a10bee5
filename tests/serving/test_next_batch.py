"""Under a backlog a quick worker holds its next batch early. That batch must not suffer for the one before it."""

import pytest

from tests.support.puppets import Puppet
from tests.support.scrape import metric
from tests.support.server import Server


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    puppet = Puppet(repository, batchSize=1)
    with Server(repository, "--no-allow-grpc") as puppet.server:
        yield puppet


def behind(puppet, first, second, **fields):
    """Queues quick requests and then these two, so that the second is handed over while the first runs."""
    blocker = puppet.occupy()
    quick = [puppet.send("quick") for _ in range(3)]
    calls = puppet.send(first), puppet.send(second, **fields)
    puppet.release(blocker)
    assert [call.reply().status for call in quick] == [200] * 3
    return calls


def test_behind_a_long_run_it_still_expires_and_never_runs(puppet):
    long, expiring = behind(puppet, "wait one", "expires", parameters={"timeout": 1_500_000})
    assert expiring.reply().status == 503
    puppet.set("one")
    assert long.reply().status == puppet.ask("after").status == 200
    assert puppet.runs_of("expires") == []


def test_behind_a_long_run_it_goes_back_to_the_queue_and_runs_once(puppet):
    long, patient = behind(puppet, "wait two", "patient")
    puppet.server.wait_until(lambda: puppet.runs_of("wait two"))
    puppet.server.wait_until(lambda: metric(puppet.server, "nv_inference_pending_request_count", model="puppet") == 1)
    puppet.set("two")
    assert (long.reply().status, patient.reply()[:2]) == (200, (200, ["patient"]))
    assert len(puppet.runs_of("patient")) == 1


def test_behind_a_crash_it_is_not_blamed(puppet):
    culprit, innocent = behind(puppet, "segfault", "innocent")
    assert (culprit.reply().status, innocent.reply()[:2]) == (500, (200, ["innocent"]))
    assert len(puppet.runs_of("innocent")) == 1
