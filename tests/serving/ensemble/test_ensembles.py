"""Ensembles on a real server: their answers, their checks, and what a request that ends early leaves behind."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpcclient

from tests.payloads.watching import captured
from tests.support import graphs
from tests.support.control import index
from tests.support.ensembles import FOUR, TEXTS, add_ensemble, chain, step
from tests.support.puppets import Call, Puppet, add_model, worker_of
from tests.support.python_models import write_python_model
from tests.support.server import Server, outputs_of, tensor

X = np.arange(8, dtype=np.float32).reshape(2, 4)
INDEX = "data_type: TYPE_INT64 dims: 1"
WORDS = {"inputs": {"x": TEXTS}, "outputs": {"y": TEXTS}, "rows": 0}
BROKEN = {
    "no_member": (chain("double", "absent"), {}, "depends on 'absent' which has no loaded version"),
    "no_version": ([step("double", {"x": "x"}, {"y": "y"}, 7)], {}, "whose required version 7 is not loaded"),
    "no_input": (chain("double", takes="z"), {}, "non-existing input 'z'"),
    "no_output": (chain("double", gives="z"), {}, "non-existing output 'z'"),
    "unmapped": ([step("pair", {"a": "x"}, {"sum": "y"})], {}, "'b' in model pair is not mapped to any ensemble"),
    "datatype": (chain("double", "gather"), {}, "inconsistent data type: FP32 is inferred from model double"),
    "shape": (chain("double"), {"outputs": {"y": "data_type: TYPE_FP32 dims: 5"}}, "inconsistent shape"),
    "rows": (chain("two_rows"), {}, "allows maximum batch size 8, but it contains model two_rows which only allows"),
    "bad_member": (chain("spoilt"), {}, "contains models that are not available: 'spoilt'"),
    "hen": (chain("egg"), {}, "circular dependency between ensembles: hen -> egg -> hen"),
    "egg": (chain("hen"), {}, "circular dependency between ensembles"),
    "above": (chain("no_input"), {}, "contains models that are not available: 'no_input'"),
}


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    return tmp_path_factory.mktemp("calls")


@pytest.fixture(scope="module")
def served(tmp_path_factory, calls):
    root = tmp_path_factory.mktemp("ensembles")
    add_model(root, "double", graphs.affine(2, 0))
    add_model(root, "lazy", graphs.affine(1, 1), minWorkers=0)
    add_model(root, "pair", graphs.sum_and_difference())
    add_model(root, "gather", graphs.gather())
    add_model(root, "shift", graphs.optional_shift())
    add_model(root, "flat", graphs.affine(3, 0, shape=(4,)))
    add_model(root, "spoilt").write_bytes(b"no model")
    tensors = f'input {{ name: "x" {FOUR} }} output {{ name: "y" {FOUR} }}'
    write_python_model(root, "two_rows", "def execute(): pass", f"{tensors} max_batch_size: 2")
    first, second = Puppet(root, "first", jobQueueSize=4), Puppet(root, "second", minWorkers=2, batchSize=0)
    both = {"sum": "sum", "difference": "difference"}
    diamond = [step("pair", {"a": "twice", "b": "more"}, both), step("double", {"x": "x"}, {"y": "twice"})]
    diamond += [step("lazy", {"x": "x"}, {"y": "more"})]
    add_ensemble(root, "diamond", diamond, outputs={"sum": FOUR, "difference": FOUR, "twice": FOUR})
    add_ensemble(root, "line", chain("double", "double"))
    add_ensemble(root, "nest", chain("line", "double", "line"))
    square = "data_type: TYPE_FP32 dims: [2, 2] reshape { shape: 4 }"
    add_ensemble(root, "square", chain("double"), {"x": square}, {"y": square})
    add_ensemble(root, "lookup", chain("gather"), {"x": INDEX})
    add_ensemble(root, "unbatched", chain("double", "flat", "double"), rows=0)
    optional = {"x": "data_type: TYPE_FP32 dims: [-1, 4]", "by": FOUR + " optional: true"}
    shifted = [step("shift", {"x": "x", "shift": "by"}, {"y": "y"})]
    add_ensemble(root, "shifted", shifted, optional, {"y": optional["x"]}, rows=0)
    words = chain("first", "second", takes="data", gives="result")
    add_ensemble(root, "words", words, **WORDS)
    add_ensemble(root, "gated", [*chain("second", takes="data", gives="result"), "max_inflight_requests: 1"], **WORDS)
    fork = [step("first", {"data": "x"}, {"result": "y"}), step("gather", {"x": "w"}, {"y": "z"})]
    add_ensemble(root, "fork", fork, {"x": TEXTS, "w": INDEX}, {"y": TEXTS, "z": optional["x"]}, rows=0)
    for name, (steps, options, _) in BROKEN.items():
        add_ensemble(root, name, steps, **options)
    with Server(root, "--payload-processor", f"file://{calls}", wait="loaded") as server:
        first.server = second.server = server
        yield server, first, second


@pytest.fixture
def server(served):
    return served[0]


def statistics(server, model):
    return server.client.get(f"/v2/models/{model}/stats").json()["model_stats"][0]


def queued(server, model):
    return next(
        each["queued_requests"] for each in server.client.get("/status").json()["models"] if each["name"] == model
    )


def say(server, model, text, **fields):
    return Call(server, model, [tensor("x", [text])], **fields)


def test_branches_join_and_a_tensor_can_be_both_an_output_and_a_steps_input(server):
    outputs = outputs_of(server.infer("diamond", x=X))
    assert {name: array.tolist() for name, array in outputs.items()} == {
        "sum": (3 * X + 1).tolist(),
        "difference": (X - 1).tolist(),
        "twice": (2 * X).tolist(),
    }


def test_the_ensembles_own_reshape_gives_the_shape_that_its_steps_see(server):
    x = X.reshape(2, 2, 2)
    assert outputs_of(server.infer("square", x=x))["y"].tolist() == (2 * x).tolist()


def test_steps_that_feed_no_requested_output_are_skipped(server):
    before = statistics(server, "pair")["execution_count"]
    body = {"inputs": [tensor("x", X)], "outputs": [{"name": "twice"}]}
    assert outputs_of(server.client.post("/v2/models/diamond/infer", json=body))["twice"].tolist() == (2 * X).tolist()
    assert statistics(server, "pair")["execution_count"] == before


def test_nested_ensembles_answer_each_caller_and_their_members_batch(server):
    before = statistics(server, "double")
    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(lambda value: outputs_of(server.infer("nest", x=X + value))["y"], range(16)))
    assert [each.tolist() for each in answers] == [(32 * (X + value)).tolist() for value in range(16)]
    own = statistics(server, "nest")
    assert (own["execution_count"], own["inference_count"], own["inference_stats"]["success"]["count"]) == (16, 32, 16)
    assert own["inference_stats"]["compute_infer"]["ns"] > 0
    assert statistics(server, "double")["inference_count"] - before["inference_count"] == 5 * 32


def test_requests_that_wait_for_a_member_share_its_batch(served):
    server, first, _ = served
    blocker, before = first.occupy(), statistics(server, "first")["execution_count"]
    calls = [say(server, "words", f"mate {number}") for number in range(3)]
    first.release(blocker)
    assert [call.reply()[:2] for call in calls] == [(200, [f"mate {number}"]) for number in range(3)]
    assert statistics(server, "first")["execution_count"] - before == 2


def test_every_transport_and_view_has_it(server):
    with grpcclient.InferenceServerClient(server.grpc_address) as client:
        x = grpcclient.InferInput("x", [2, 4], "FP32").set_data_from_numpy(X)
        assert client.infer("line", [x]).as_numpy("y").tolist() == (4 * X).tolist()
        assert client.get_model_metadata("line").platform == "ensemble"
        config = client.get_model_config("line").config
    assert [each.model_name for each in config.ensemble_scheduling.step] == ["double", "double"]
    assert server.client.post("/predictions/line", json=X.tolist()).json() == (4 * X).tolist()
    assert server.client.post("/predictions/words", json=["hello"]).json() == ["hello"]
    assert server.client.get("/models/line").json()[0]["workers"] == []
    assert 'edge_model_ready{model="line",version="1"} 1' in server.client.get("/metrics").text


def test_payload_processors_see_the_call_and_not_its_steps(server, calls):
    server.client.post("/v2/models/line/infer", json={"id": "watched", "inputs": [tensor("x", X)]})
    seen = server.wait_until(lambda: [each for each in captured(calls) if "watched" in str(each)])
    assert [each["model"] for each in seen] == ["line"]


def test_an_axis_of_one_is_added_or_dropped_where_only_one_side_has_it(server):
    assert outputs_of(server.infer("unbatched", x=X[0]))["y"].tolist() == (12 * X[0]).tolist()
    assert outputs_of(server.infer("lookup", x=np.array([[2], [5]])))["y"].tolist() == graphs.TABLE[[2, 5]].tolist()


def test_an_optional_input_that_is_left_out_is_left_out_of_the_step(server):
    assert outputs_of(server.infer("shifted", x=X))["y"].tolist() == (X + 1).tolist()
    assert outputs_of(server.infer("shifted", x=X, by=X[1]))["y"].tolist() == (X + X[1]).tolist()


def test_a_steps_failure_keeps_its_status_and_names_the_ensemble(server):
    response = server.infer("lookup", x=np.array([[99]]))
    assert response.status_code == 400
    assert response.json()["error"].startswith("in ensemble 'lookup', ")
    assert (
        server.infer("line", x=X[:, :3]).json()["error"].startswith("unexpected shape for input 'x' for model 'line'")
    )


@pytest.mark.parametrize("name", BROKEN)
def test_one_that_does_not_fit_its_members_says_why_and_is_not_ready(server, name):
    (entry,) = index(server, name)
    assert (entry["state"], server.is_ready(name)) == ("UNAVAILABLE", False)
    assert BROKEN[name][2] in entry["reason"]
    response = server.infer(name, x=X)
    assert response.status_code == 503
    assert BROKEN[name][2] in response.json()["error"]


def test_it_is_ready_only_while_every_member_is(served):
    server, _, _ = served
    pid = worker_of(server, "flat")
    os.kill(pid, signal.SIGSTOP)
    try:
        server.wait_until(lambda: not server.is_ready("unbatched"))
        assert "'flat'" in index(server, "unbatched")[0]["reason"]
        assert server.is_ready("line")
    finally:
        os.kill(pid, signal.SIGKILL)
    server.wait_until(lambda: server.is_ready("unbatched"))


def test_a_caller_that_leaves_stops_its_steps(served):
    server, first, second = served
    blocker = first.occupy()
    call = say(server, "words", "left")
    assert queued(server, "first") == 1
    call.leave()
    server.wait_until(lambda: queued(server, "first") == 0)
    first.release(blocker)
    assert say(server, "words", "after").reply().status == 200
    assert first.runs_of("left") == second.runs_of("left") == []


def test_a_step_that_fails_stops_the_other_branch(served):
    server, first, _ = served
    blocker = first.occupy()
    reply = Call(server, "fork", [tensor("x", ["other branch"]), tensor("w", [99])]).reply()
    assert (reply.status, queued(server, "first")) == (400, 0)
    first.release(blocker)
    assert first.runs_of("other branch") == []


def test_a_members_full_queue_refuses_at_once(served):
    server, first, _ = served
    blocker = first.occupy()
    calls = [say(server, "words", f"queued {number}") for number in range(5)]
    assert calls.pop().reply()[::2] == (503, "1")
    first.release(blocker)
    assert {call.reply().status for call in calls} == {200}


@pytest.mark.parametrize(("model", "fields"), [("gated", {}), ("words", {"parameters": {"sequence_id": 5}})])
def test_a_limit_on_open_calls_or_a_shared_sequence_makes_requests_take_turns(served, model, fields):
    server, _, second = served
    gate, gone, behind = f"wait {model}", f"gone {model}", f"behind {model}"
    head = say(server, model, gate, **fields)
    server.wait_until(lambda: second.runs_of(gate) or served[1].runs_of(gate))
    leaver, last = say(server, model, gone, **fields), say(server, model, behind, **fields)
    leaver.leave()
    # The member has a free worker.
    assert second.ask("meanwhile").status == 200
    assert (second.runs_of(behind), queued(server, "first")) == ([], 0)
    for puppet in served[1:]:
        puppet.set(model)
    assert (head.reply().status, last.reply()[:2]) == (200, (200, [behind]))
    assert second.runs_of(gone) == []
