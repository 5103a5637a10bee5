"""Python models that call other models."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from edge._native.batcher import Job
from edge.serving.python.calls import is_deadlocked
from tests.support import grpc_calls
from tests.support.python_models import FLAG_ALONE, FLAG_ON_LAST, X, Y, infer, message, write_python_model
from tests.support.scrape import metric
from tests.support.server import EDGE, outputs_of

MODELS = ("ping", "pong", "batched", "count", "onnx_identity")


def y_of(response):
    return outputs_of(response)["y"].tolist()


def test_calls_pass_through_other_models_and_count_there(server):
    assert y_of(infer(server, "ping", [1, 2], route="pong onnx_identity")) == [1, 2]
    assert metric(server, "nv_inference_request_success", model="onnx_identity") == 1


def test_calls_that_are_made_together_share_the_callees_batch(server):
    assert y_of(infer(server, "ping", [7, 8, 9], route="batched", fan=True)) == [3, 7, 3, 8, 3, 9]


def test_a_callees_error_reaches_the_caller_with_its_code(server):
    response = infer(server, "ping", [1], route="pong absent")
    assert response.status_code == 404
    assert "'absent' is not found" in response.text


def test_a_decoupled_callee_is_iterated_and_refuses_a_plain_call(server):
    assert y_of(infer(server, "ping", [3000, 1, FLAG_ALONE], route="count", streamed="but the last")) == [*range(3000)]
    assert y_of(infer(server, "ping", [2, 1, FLAG_ON_LAST], route="count", streamed=True)) == [0, 1]
    assert y_of(infer(server, "ping", [1], route="pong", streamed=True)) == [2]
    assert "decoupled=True" in infer(server, "ping", [1, 1, FLAG_ALONE], route="count").text


@pytest.mark.parametrize("route", ["ping", "pong ping"])
def test_a_cycle_fails_at_once_and_costs_no_worker(server, route):
    before = server.worker_pids("ping")
    response = infer(server, "ping", [1], route=route)
    assert response.status_code == 500
    assert "call cycle: every worker of model 'ping' waits" in response.text
    assert y_of(infer(server, "ping", [1], route="pong")) == [2]
    assert server.worker_pids("ping") == before


def test_of_two_requests_that_wait_for_each_others_model_only_one_fails(server, tmp_path):
    def cross(caller, callee):
        return infer(server, caller, [1], route=callee, meet=str(tmp_path))

    with ThreadPoolExecutor(2) as pool:
        answered, failed = sorted(pool.map(cross, ["ping", "pong"], ["pong", "ping"]), key=lambda x: x.status_code)
    assert y_of(answered) == [2]
    assert "call cycle" in failed.text


def test_a_model_sees_that_its_caller_has_left(server):
    with grpc_calls.connect(server) as stub:
        call = stub.ModelInfer.future(message("ping", [1], stay=True))
        server.wait_for_log("staying")
        call.cancel()
    assert y_of(infer(server, "ping", [1])) == [2]


def test_a_model_that_is_not_decoupled_may_respond_after_execute_but_must_respond(server):
    assert y_of(infer(server, "ping", [5], later=True)) == [5]
    forgotten = infer(server, "ping", [5], forget=True)
    assert forgotten.status_code == 500
    assert "dropped this request's response sender" in forgotten.text


class Waiter:
    def __init__(self):
        self.awaited, self.batch = [], []

    def runs(self, job):
        return job in self.batch


def test_a_model_may_call_itself_while_another_of_its_workers_can_come_free():
    first, second = workers = [Waiter(), Waiter()]
    outer, inner = Job(None, None, 0.0), Job(None, None, 0.0)
    first.awaited.append((outer, workers))
    assert not is_deadlocked(first)
    second.batch.append(outer)
    assert not is_deadlocked(first)
    second.awaited.append((inner, workers))
    assert is_deadlocked(second)
    workers.append(Waiter())
    assert not is_deadlocked(second)


def test_check_runs_a_load_that_needs_another_model(tmp_path):
    warm_up = (
        'model_warmup { batch_size: 1 inputs { key: "x" value { data_type: TYPE_INT32 dims: 2 zero_data: true } } }'
    )
    write_python_model(tmp_path, "a", "def execute(self, requests): return [call('b', [1]).exec()]", X + Y + warm_up)
    write_python_model(tmp_path, "b", "def execute(self, requests): return [answer([2])]")
    write_python_model(tmp_path, "c", "def initialize(self, args): pb_utils.load_model('b')\ndef execute(): pass")
    report = subprocess.run([*EDGE, "check", tmp_path], capture_output=True, text=True, check=False).stdout
    assert "3 passed, 0 failed" in report
    assert len(re.findall(r"backend +python\n", report)) == 3
