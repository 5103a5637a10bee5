"""Sequences on ONNX models, through a real server."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import onnxruntime
import pytest

from edge.core.tensors import from_array
from edge.tools.tune.inputs import Call, encoded
from edge.wire.client import encode_request
from edge.wire.framing import HEADER_LENGTH
from tests.support import graphs, grpc_calls, recurrent
from tests.support.model_folders import read, write
from tests.support.recurrent import post_step, step_message
from tests.support.scrape import metric
from tests.support.server import Server, outputs_of, tensor

TOTAL = "state: {sum: next}\n"
START_FLAG = "must specify the START flag on the first request of the sequence"
CONTROLLED = """
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output [{ name: "y" data_type: TYPE_FP32 dims: 2 }, { name: "seen" data_type: TYPE_FP64 dims: 4 }]
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  oldest { max_candidate_sequences: 2 }
  control_input [
    { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [5, 6] } },
    { name: "END" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 0.5] } },
    { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } },
    { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
  ]
  state {
    input_name: "sum" output_name: "next" data_type: TYPE_FP32 dims: 2
    initial_state { name: "first" data_type: TYPE_FP32 dims: 2 data_file: "first" }
  }
}
"""
PIPELINE = """
platform: "ensemble"
input { name: "x" data_type: TYPE_FP32 dims: [-1, -1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1, 1] }
ensemble_scheduling { step [
  { model_name: "picky" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "a" } },
  { model_name: "total" model_version: -1 input_map { key: "x" value: "a" } output_map { key: "y" value: "b" } },
  { model_name: "picky" model_version: -1 input_map { key: "x" value: "b" } output_map { key: "y" value: "y" } }
] }
"""
# y = x, unless that is 13.
PICKY = """
picky (float[n, m] x) => (float[n, m] y) <float unlucky = {13.0}, float[1] zero = {0.0}> {
    is_bad = Equal(x, unlucky) index = Cast<to = 7>(is_bad) nothing = Gather(zero, index) y = Add(x, nothing)
}"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("sequences")
    for name, model, config in (
        ("voice", recurrent.voice_like(), "state: {h: hn}\nbatchAxis: {h: 1}\nmaxBatchDelay: 10"),
        ("carried", recurrent.voice_like(), "batchAxis: {h: 1, hn: 1}\nbatchSize: 3000\nminWorkers: 0"),
        ("total", recurrent.total(), TOTAL + "batchSize: 4\njobQueueSize: 200"),
        (
            "brief",
            recurrent.history(),
            "state: {past: present}\nsequenceIdleTimeout: 1\nmaxSequences: 2\nminWorkers: 0",
        ),
        ("picky", recurrent.parse(PICKY), ""),
        ("reloaded", recurrent.total(), TOTAL),
    ):
        graphs.save(model, root / name / "1" / "model.onnx")
        write(root / name / "model-config.yaml", config)
    graphs.save(recurrent.controlled(), root / "controlled" / "1" / "model.onnx")
    write(root / "controlled" / "config.pbtxt", CONTROLLED)
    write(root / "controlled" / "initial_state" / "first", np.float32([100, 200]).tobytes())
    graphs.save(graphs.affine(), root / "plain" / "1" / "model.onnx")
    write(root / "plain" / "model-config.yaml", "minWorkers: 0")
    write(root / "pipeline" / "config.pbtxt", PIPELINE)
    (root / "pipeline" / "1").mkdir()
    # As a client writes it: with no state, and the state's output as the graph gives it.
    inputs = [tensor("x", np.zeros((3, 4), np.float32)), tensor("rate", np.int64(16000))]
    known = {"inputs": inputs, "expected": [tensor("hn", np.zeros((2, 3, 4), np.float32))]}
    write(root / "voice" / "warmup.json", json.dumps(known))
    return root


@pytest.fixture(scope="module")
def server(store):
    with Server(store, "--model-control-mode", "explicit", "--load-model", "*") as server:
        yield server


@pytest.fixture(scope="module")
def stub(server):
    with grpc_calls.connect(server) as stub:
        yield stub


def y(response):
    return outputs_of(response)["y"].ravel().tolist()


def refusal(response):
    return response.status_code, response.json()["error"]


def status(server, name):
    return next(model for model in server.client.get("/status").json()["models"] if model["name"] == name)


def streamed(stub, messages, **options):
    """Sends them all at once. Gives each one's `y`, or its error."""
    replies = stub.ModelStreamInfer(iter(messages), **options)
    return [reply.error_message or grpc_calls.answer(reply.infer_response).item() for reply in replies]


