"""gRPC callers that read nothing, or that send far more than it looks, against a server in 1 GiB."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest
from tritonclient.grpc import service_pb2

from bench.chaos import abuses, calls, models
from bench.chaos.calls import FILL_BYTES, SERVED, Call
from bench.chaos.grpc_caller import GrpcCaller
from bench.memory_cap import GIB, MIB
from tests.support.capped import CappedServer


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    models.add_model(repository, "fill", models.FILL)
    models.add_model(repository, "largest", models.LARGEST)
    return repository


@pytest.fixture(scope="module")
def shared(repository):
    with CappedServer(GIB, repository, "--http-idle-timeout-secs", 2) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    shared.check()


@pytest.fixture(scope="module")
def patient(repository):
    """No timeout makes room in this one."""
    with CappedServer(GIB, repository / "fill", "--http-idle-timeout-secs", 600) as server:
        yield server


def wait_until_idle(server):
    """Returns how many runs there have been."""

    def is_idle():
        status = server.status_of("fill")
        return not status["queued_requests"] and status["workers"][0]["state"] == "ready"

    server.wait_until(is_idle, "the intake to stop")
    return server.status_of("fill")["totals"]["runs"]


@pytest.mark.parametrize(("streams", "reply_bytes"), [(1, 16 * MIB), (53, 64 * 1024)])
def test_streams_that_read_nothing_are_ended_and_leave_their_room(server, streams, reply_bytes):
    runs = server.status_of("fill")["totals"]["runs"]
    endings = abuses.stall_streams(server.ports["grpc"], "fill", streams, reply_bytes)
    assert all(each.status == "DEADLINE_EXCEEDED" or each.is_memory_refusal for each in endings), endings
    # The outputs of all 300 requests of each would be about the limit, or far more.
    assert 0 < (server.status_of("fill")["totals"]["runs"] - runs) * reply_bytes < GIB * 3 // 4
    assert calls.ask_fill(server.http, "fill", 128 * MIB, is_binary=True) == SERVED
    assert not server.lost_workers("fill")


def test_many_stalled_streams_with_small_replies_are_counted(patient):
    with closing(GrpcCaller(patient.ports["grpc"])) as caller:
        for _ in range(64):
            caller.call("ModelStreamInfer", [abuses.fill_message("fill", 64 * 1024)] * 300)
            caller.ping()
            wait_until_idle(patient)
        assert calls.ask_fill(patient.http, "fill", 8) == SERVED
    patient.check()


def test_a_stream_that_is_not_read_is_taken_no_further_until_it_is(patient):
    # Each is of a size of its own, and together they are more than the limit.
    sizes, runs = [8 * MIB + 4 * number for number in range(140)], wait_until_idle(patient)
    with closing(GrpcCaller(patient.ports["grpc"])) as caller:
        call = caller.call("ModelStreamInfer", [abuses.fill_message("fill", size) for size in sizes])
        caller.ping()
        assert 0 < wait_until_idle(patient) - runs < len(sizes)
        assert calls.ask_fill(patient.http, "fill", 8) == SERVED
        caller.allow(call)
        for size in sizes:
            reply = service_pb2.ModelStreamInferResponse.FromString(caller.next_reply(call))
            assert not reply.error_message
            is_right = reply.infer_response.raw_output_contents[0] == FILL_BYTES * (size // 4)
            assert is_right
        assert caller.ending(call).status == "OK"
    patient.check()


def test_of_many_small_gzip_calls_that_hold_a_lot_some_are_served_and_the_rest_refused(server):
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(abuses.send_gzip_calls, server.ports["grpc"], "largest")
        while wait([sending], timeout=0.05).not_done:
            assert Call(server.http, "/v2/health/live").answer() == SERVED
    answers = set(sending.result())
    assert {each.status for each in answers} == {"OK", "UNAVAILABLE"}, answers
    assert all(each.status == "OK" or each.is_memory_refusal for each in answers), answers
    assert not server.lost_workers("largest")
