import os
import signal

import numpy as np
import psutil
import pytest

from tests.support import graphs
from tests.support.control import children
from tests.support.puppets import Call, Puppet, add_model, worker_of
from tests.support.server import Server, tensor, wait_until

ONES = np.ones((1, 4), np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    # A full batch runs at once, so three requests always share one.
    add_model(repository, "loop", graphs.slow(), responseTimeout=1, batchSize=3, maxBatchDelay=50_000)
    add_model(repository, "single", graphs.slow(), responseTimeout=1, batchSize=32)
    add_model(repository, "idle")
    with Server(repository) as server:
        yield server


def send(server, model, value, **fields):
    return Call(server, model, [tensor("x", ONES * value)], **fields)


def test_after_a_hang_each_request_runs_once_more_alone_and_the_culprit_gets_the_504(server):
    before, culprit, after = (send(server, "loop", value) for value in (1, 1e15, 2))
    assert (before.reply().content, after.reply().content) == ([1] * 4, [2] * 4)
    status, message, _ = culprit.reply()
    assert status == 504 and "responseTimeout (1 s)" in message
    worker = worker_of(server, "loop")
    assert server.log.count("ERROR   loop/1 worker 0 did not answer within responseTimeout") == 2
    status, message, _ = send(server, "loop", 1e15).reply()
    assert status == 504 and "not run again" in message
    assert worker_of(server, "loop") == worker


def test_a_batch_mate_whose_deadline_passed_during_a_hang_gets_a_503(server):
    worker_of(server, "loop")
    patient, culprit = send(server, "loop", 1), send(server, "loop", 2e15)
    hurried = send(server, "loop", 2, parameters={"timeout": 900_000})
    assert [call.reply().status for call in (hurried, patient, culprit)] == [503, 200, 504]


def test_a_lone_hang_with_no_time_for_a_second_try_is_a_504_and_is_remembered(server):
    worker_of(server, "single")
    assert send(server, "single", 1e15, parameters={"timeout": 900_000}).reply().status == 504
    assert "not run again" in send(server, "single", 1e15).reply().content


def test_a_hang_whose_caller_gave_up_is_remembered_for_the_callers_retry(server):
    worker = worker_of(server, "single")
    send(server, "single", 3e15).leave()
    wait_until(lambda: not psutil.pid_exists(worker))
    assert "not run again" in send(server, "single", 3e15).reply().content


def test_a_worker_that_is_stopped_with_a_request_is_killed_and_the_request_retried(server):
    worker = worker_of(server, "single")
    os.kill(worker, signal.SIGSTOP)
    assert send(server, "single", 5).reply().content == [5] * 4
    server.wait_for_log("single/1 worker 0 was frozen past responseTimeout")
    assert not psutil.pid_exists(worker)


def test_a_frozen_idle_worker_is_first_not_ready_and_then_replaced(server):
    worker = worker_of(server, "idle")
    os.kill(worker, signal.SIGSTOP)
    server.wait_until(lambda: "frozen" in server.client.get("/v2/models/idle/ready").text)
    assert worker_of(server, "idle") != worker
    server.wait_for_log("idle/1 worker 0 was frozen for 5 s")
    assert send(server, "idle", 1).reply().content == [3] * 4


def test_a_load_past_startup_timeout_is_killed_and_tried_again(tmp_path):
    puppet = Puppet(tmp_path, startupTimeout=0.5)
    puppet.set("hold-load")
    with Server(tmp_path, wait="listening") as server:
        puppet.server = server
        status, message, _ = puppet.ask("hello")
        assert status == 503 and "did not load within startupTimeout" in message
        seen = set()
        wait_until(lambda: seen.update(children(server)) or len(seen) >= 2, "another try")