def test_interleaved_sequences_are_batched_and_each_equals_a_run_alone_while_workers_are_killed(server):
    session, steps = onnxruntime.InferenceSession(recurrent.voice_like().SerializeToString()), 24

    def run(number):
        rate, state = np.array((16000, 8000)[number % 2]), np.zeros((2, 1, 4), np.float32)
        for index, x in enumerate(np.random.default_rng(number).standard_normal((steps, 1, 4), np.float32)):
            if number == 0 and index % 8 == 4:
                os.kill(status(server, "voice")["workers"][0]["pid"], signal.SIGKILL)
            flags = {"start": index == 0, "end": index == steps - 1}
            got = outputs_of(post_step(server, "voice", number + 1, x, others={"rate": rate}, **flags))
            expected, state = session.run(None, {"x": x, "h": state, "rate": rate})
            assert got.keys() == {"y"}
            np.testing.assert_allclose(got["y"], expected, atol=1e-5)

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(run, range(10)))
    model = status(server, "voice")
    assert (model["restarts"], model["open_sequences"]) == ({"crash": 3}, 0)
    assert model["totals"]["successes"] == model["totals"]["rows"] == 10 * steps > model["totals"]["runs"]
    assert "same answers together as alone" in model["batching_reason"]


def test_a_step_that_its_worker_died_on_is_applied_once(server):
    post_step(server, "total", "dies", 1, start=True)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(post_step, server, "total", "dies", -300_000)
        worker = server.wait_until(lambda: (each := status(server, "total")["workers"][0])["state"] == "busy" and each)
        os.kill(worker["pid"], signal.SIGKILL)
        assert y(slow.result()) == [-299_999]
    assert y(post_step(server, "total", "dies", 2, end=True)) == [-299_997]


def test_clients_see_neither_state_nor_controls_and_the_model_gets_both(server):
    metadata = server.client.get("/v2/models/controlled").json()
    assert [[each["name"] for each in metadata[role]] for role in ("inputs", "outputs")] == [["x"], ["y", "seen"]]
    # More than Triton's two slots are open at once, since their state is not in the worker.
    firsts = [outputs_of(post_step(server, "controlled", number, number, start=True)) for number in (7, 8, 9)]
    assert (firsts[2]["y"].tolist(), firsts[2]["seen"].tolist()) == ([[109, 209]], [[6, 0, 1, 9]])
    last = outputs_of(post_step(server, "controlled", 7, 1, end=True))
    assert (last["y"].tolist(), last["seen"].tolist()) == ([[108, 208]], [[5, 0.5, 1, 7]])
    assert y(post_step(server, "controlled", 8, 1, start=True)) == [101, 201]
    assert metric(server, "edge_open_sequences", model="controlled") == 2
    assert "sequence" in server.client.get("/v2").json()["extensions"]


@pytest.mark.parametrize("name", ["controlled", "voice"])
def test_the_config_shows_sequence_batching_and_can_be_sent_back(server, name):
    config = server.client.get(f"/v2/models/{name}/config").json()
    assert config["sequence_batching"]["max_sequence_idle_microseconds"] == 60_000_000
    assert "dynamic_batching" not in config
    metadata = server.client.get(f"/v2/models/{name}").json()
    batch_size = status(server, name)["batch_size"]
    loaded = server.client.post(
        f"/v2/repository/models/{name}/load", json={"parameters": {"config": json.dumps(config)}}
    )
    assert loaded.status_code == 200, loaded.text
    assert status(server, name)["batch_size"] == batch_size > 1
    again = server.client.get(f"/v2/models/{name}").json()
    assert (again["inputs"], again["outputs"]) == (metadata["inputs"], metadata["outputs"])
    assert server.client.post(f"/v2/repository/models/{name}/load").status_code == 200


@pytest.mark.parametrize(
    ("model", "sequence_id", "options", "code", "fragment"),
    [
        ("total", 0, {}, 400, "model 'total' must specify a non-zero or non-empty correlation ID"),
        ("total", 404, {"start": False}, 400, f"for sequence 404 to model 'total' {START_FLAG}"),
        ("total", 1, {"x": [[1], [2]]}, 400, "must specify batch-size 1 due to requirements of sequence batcher"),
        ("total", "x" * 129, {}, 501, "cannot be longer than 128 characters"),
        ("total", 1 << 64, {}, 400, "sequence_id"),
        ("total", 1, {"others": {"sum": np.ones((1, 1), np.float32)}}, 400, "unexpected inference input 'sum'"),
        ("controlled", "text", {}, 400, "sequence batching control 'ID' data-type is 'TYPE_STRING'"),
    ],
)
def test_a_bad_step_gets_tritons_error_and_opens_nothing(server, model, sequence_id, options, code, fragment):
    before = status(server, model)["open_sequences"]
    got_code, message = refusal(post_step(server, model, sequence_id, **{"x": 1, "start": True} | options))
    assert (got_code, fragment in message) == (code, True), message
    assert status(server, model)["open_sequences"] == before


