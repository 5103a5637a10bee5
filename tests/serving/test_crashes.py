import os
import signal

import numpy as np
import psutil
import pytest

from tests.support.puppets import Puppet, add_model, worker_of
from tests.support.server import Server

ONES = np.ones((1, 4), np.float32)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def puppet(repository):
    puppet = Puppet(repository)
    add_model(repository, "plain")
    with Server(repository) as puppet.server:
        yield puppet


@pytest.fixture
def server(puppet):
    return puppet.server


@pytest.mark.parametrize(
    ("number", "logged"),
    [(signal.SIGKILL, r"SIGKILL \(.*out of memory"), (signal.SIGSEGV, "SIGSEGV")],
    ids=["kill", "segfault"],
)
def test_a_killed_worker_is_reaped_logged_and_replaced_and_its_request_retried(puppet, server, number, logged):
    running = puppet.occupy()
    waiting = puppet.send(f"behind {number}")
    os.kill(running.pid, number)
    puppet.release(running)
    assert waiting.reply().status == 200
    first, second = puppet.runs_of(f"wait {running.gate}")
    assert first != second and not psutil.pid_exists(first)
    assert puppet.history()[-2:] == [f"wait {running.gate}", f"behind {number}"], "a retry goes to the head"
    server.wait_for_log(f"ERROR +puppet/1 worker 0 was killed by {logged}")


@pytest.mark.parametrize(("culprit", "cause"), [("segfault", "killed by SIGSEGV"), ("exit", "exited with code 3")])
def test_only_the_request_that_crashes_its_worker_fails(puppet, server, culprit, cause):
    other_model = worker_of(server, "plain")
    texts = [f"before {culprit}", culprit, f"after {culprit}", f"last {culprit}"]
    replies = puppet.batch(*texts)
    assert [reply.status for reply in replies] == [200, 500, 200, 200]
    assert [reply.content for reply in replies if reply.status == 200] == [[text] for text in texts if text != culprit]
    assert cause in replies[1].content
    assert len(puppet.runs_of(texts[0])) == 2, "it shared the culprit's batch"
    assert len(puppet.runs_of(culprit)) == 3
    assert worker_of(server, "plain") == other_model


def test_a_repeat_of_a_culprit_is_refused_without_costing_a_worker(puppet, server):
    assert puppet.ask("exit again").status == 500
    worker = worker_of(server, "puppet")
    repeat = puppet.ask("exit again")
    assert repeat.status == 500 and "not run again" in repeat.content
    assert len(puppet.runs_of("exit again")) == 3
    assert puppet.ask("axit again").status == 200
    assert worker_of(server, "puppet") == worker


def test_copies_of_a_culprit_that_already_wait_are_refused_with_it(puppet):
    replies = puppet.batch("exit copies", "exit copies", "exit copies", "among copies")
    assert [reply.status for reply in replies] == [500, 500, 500, 200]
    assert len(puppet.runs_of("exit copies")) == 3


def test_a_row_of_culprits_does_not_back_off_until_the_request_behind_them_expires(puppet):
    # Eleven deaths with no success between them would wait 33 s in all.
    replies = puppet.batch(*(f"exit {number}" for number in range(5)), "patient", parameters={"timeout": 30_000_000})
    assert [reply.status for reply in replies] == [500] * 5 + [200]


def test_a_sticky_cuda_error_retires_the_worker_and_nothing_is_retried_inside_it(puppet, server):
    worker = worker_of(server, "puppet")
    replies = puppet.batch("sticky once", "beside sticky")
    assert [reply.status for reply in replies] == [200, 200]
    first, second = puppet.runs_of("sticky once")
    assert first == worker != second and puppet.runs_of("beside sticky") == [second]
    server.wait_for_log("puppet/1 worker 0 lost its device: .*illegal memory access")


def test_a_request_that_always_breaks_the_device_alone_gets_the_500(puppet):
    culprit, innocent = puppet.batch("sticky always", "beside always")
    assert (culprit.status, innocent.status) == (500, 200)
    assert "illegal memory access" in culprit.content and "box-7" not in culprit.content


def test_out_of_memory_is_retried_smaller_in_the_same_worker_and_then_is_a_503(puppet, server):
    worker = worker_of(server, "puppet")
    texts = [f"fits 2 of {number}" for number in range(7)]
    *served, too_large = puppet.batch(*texts, "fits 0")
    assert [reply.content for reply in served] == [[text] for text in texts]
    assert len(puppet.runs_of(texts[0])) == 3, "in batches of 8, 4 and 2"
    assert (too_large.status, too_large.retry_after) == (503, "1") and "not enough memory" in too_large.content
    assert worker_of(server, "puppet") == worker


def test_requests_wait_for_a_replacement_that_is_starting(puppet, server):
    worker = worker_of(server, "puppet")
    puppet.set("hold-load")
    os.kill(worker, signal.SIGKILL)
    server.wait_until(lambda: "starting" in server.client.get("/v2/models/puppet/ready").text)
    patient = puppet.send("waits for it")
    hurried = puppet.ask("cannot wait", parameters={"timeout": 50_000})
    puppet.clear("hold-load")
    assert hurried.status == 503 and not puppet.runs_of("cannot wait")
    assert patient.reply().status == 200
