"""Under a backlog a quick worker holds its next batch early. That batch must not suffer for the one before it."""

from itertools import count

import pytest

from tests.support.puppets import Puppet
from tests.support.scrape import metric
from tests.support.server import Server


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    puppet = Puppet(repository, batchSize=1)
    with Server(repository, "--no-allow-grpc", "--log-level", "debug") as puppet.server:
        yield puppet


def behind(puppet, first, second, **fields):
    """Queues quick requests and then these two, so that the second is handed over while the first runs."""
    blocker = puppet.occupy()
    quick = puppet.send("quick")
    calls = puppet.send(first), puppet.send(second, **fields)
    puppet.release(blocker)
    assert quick.reply().status == 200
    return calls


def until_prefetched(puppet, scenario):
    """Only a run that was quick earns a prefetch, so on a busy machine a scenario may take several tries."""
    numbers, before = count(), puppet.server.log.count("prefetched batch goes back")

    def was_taken_back():
        scenario(f"{scenario.__name__}-{next(numbers)}")
        return puppet.server.log.count("prefetched batch goes back") > before

    puppet.server.wait_until(was_taken_back, "a batch to be prefetched and taken back")


def test_behind_a_long_run_it_still_expires_and_never_runs(puppet):
    def expires(name):
        long, expiring = behind(puppet, f"wait {name}", name, parameters={"timeout": 1_000_000})
        assert expiring.reply().status == 503
        puppet.set(name)
        assert long.reply().status == puppet.ask("after").status == 200
        assert puppet.runs_of(name) == []

    until_prefetched(puppet, expires)


def test_behind_a_long_run_it_goes_back_to_the_queue_and_runs_once(puppet):
    def waits(name):
        server = puppet.server
        long, patient = behind(puppet, f"wait {name}", name)
        server.wait_until(lambda: puppet.runs_of(f"wait {name}"))
        server.wait_until(lambda: metric(server, "nv_inference_pending_request_count", model="puppet") == 1)
        puppet.set(name)
        assert (long.reply().status, patient.reply()[:2]) == (200, (200, [name]))
        assert len(puppet.runs_of(name)) == 1

    until_prefetched(puppet, waits)


def test_behind_a_crash_it_is_not_blamed(puppet):
    def crashes(name):
        culprit, innocent = behind(puppet, f"segfault {name}", name)
        assert (culprit.reply().status, innocent.reply()[:2]) == (500, (200, [name]))
        assert len(puppet.runs_of(name)) == 1

    until_prefetched(puppet, crashes)