def test_the_banner_and_edge_bench_send_whole_sequences(server, store):
    command = server.wait_for_log(r"Try:\n  (.+)")[1]
    assert "sequence_id" in command and b'"outputs"' in subprocess.check_output(command, shell=True, timeout=60)
    (spec,) = read(store / "total")
    body, length = encode_request([from_array("x", "FP32", np.float32([[3]]))], binary=True)
    requests = encoded(spec, [Call("", "/v2/models/total/infer", {HEADER_LENGTH: str(length)}, body)], 3)
    assert len(set(requests)) == 3
    for request in requests:
        with server.connect() as connection:
            connection.sendall(request.replace(b"Host:", b"Connection: close\r\nHost:"))
            assert connection.makefile("rb").read().endswith(np.float32(3).tobytes())


def test_a_model_without_sequences_ignores_the_parameters(server):
    assert y(post_step(server, "plain", 5, [[1, 1, 1, 1]])) == [3, 3, 3, 3]
    assert status(server, "plain")["open_sequences"] is None


def test_a_failure_that_its_caller_waited_for_loses_nothing(server):
    post_step(server, "total", "patient", 1, start=True)
    assert post_step(server, "total", "patient", [1, 2]).status_code == 400
    assert "the model rejected" in refusal(post_step(server, "total", "patient", graphs.TRIGGER, end=True))[1]
    assert y(post_step(server, "total", "patient", 2, end=True)) == [3]
    assert START_FLAG in refusal(post_step(server, "total", "patient", 2))[1]


def test_a_start_that_fails_does_not_leave_the_old_state(server):
    post_step(server, "total", "again", 1, start=True)
    assert post_step(server, "total", "again", graphs.TRIGGER, start=True).status_code == 400
    assert START_FLAG in refusal(post_step(server, "total", "again", 2))[1]


def test_a_failure_on_a_stream_ends_its_sequence_and_no_other(stub):
    steps = [("a", 1, True), ("b", 10, True), ("a", graphs.TRIGGER, False), ("a", 2, False), ("b", 20, False)]
    answers = streamed(
        stub, [step_message("total", name, x, start=start) for name, x, start in [*steps, ("a", 5, True)]]
    )
    assert [answers[index] for index in (0, 1, 4, 5)] == [1, 10, 30, 5]
    assert "the model rejected" in answers[2]
    assert f"{START_FLAG}: it has ended because an earlier step failed (the model rejected" in answers[3]


def test_a_message_that_cannot_be_read_ends_the_sequences_of_its_stream(server, stub):
    post_step(server, "total", "elsewhere", 1, start=True)
    messages = [step_message("total", "torn", 1, start=index == 0) for index in range(3)]
    messages[1].raw_input_contents[0] = b"\0"
    assert "a message of its stream could not be read" in streamed(stub, messages)[2]
    assert y(post_step(server, "total", "elsewhere", 1, end=True)) == [2]


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_steps_of_a_stream_run_in_order_however_long_each_takes_to_decode(stub, compression):
    values, messages = [1, 2, 3, 4, 5, 6], []
    for value in values:
        messages.append(message := step_message("total", "ordered", value, start=value == 1, end=value == 6))
        if value % 2:
            # Typed contents are decoded on a thread.
            del message.raw_input_contents[:]
            message.inputs[0].shape[1] = 100_000
            message.inputs[0].contents.fp32_contents.extend([value] + [0] * 99_999)
    assert streamed(stub, messages, compression=compression) == np.cumsum(values).tolist()


def test_an_ensemble_passes_steps_on_and_hides_no_gap_or_repeat_from_its_member(server, stub):
    def steps(*values):
        return streamed(stub, [step_message("pipeline", 9, x, start=not index) for index, x in enumerate(values)])

    assert steps(1, 2, 3) == [1, 3, 6]
    # The second never reaches the member with state.
    assert "an earlier step failed (in ensemble 'pipeline'" in steps(1, 13, 2)[2]
    assert y(post_step(server, "pipeline", 9, 6, start=True)) == [6]
    assert post_step(server, "pipeline", 9, 13).status_code == 400
    assert y(post_step(server, "pipeline", 9, 1)) == [7]
    # This one fails only after the member has applied it.
    assert post_step(server, "pipeline", 9, 6).status_code == 400
    assert "a step was applied, but the request that it was part of" in refusal(post_step(server, "pipeline", 9, 1))[1]


def test_a_step_whose_caller_left_ends_its_sequence(server):
    post_step(server, "total", "left", 1, start=True)
    before = metric(server, "nv_inference_request_failure", model="total", reason="CANCELED")
    with pytest.raises(httpx.ReadTimeout):
        post_step(server, "total", "left", -400_000, timeout=0.02)
    server.wait_until(lambda: metric(server, "nv_inference_request_failure", model="total", reason="CANCELED") > before)
    assert "an earlier step failed (the caller left)" in refusal(post_step(server, "total", "left", 1, end=True))[1]


