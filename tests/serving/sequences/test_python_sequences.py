"""Sequences on Python models, which keep state in their own processes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import graphs, grpc_calls, recurrent
from tests.support.model_folders import write
from tests.support.recurrent import post_step, step_message
from tests.support.scrape import metric
from tests.support.server import Server, outputs_of

# It adds up `x` twice: by correlation id, and through the server's state. It takes an unknown id for a new one.
MODEL = """
import os
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    totals = {}

    def execute(self, requests):
        return [self.step(request) for request in requests]

    def step(self, request):
        x, start, key, kept = (
            pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("x", "START", "ID", "kept")
        )
        key = key.item()
        if x == -1:
            return pb_utils.InferenceResponse([], pb_utils.TritonError("not that one"))
        self.totals[key] = x.item() + (0 if start else self.totals.get(key, 0))
        if x == -2:
            raise ValueError("too late")
        if x == -3:
            os._exit(1)
        y = np.array([[self.totals[key], (kept + x).item(), os.getpid()]], np.float64)
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", y), pb_utils.Tensor("next", kept + x)])
"""
CONFIG = """
backend: "python"
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP64 dims: 3 }
instance_group { count: 2 kind: KIND_CPU }
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  oldest { max_candidate_sequences: 2 }
  control_input [
    { name: "START" control { kind: CONTROL_SEQUENCE_START bool_false_true: [false, true] } },
    { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING } }
  ]
  state { input_name: "kept" output_name: "next" data_type: TYPE_FP32 dims: 1 }
}
"""
# It knows a sequence only by its place among the requests, though it is told the id.
BY_PLACE = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    totals = [0] * 4

    def execute(self, requests):
        return [self.step(place, request) for place, request in enumerate(requests)]

    def step(self, place, request):
        x, ready, key = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("x", "READY", "ID"))
        assert key == request.correlation_id() and ready == (7 if key else 6)
        assert request.requested_output_names() == (["y"] if key else [])
        if ready == 7:
            self.totals[place] = x.item() + (0 if request.flags() & 1 else self.totals[place])
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([[self.totals[place], place]]))])
"""
HEAD = """
backend: "python"
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
"""
DIRECT = """
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  control_input [
    { name: "READY" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [6, 7] } },
    { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
  ]
}
"""
# It answers a whole sequence through its first step, and only at its end.
LISTENER = """
import os
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        x, sender = request.inputs()[0].as_numpy(), request.get_response_sender()
        if x < 0:
            os._exit(1)
        if request.flags() & 1:
            self.first, self.total = sender, x
            return
        self.total = self.total + x
        if request.flags() & 2:
            self.first.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", self.total)]), 1)
        sender.send(flags=1)
"""
DECOUPLED = "model_transaction_policy {decoupled: true} sequence_batching {max_sequence_idle_microseconds: 60000000}"
# It has no sequences of its own, and passes each step on. It crashes only the first time that it sees `once`.
RELAY = """
import json, os, pathlib, threading, time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        responses = [self.relay(request) for request in requests]
        if any(json.loads(request.parameters())["fault"] == "raise" for request in requests):
            raise ValueError(f"raised in a batch of {len(requests)}")
        return responses

    def relay(self, request):
        given, x = json.loads(request.parameters()), request.inputs()[0].as_numpy()
        seen = pathlib.Path(os.environ["SEEN"], given["once"])
        crashes = "crash" in given["fault"] and not seen.exists()
        seen.touch()
        while given["fault"] == "hold" and seen.exists():
            time.sleep(0.005)
        if crashes and "in the call" in given["fault"]:
            threading.Timer(0.02, os._exit, [1]).start()
        inputs = [pb_utils.Tensor("x", x + (crashes and "change" in given["fault"]))]
        call = pb_utils.InferenceRequest("", request.correlation_id(), inputs, ["y"], "total", flags=request.flags())
        response = call.exec()
        if crashes:
            os._exit(1)
        return response
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("python-sequences")
    write(root / "adder" / "1" / "model.py", MODEL)
    write(root / "adder" / "config.pbtxt", CONFIG)
    for name, code, config in (
        ("by_place", BY_PLACE, DIRECT),
        ("relay", RELAY, "dynamic_batching {}"),
        ("listener", LISTENER, DECOUPLED),
    ):
        write(root / name / "1" / "model.py", code)
        write(root / name / "config.pbtxt", HEAD + config)
    for version in "12":
        write(root / "shadowed" / version / "model.py", RELAY)
    write(root / "shadowed" / "config.pbtxt", HEAD + "version_policy { all {} }")
    write(root / "shadowed" / "model-config.yaml", "defaultVersion: 1\nshadow: 2")
    graphs.save(recurrent.total(), root / "total" / "1" / "model.onnx")
    write(root / "total" / "model-config.yaml", "state: {sum: next}")
    seen = tmp_path_factory.mktemp("seen")
    with Server(root, wait="loaded", env={"SEEN": str(seen)}) as server:
        server.seen = seen
        yield server


def add(server, name, x, **options):
    """The sum so far, and the process that gave it."""
    by_id, by_state, pid = outputs_of(post_step(server, "adder", name, x, **options))["y"][0]
    assert by_id == by_state
    return by_id, int(pid)


def test_a_sequence_stays_with_its_worker_and_others_wait_for_a_slot(server):
    pids = {name: add(server, name, 1, start=True)[1] for name in "abcd"}
    assert sorted(pids.values()) == sorted(server.worker_pids("adder") * 2)
    assert [add(server, name, 2) for name in "dbca"] == [(3, pids[name]) for name in "dbca"]
    late = post_step(server, "adder", "e", 1, start=True, parameters={"timeout": 1000})
    assert (late.status_code, "timeout of the corresponding sequence has been expired" in late.text) == (503, True)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(add, server, "f", 5, start=True, end=True)
        server.wait_until(lambda: metric(server, "nv_inference_pending_request_count") == 1)
        add(server, "b", 0, end=True)
        assert waiting.result() == (5, pids["b"])
    for name in "acd":
        assert add(server, name, 0, end=True)[0] == 3
    assert metric(server, "edge_open_sequences") == 0


def test_a_refused_step_changes_nothing_but_one_that_raises_ends_its_sequence(server):
    add(server, "g", 1, start=True)
    assert "not that one" in post_step(server, "adder", "g", -1).text
    assert add(server, "g", 1)[0] == 2
    assert "too late" in post_step(server, "adder", "g", -2).text
    assert "must specify the START flag" in post_step(server, "adder", "g", 1, end=True).text


def test_the_sequences_of_a_dead_worker_get_errors_and_the_others_go_on(server):
    pids = {name: add(server, name, 1, start=True)[1] for name in "hijk"}
    mate = next(name for name in "ijk" if pids[name] == pids["h"])
    first, second = (name for name in "ijk" if name != mate)
    crashed = post_step(server, "adder", "h", -3)
    assert (crashed.status_code, "the model's own state was lost" in crashed.text) == (500, True)
    assert "its worker exited with code 1" in post_step(server, "adder", mate, 1).text
    assert add(server, first, 1) == (2, pids[first])
    assert add(server, "h", 7, start=True)[0] == 7
    os.kill(pids[second], signal.SIGKILL)
    assert "the model's own state was lost" in post_step(server, "adder", second, 1).text
    assert add(server, "h", 1)[0] == 8
    assert metric(server, "edge_worker_restarts_total", cause="crash") == 2


def test_with_direct_a_sequence_keeps_its_place_in_the_batch(server):
    def step(number, x, **options):
        return outputs_of(post_step(server, "by_place", number, x, **options))["y"][0].tolist()

    assert [step(number, number, start=True) for number in (1, 2, 3)] == [[1, 0], [2, 1], [3, 2]]
    assert [step(3, 10), step(1, 10), step(2, 10, end=True)] == [[13, 2], [11, 0], [12, 1]]
    assert [step(4, 4, start=True), step(5, 5, start=True), step(3, 10)] == [[4, 1], [5, 3], [23, 2]]


def test_a_decoupled_model_gets_later_steps_while_an_earlier_one_is_unanswered(server):
    def replies(*values):
        steps = [step_message("listener", 1, x, start=x == values[0], end=x == values[-1]) for x in values]
        with grpc_calls.connect(server) as stub:
            given = stub.ModelStreamInfer(iter(steps), timeout=20)
            return [each.error_message or grpc_calls.answer(each.infer_response).item() for each in given]

    assert replies(1, 2, 3) == [6]
    assert ["the model's own state was lost" in each for each in replies(1, -1)] == [True, True]
    assert replies(4, 5) == [9]
    assert metric(server, "edge_open_sequences", model="listener") == 0


def relay(server, name, x, fault="", **options):
    return post_step(server, "relay", name, x, parameters={"fault": fault, "once": f"{name}-{x}"}, **options)


def total(response):
    return outputs_of(response)["y"].item()


@pytest.mark.parametrize(("fault", "x"), [("crash", 2), ("crash in the call", -200_000)])
def test_a_step_that_a_python_model_repeats_after_a_crash_is_applied_once(server, fault, x):
    before = metric(server, "edge_worker_restarts_total", model="relay")
    relay(server, fault, 1, start=True)
    assert total(relay(server, fault, x, fault)) == 1 + x
    assert total(relay(server, fault, x)) == 1 + 2 * x
    assert metric(server, "edge_worker_restarts_total", model="relay") == before + 1


def test_a_batch_mates_fault_repeats_no_step_and_ends_only_its_own_sequence(server):
    for name in ("innocent", "guilty"):
        relay(server, name, 1, start=True)
    with ThreadPoolExecutor(3) as pool:
        ahead = pool.submit(relay, server, "ahead", 1, "hold", start=True)
        server.wait_until((server.seen / "ahead-1").exists)
        innocent, guilty = pool.submit(relay, server, "innocent", 2), pool.submit(relay, server, "guilty", 2, "raise")
        server.wait_until(lambda: metric(server, "nv_inference_pending_request_count", model="relay") == 2)
        (server.seen / "ahead-1").unlink()
        assert (ahead.result().status_code, total(innocent.result()), guilty.result().status_code) == (200, 3, 500)
    server.wait_for_log("raised in a batch of 2")
    assert total(relay(server, "innocent", 2)) == 5
    assert "a step was applied, but the request that it was part of failed" in relay(server, "guilty", 2).text


def test_a_second_run_that_sends_another_step_ends_the_sequence(server):
    relay(server, "fickle", 1, start=True)
    assert "did not send the same step" in relay(server, "fickle", 2, "crash and change").text


def test_a_shadow_that_sends_the_same_steps_does_not_move_the_sequence(server):
    def copies():
        return metric(server, "nv_inference_request_failure", model="shadowed", version="2")

    for count in (1, 2, 3):
        parameters = {"fault": "", "once": "shadowed"}
        assert total(post_step(server, "shadowed", "live", 1, start=count == 1, parameters=parameters)) == count
        server.wait_until(lambda count=count: copies() == count)
