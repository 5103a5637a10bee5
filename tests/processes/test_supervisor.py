import os
import resource
import signal
import time

import psutil
import pytest

from tests.support.puppets import Puppet, is_gone, worker_of
from tests.support.server import Server, wait_until


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    puppet = Puppet(repository)
    with Server(repository) as puppet.server:
        yield puppet


def test_what_a_worker_started_ends_with_it(puppet):
    (started,) = puppet.ask("spawn").content
    os.kill(worker_of(puppet.server, "puppet"), signal.SIGKILL)
    wait_until(lambda: is_gone(int(started)))


def test_what_a_worker_started_can_be_terminated_though_the_worker_cannot(puppet):
    (started,) = puppet.ask("spawn").content
    worker = worker_of(puppet.server, "puppet")
    for pid in (worker, int(started)):
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: is_gone(int(started)))
    assert puppet.ask("still here").status == 200 and puppet.runs_of("still here") == [worker]


def test_restarts_leave_no_descriptor_thread_or_mapping_behind(puppet):
    front = psutil.Process(puppet.server.process.pid)

    def held():
        mappings = [each for each in front.memory_maps(grouped=False) if "memfd:edge" in each.path]
        return front.num_fds(), front.num_threads(), len(mappings)

    assert puppet.ask("first").status == 200
    before = held()
    for _ in range(3):
        os.kill(worker_of(puppet.server, "puppet"), signal.SIGKILL)
        assert puppet.ask("next").status == 200
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), "them to be released")


def test_a_worker_that_cannot_be_started_is_tried_again_until_it_can(puppet):
    server, worker = puppet.server, worker_of(puppet.server, "puppet")
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        os.kill(worker, signal.SIGKILL)
        server.wait_for_log("puppet/1 worker 0 could not be started: Too many open files")
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
    worker_of(server, "puppet")
    assert puppet.ask("hello").status == 200


def test_a_slot_that_cannot_grow_fails_only_the_request_that_does_not_fit(puppet):
    server, worker = puppet.server, worker_of(puppet.server, "puppet")
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        small, large = puppet.batch("a" * 20_000, "b" * 200_000)
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
    assert (small.status, large.status) == (200, 503) and "slot cannot grow" in large.content
    assert worker_of(server, "puppet") == worker


def test_a_pause_of_the_whole_box_is_not_taken_for_a_frozen_worker(puppet):
    server, worker = puppet.server, worker_of(puppet.server, "puppet")
    for pid in (server.process.pid, worker):
        os.kill(pid, signal.SIGSTOP)
    time.sleep(5.1)  # The pause is the fault under test.
    for pid in (server.process.pid, worker):
        os.kill(pid, signal.SIGCONT)
    assert puppet.ask("after the pause").status == 200 and puppet.runs_of("after the pause") == [worker]