def test_a_step_that_was_applied_but_whose_answer_was_lost_is_not_applied_again(server, stub):
    before = status(server, "controlled")["totals"]["rows"]
    with grpc_calls.open_stream(stub) as (send, _):
        # Replies keep their order, so the second waits behind the first.
        send(step_message("total", "ahead", -1_000_000, start=True, end=True))
        send(step_message("controlled", 77, 1, start=True))
        server.wait_until(lambda: status(server, "controlled")["totals"]["rows"] > before)
    server.wait_until(lambda: metric(server, "nv_inference_request_failure", model="controlled", reason="CANCELED"))
    assert "a step was applied, but its answer was lost" in refusal(post_step(server, "controlled", 77, 1))[1]


def test_steps_beyond_the_queue_size_are_refused_and_none_after_the_gap_runs(stub):
    messages = [step_message("total", "flood", -300_000 if index == 0 else 1, start=index == 0) for index in range(230)]
    answers = streamed(stub, messages)
    assert answers[:201] == list(range(-300_000, -299_799))
    assert "Exceeds maximum queue size" in answers[201]
    assert all(isinstance(answer, str) for answer in answers[201:])


def test_state_may_grow_and_sequences_are_bounded_and_expire(server):
    assert status(server, "brief")["state"] == "on_demand"
    assert y(post_step(server, "brief", 1, 5, start=True)) == [5]
    assert y(post_step(server, "brief", 1, 6)) == [5, 6]
    assert y(post_step(server, "brief", 2, 7, start=True)) == [7]
    code, message = refusal(post_step(server, "brief", 3, 8, start=True))
    assert (code, "maxSequences" in message) == (503, True)
    assert server.client.get("/status").json()["memory"]["request_bytes"] > 0
    server.wait_until(lambda: status(server, "brief")["open_sequences"] == 0)
    assert START_FLAG in refusal(post_step(server, "brief", 1, 6))[1]


def test_open_sequences_finish_on_their_version_and_an_unload_ends_them(server, store):
    def load(version, scale):
        graphs.save(recurrent.total(scale), store / "reloaded" / version / "model.onnx")
        assert server.client.post("/v2/repository/models/reloaded/load").status_code == 200

    for name in ("old", "restarted"):
        post_step(server, "reloaded", name, 1, start=True)
    (first,) = server.worker_pids("reloaded")
    load("1", 10.0)
    assert metric(server, "edge_retired_sequences", model="reloaded") == 2
    assert y(post_step(server, "reloaded", "restarted", 1, start=True)) == [10]
    assert y(post_step(server, "reloaded", "old", 1)) == [2]
    load("2", 100.0)
    assert y(post_step(server, "reloaded", "new", 1, start=True)) == [100]
    assert y(post_step(server, "reloaded", "restarted", 1)) == [20]
    assert y(post_step(server, "reloaded/versions/1", "old", 1, end=True)) == [3]
    server.wait_until(lambda: first not in server.worker_pids("reloaded"), "the old worker's end")
    assert server.client.post("/v2/repository/models/reloaded/unload").status_code == 200
    assert server.worker_pids("reloaded") == []
    assert post_step(server, "reloaded", "new", 1).status_code == 404


def test_without_state_batch_axis_keeps_the_graphs_shapes_for_any_number_of_rows(server):
    session = onnxruntime.InferenceSession(recurrent.voice_like().SerializeToString())

    def run(rows):
        random = np.random.default_rng(rows)
        inputs = {"x": random.random((rows, 4), np.float32), "h": random.random((2, rows, 4), np.float32)}
        inputs["rate"] = np.array((16000, 8000)[rows % 2])
        got = outputs_of(server.infer("carried", **inputs))
        for name, expected in zip(("y", "hn"), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(got[name], expected, atol=1e-5, strict=True)

    # They wait for the load together. The last is moved on a thread, and split.
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run, [1, 2, 3, 4, 5, 3100]))
    assert server.client.get("/v2/models/carried").json()["inputs"][1]["shape"] == [2, -1, 4]
    wrong = server.infer("carried", x=np.ones((1, 4), np.float32), h=np.ones((1, 2, 4), np.float32), rate=np.array(1))
    assert "Expected [2,-1,4], got [1,2,4]" in wrong.text


def test_shutdown_answers_the_steps_that_it_holds_and_waits_for_no_open_sequence(server, stub):
    with grpc_calls.open_stream(stub) as (send, replies):
        for index in range(3):
            send(step_message("total", "last", -200_000, start=index == 0))
        server.wait_until(lambda: status(server, "total")["queued_requests"] == 2)
        server.process.terminate()
        assert [grpc_calls.answer(next(replies).infer_response).item() for _ in range(3)] == [-2e5, -4e5, -6e5]
    assert server.process.wait(20) == 0
