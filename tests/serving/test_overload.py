import pytest

from tests.support.puppets import Puppet, worker_of
from tests.support.server import Server

QUEUED_BYTES = 40_000


@pytest.fixture(scope="module", params=["--express", "--no-express"])
def puppets(request, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    puppets = [
        Puppet(repository, "short", jobQueueSize=3),
        Puppet(repository, "long"),
        Puppet(repository, "hasty", clientTimeoutInMills=300),
    ]
    with Server(repository, request.param, "--max-queued-requests", 6, "--max-queued-bytes", QUEUED_BYTES) as server:
        for puppet in puppets:
            puppet.server = server
        yield puppets


def assert_refused(reply):
    assert (reply.status, reply.retry_after) == (503, "1") and "maximum queue size" in reply.content


def assert_served(calls):
    assert [call.reply().status for call in calls] == [200] * len(calls)


def test_a_full_queue_refuses_the_excess_at_once_and_nothing_else(puppets):
    short, long, _ = puppets
    running = short.occupy()
    queued = [short.send("queued") for _ in range(3)]
    assert_refused(short.ask("excess"))
    assert long.ask("another model").status == 200 and short.server.is_ready()
    short.release(running)
    assert_served(queued)
    assert not short.runs_of("excess") and short.ask("afterwards").status == 200


def test_the_count_is_bounded_over_all_models_but_an_empty_queue_has_room(puppets):
    short, long, _ = puppets
    running = short.occupy(), long.occupy()
    queued = [long.send("queued") for _ in range(6)]
    assert_refused(long.ask("excess"))
    queued.append(short.send("first in its queue"))
    assert_refused(short.ask("second in its queue"))
    short.release(running[0])
    long.release(running[1])
    assert_served(queued)


def test_one_model_holds_at_most_half_of_the_bytes_and_all_together_the_whole(puppets):
    short, long, _ = puppets
    running = short.occupy(), long.occupy()
    queued = [long.send("a" * (QUEUED_BYTES * 3 // 10))]
    assert_refused(long.ask("b" * (QUEUED_BYTES * 3 // 10)))
    queued.append(long.send("small"))
    queued.append(short.send("c" * (QUEUED_BYTES * 7 // 10)))
    assert_refused(long.ask("small, but the server is full"))
    short.release(running[0])
    long.release(running[1])
    assert_served(queued)


def test_deadlines_fire_while_every_worker_is_busy(puppets):
    _, long, hasty = puppets
    running = long.occupy(), hasty.occupy()
    patient = long.send("patient")
    # The worker is released only after these answers, and a request cannot extend its model's limit.
    for reply in (long.ask("late", parameters={"timeout": 50_000}), hasty.ask("late", parameters={"timeout": 10**10})):
        assert (reply.status, reply.retry_after) == (503, "1") and "timeout expired" in reply.content
    long.release(running[0])
    hasty.release(running[1])
    assert patient.reply().status == 200
    assert not long.runs_of("late") and not hasty.runs_of("late")


def test_callers_that_left_cost_no_compute_no_place_and_no_worker(puppets):
    short = puppets[0]
    running = short.occupy()
    for call in [running, *(short.send("abandoned") for _ in range(3))]:
        call.leave()
    for _ in range(3):
        short.server.client.get("/v2/health/live")
    staying = [short.send("staying") for _ in range(3)]
    short.set(running.gate)
    assert_served(staying)
    assert not short.runs_of("abandoned")
    assert worker_of(short.server, "short") == running.pid
