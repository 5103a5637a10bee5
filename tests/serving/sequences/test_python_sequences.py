"""Sequences on Python models, which keep state in their own processes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.model_folders import write
from tests.support.recurrent import post_step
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


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("python-sequences")
    write(root / "adder" / "1" / "model.py", MODEL)
    write(root / "adder" / "config.pbtxt", CONFIG)
    with Server(root, wait="loaded") as server:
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
