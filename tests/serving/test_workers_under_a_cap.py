"""Runs that need too much memory or time, against a server in 2 GiB."""

from pathlib import Path

import numpy as np
import pytest

from bench.chaos import abuses, calls, models
from bench.chaos.calls import SERVED
from bench.memory_cap import GIB, MIB
from tests.support import graphs
from tests.support.capped import CappedServer
from tests.support.control import describe
from tests.support.puppets import Call, Puppet, add_model, worker_of
from tests.support.server import tensor


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def puppet(repository):
    return Puppet(repository, graph=graphs.fixed_batch())


@pytest.fixture(scope="module")
def shared(repository, puppet):
    for name in ("fill", "other_fill"):
        models.add_model(repository, name, models.FILL)
    models.add_model(repository, "scratch", models.SCRATCH)
    models.add_model(repository, "limited", models.SCRATCH, memoryLimitMB=256)
    models.add_model(repository, "leaky", models.ANY_ROWS, handler=models.HANDLER)
    models.add_model(repository, "leaky_limited", models.ANY_ROWS, handler=models.HANDLER, memoryLimitMB=256)
    models.add_model(repository, "files", models.ONE_ROW, handler=models.HANDLER, responseTimeout=2)
    for name in "ab":
        models.add_model(repository, name, models.ANY_ROWS, handler=models.HANDLER, minWorkers=0)
    # A full batch runs at once, so six requests always share one.
    add_model(repository, "loop", graphs.slow(), responseTimeout=1, batchSize=6, maxBatchDelay=50_000)
    with CappedServer(2 * GIB, repository, "--max-loaded-models", 1, wait="loaded") as puppet.server:
        yield puppet.server


@pytest.fixture
def server(shared):
    yield shared
    shared.check()


def test_after_one_model_refuses_a_huge_output_another_is_served_and_the_memory_comes_back(server):
    idle_bytes = server.pss_bytes()
    refusal = calls.ask_fill(server.http, "fill", 1300 * MIB, is_binary=True)
    assert refusal.is_memory_refusal or (refusal.status == "400" and "512 MiB" in refusal.message), refusal
    assert calls.ask_fill(server.http, "other_fill", 400 * MIB, is_binary=True) == SERVED
    server.wait_until(lambda: server.pss_bytes() < idle_bytes + 64 * MIB, "the memory to come back")
    assert not server.lost_workers("fill") and not server.lost_workers("other_fill")


@pytest.mark.parametrize(("model", "ask"), [("fill", calls.ask_fill), ("scratch", calls.ask_scratch)])
def test_a_run_that_could_never_fit_is_refused_once_and_costs_no_worker(server, model, ask):
    worker, failures = worker_of(server, model), server.status_of(model)["totals"]["failures"]
    refusal = ask(server.http, model, 3000 * MIB)
    assert refusal.status == "413" and refusal.is_memory_refusal, refusal
    assert ask(server.http, model, MIB) == SERVED
    assert worker_of(server, model) == worker
    assert server.status_of(model)["totals"]["failures"] == failures + 1


def test_the_kernel_would_kill_a_worker_before_the_front(server):
    def adjustment(pid):
        return int(Path(f"/proc/{pid}/oom_score_adj").read_text())

    for model in ("fill", "files"):
        assert adjustment(worker_of(server, model)) > adjustment(server.process.pid)


def test_a_models_own_limit_refuses_what_the_server_has_room_for(server):
    worker = worker_of(server, "limited")
    refusal = calls.ask_scratch(server.http, "limited", 300 * MIB)
    assert refusal.status == "413" and "memoryLimitMB" in refusal.message, refusal
    assert calls.ask_scratch(server.http, "limited", 64 * MIB) == SERVED
    assert calls.ask_scratch(server.http, "scratch", 300 * MIB) == SERVED
    assert worker_of(server, "limited") == worker


@pytest.mark.parametrize(("model", "leak_mib"), [("leaky_limited", 20), ("leaky", 128)])
def test_a_handler_that_leaks_is_replaced_and_goes_on_answering(server, model, leak_mib):
    worker = worker_of(server, model)
    answers = [calls.send_file(server.http, model, f"leak {leak_mib} {number}")() for number in range(20)]
    # What the served ones have leaked is more than one worker may hold.
    assert answers.count(SERVED) >= 17 and all(each == SERVED or each.is_memory_refusal for each in answers), answers
    assert worker_of(server, model) != worker


def test_a_hang_in_a_batch_of_six_fails_neither_its_mates_nor_those_behind_it(server):
    values = [1, 2, 1e15, *range(4, 13)]
    sent = [Call(server, "loop", [tensor("x", np.full((1, 4), value, np.float32))]) for value in values]
    replies = [call.reply() for call in sent]
    assert replies.pop(2).status == 504
    assert [reply[:2] for reply in replies] == [(200, [value] * 4) for value in values if value != 1e15]
    # Once in the batch, and once alone.
    assert server.lost_workers("loop") == 2


@pytest.mark.parametrize("model", ["loop", "fill"])
def test_by_default_a_request_may_wait_out_a_hang_and_its_retry(server, model):
    described = describe(server, model)
    assert described["clientTimeoutInMills"] == 1000 * (2 * described["responseTimeout"] + 60)


def test_the_timeout_is_for_one_file_of_a_handler_that_cannot_batch(server):
    assert abuses.send_slow_files(server.http, "files") == [SERVED] * 8
    assert not server.lost_workers("files")


def test_a_file_that_cannot_batch_is_answered_before_the_next_has_run(server, puppet):
    blocker = puppet.occupy()
    first, last = puppet.send("first"), puppet.send("wait last")
    puppet.release(blocker)
    try:
        assert first.reply()[:2] == (200, ["first"])
    finally:
        puppet.set("last")
    assert last.reply().status == 200


def test_a_model_that_is_kept_busy_is_drained_for_one_that_waits_and_fails_nobody(server):
    assert set(abuses.ask_beside_busy(server.http, "a", "b")) == {SERVED}
    assert server.log.count("a/1 worker 0 is ready") == 2
