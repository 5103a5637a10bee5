import json

import numpy as np
import psutil
import pytest

from tests.support import graphs
from tests.support.control import EXPLICIT, Traffic, children, control, index, pids, put_model, scale_of
from tests.support.server import Server, outputs_of, tensor


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def server(store):
    with Server(store, *EXPLICIT) as server:
        yield server


def load(server, model):
    reply = control(server, "load", model)
    assert reply.status_code == 200, reply.text


@pytest.mark.timeout(600)
def test_fifty_reloads_under_load_fail_no_request(server, store):
    put_model(store / "busy", 1)
    load(server, "busy")
    processes = len(children(server))
    with Traffic(server, "busy", range(1, 52)) as traffic:
        for scale in range(2, 52):
            put_model(store / "busy", scale)
            load(server, "busy")
            assert scale_of(server, "busy") == scale
            assert server.is_ready()
            traffic.wait_for(scale)
    assert len(children(server)) == processes


@pytest.mark.timeout(600)
def test_a_hundred_loads_and_unloads_leave_memory_and_descriptors_flat(server, store):
    put_model(store / "cycled", 2)
    front, processes = psutil.Process(server.process.pid), len(children(server))

    def cycle(times):
        for _ in range(times):
            load(server, "cycled")
            assert scale_of(server, "cycled") == 2
            assert control(server, "unload", "cycled").status_code == 200
            assert len(children(server)) == processes
        return front.memory_info().rss, front.num_fds()

    memory_bytes, descriptors = cycle(10)
    later_bytes, later_descriptors = cycle(90)
    print(f"grew by {later_bytes - memory_bytes} bytes and {later_descriptors - descriptors} descriptors")
    # The last snapshot may still be being removed.
    server.wait_until(lambda: front.num_fds() <= descriptors, "descriptors to be as few as before")
    assert later_bytes - memory_bytes < 2 * 2**20


def test_a_bad_replacement_leaves_the_old_version_serving(server, store):
    folder = store / "kept"
    file = put_model(folder, 2)
    whole = file.read_bytes()
    load(server, "kept")
    before = pids(server, "kept")
    known_answer = {"inputs": [tensor("x", np.ones((1, 4), "f"))], "expected": [tensor("y", np.full((1, 4), 2, "f"))]}

    def wrong_answers():
        (folder / "warmup.json").write_text(json.dumps(known_answer))
        put_model(folder, 9)

    spoilers = [
        lambda: file.write_bytes(b""),
        lambda: file.write_bytes(whole[: len(whole) // 2]),
        wrong_answers,
        lambda: put_model(folder, 2, "batchSize: many"),
    ]
    with Traffic(server, "kept", [2]):
        for spoil in spoilers:
            spoil()
            reply = control(server, "load", "kept")
            assert reply.status_code == 500
            (entry,) = index(server, "kept")
            assert entry["state"] == "READY"
            assert entry["reason"].endswith(reply.json()["error"].removeprefix("failed to load 'kept'"))
            assert server.is_ready()
    assert pids(server, "kept") == before
    put_model(folder, 2, "")
    load(server, "kept")
    assert "reason" not in index(server, "kept")[0]


@pytest.mark.parametrize("place", ["graph", "subgraph"])
def test_weights_that_are_overwritten_in_place_do_not_reach_a_running_worker(server, store, place):
    table, inputs = np.ones((100_000, 4), np.float32), [graphs.value("x", ["n"], "INT64")]
    model = graphs.build([graphs.node("Gather", ["table", "x"], ["y"])], inputs, [graphs.value("y")], table=table)
    if place == "subgraph":
        branch = graphs.build([graphs.node("Gather", ["t", "x"], ["z"])], [], [graphs.value("z")], t=table).graph
        nodes = [
            graphs.node("ReduceMax", ["x"], ["largest"], keepdims=0),
            graphs.node("Cast", ["largest"], ["choice"], to=graphs.ELEMENT_TYPES["BOOL"]),
            graphs.node("If", ["choice"], ["y"], then_branch=branch, else_branch=branch),
        ]
        model = graphs.build(nodes, inputs, [graphs.value("y")])
    weights = graphs.save(model, store / place / "model.onnx", external=True).with_name("weights.bin")
    load(server, place)
    for content in (bytes(weights.stat().st_size), b""):
        weights.write_bytes(content)
        assert outputs_of(server.infer(place, x=np.array([5000])))["y"].tolist() == [[1] * 4]
