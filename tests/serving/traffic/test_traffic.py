"""Splits and shadows on a real server. Version N of `net` is y = N * x, so an answer names its version."""

import gzip
import json
import os
import signal
from collections import Counter

import numpy as np
import pytest
import tritonclient.grpc as grpcclient

from edge.core.errors import LoadError
from edge.repository.sources.model_reader import read_folder
from tests.support import graphs, recurrent, text_models
from tests.support.control import Traffic, ask, control, pids, put_model, scale_of
from tests.support.ensembles import add_ensemble, chain
from tests.support.puppets import Puppet
from tests.support.scrape import metric
from tests.support.server import Server, outputs_of

FLAGS = ("--enable-model-api", "--load-model", "*")
#: `make check-traffic` raises these.
CALLS, CHANGES = (5000, 100) if os.environ.get("FULL_TRAFFIC") else (30, 12)
TEXT_CALLS = {
    "/embed": {"inputs": "a"},
    "/v1/embeddings": {"input": "a", "model": "text"},
    "/rerank": {"query": "a", "texts": ["b"]},
    "/v2/rerank": {"query": "a", "documents": ["b"], "model": "ranker"},
}
ROW = np.ones((1, 4), np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    for version in (1, 2):
        put_model(store / "net", version, "defaultVersion: 1", str(version))
        put_model(store / "lazy", version, "minWorkers: 0\nshadow: 2", str(version))
        graphs.save(recurrent.total(version), store / "sum" / str(version) / "model.onnx")
        text_models.write_model(store / "text" / str(version), text_models.embedder(), text_models.EMBEDDER_FILES)
        text_models.write_model(store / "ranker" / str(version), text_models.scorer(1), text_models.scorer_files("A"))
    (store / "sum" / "model-config.yaml").write_text("state: {sum: next}")
    put_model(store / "net", 1.00001, version="3")
    renamed = graphs.build([graphs.node("Mul", ["z", "k"], ["y"])], [graphs.value("z")], [graphs.value("y")], k=4.0)
    graphs.save(renamed, store / "net" / "4" / "model.onnx")
    add_ensemble(store, "pipeline", chain("net"))
    puppets = [Puppet(folder, version) for folder in [tmp_path_factory.mktemp("puppet")] for version in "12"]
    puppets[0].path.parent.parent.rename(store / "puppet")
    with Server(store, *FLAGS, "--max-loaded-models", "1") as server:
        server.first, server.second = puppets
        yield server


@pytest.fixture(autouse=True)
def plain_again(request):
    yield
    if "server" in request.fixturenames:
        for model in ("net", "sum", "text", "ranker", "puppet"):
            assert request.getfixturevalue("server").client.delete(f"/models/{model}/traffic").status_code == 200


def put(server, model="net", **body):
    reply = server.client.put(f"/models/{model}/traffic", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def standing(server, model="net"):
    return next((each for each in server.client.get("/status").json()["traffic"] if each["name"] == model), None)


def settled(server, count, model="net"):
    def read():
        shadow = standing(server, model)["shadow"]
        return shadow["compared"] + shadow["copies"]["failures"] + shadow["dropped"] == count and shadow

    return server.wait_until(read, "the copies to be compared")


def versions_by_dialect(server, client):
    """One call in each. Where answers name their version, they are checked."""
    infer, predict = ask(server, "net"), server.client.post("/predictions/net", json=[[1, 1, 1, 1]])
    called = client.infer("net", [grpcclient.InferInput("x", [1, 4], "FP32").set_data_from_numpy(ROW)])
    replies = {path: server.client.post(path, json=body).raise_for_status() for path, body in TEXT_CALLS.items()}
    found = {name: reply.headers["edge-model-version"] for name, reply in replies.items()}
    for dialect, version, answer in (
        ("infer", infer.headers["edge-model-version"], outputs_of(infer)["y"]),
        ("predictions", predict.headers["edge-model-version"], predict.json()),
        ("grpc", called.get_response().model_version, called.as_numpy("y")),
    ):
        assert np.ravel(answer)[0] == int(version)
        found[dialect] = version
    return found


def test_dialects_that_take_turns_each_get_their_share_and_are_told_the_version(server):
    for model in ("net", "text", "ranker"):
        put(server, model, weights={"1": 90, "2": 10})
    with grpcclient.InferenceServerClient(server.grpc_address) as client:
        seen = Counter(pair for _ in range(CALLS) for pair in versions_by_dialect(server, client).items())
    seconds = {dialect: count for (dialect, version), count in seen.items() if version == "2"}
    print(f"Of {CALLS} calls in each dialect, version 2 answered {seconds}")
    assert len(seconds) == 3 + len(TEXT_CALLS)
    assert all(abs(count - 0.1 * CALLS) <= max(2, 0.02 * CALLS) for count in seconds.values())
    assert {scale_of(server, "net/versions/2") for _ in range(3)} == {2}
    assert metric(server, "edge_traffic_share", model="net", version="2") == 0.1


def test_the_text_routes_are_shadowed(server):
    put(server, "text", shadow="1")
    assert server.client.post("/embed", json={"inputs": ["a b", "c"]}).status_code == 200
    assert [settled(server, 1, "text")[key] for key in ("compared", "differing")] == [1, 0]


def test_a_body_runs_on_the_version_whose_signature_it_was_read_by(server):
    put(server, weights={"1": 1, "4": 1})
    small, zipped = b"[[1, 1, 1, 1]]", {"content-encoding": "gzip"}
    replies = [server.client.post("/predictions/net", content=small) for _ in range(6)]
    replies += [server.client.post("/predictions/net", content=gzip.compress(small), headers=zipped) for _ in range(6)]
    assert {(reply.headers["edge-model-version"], reply.json()[0][0]) for reply in replies} == {("1", 1), ("4", 4)}


def test_an_error_names_its_version_too(server):
    refused = server.infer("net/versions/2", wrong=ROW)
    assert (refused.status_code, refused.headers["edge-model-version"]) == (400, "2")
    assert "edge-model-version" not in ask(server, "absent").headers


def test_a_call_that_cannot_be_decoded_counts_for_the_version_that_would_have_run_it(server):
    def failures():
        models = server.client.get("/status").json()["models"]
        return Counter({each["version"]: each["totals"]["failures"] for each in models if each["name"] == "net"})

    put(server, weights={"2": 1})
    before = failures()
    for path in ("/predictions/net", "/v2/models/net/infer"):
        assert server.client.post(path, json={"other": 1}).status_code == 400
    assert failures() - before == {"2": 2}


def test_a_shadow_or_a_version_with_no_share_is_not_the_default_for_being_the_newest(server):
    assert put(server, "sum", shadow="2")["defaultVersion"] == "1"
    assert put(server, "sum", weights={"1": 1, "2": 0})["defaultVersion"] == "1"
    assert put(server, "sum")["defaultVersion"] == "2"


def test_a_new_lease_does_not_inherit_a_shadows_score(server):
    put(server, shadow="2")
    assert scale_of(server, "net") == 1 and settled(server, 1)["differing"] == 1
    put(server, shadow="2", leaseSecs=600)
    assert standing(server)["shadow"]["compared"] == 0
    assert scale_of(server, "net") == 1 and settled(server, 1)["differing"] == 1
    put(server, shadow="2", leaseSecs=600)
    assert standing(server)["shadow"]["compared"] == 1


def test_a_shadow_that_loads_on_demand_unloads_no_other(server):
    assert scale_of(server, "lazy") == 1
    workers = pids(server, "lazy")
    assert {scale_of(server, "lazy") for _ in range(3)} == {1}
    assert settled(server, 4, "lazy")["dropped"] == 4 and pids(server, "lazy") == workers


def test_an_ensembles_steps_are_split_among_versions_that_fit_it(server):
    put(server, weights={"1": 1, "2": 1, "4": 1})
    assert {scale_of(server, "pipeline") for _ in range(9)} == {1, 2}


def test_changes_under_load_fail_no_request(server):
    with Traffic(server, "net", {1, 2}) as traffic:
        for number in range(CHANGES):
            put(server, weights={"1": number % 2, "2": 1 - number % 2}, shadow=[None, 2, "3"][number % 3])
            traffic.wait_for(2 - number % 2)


def test_a_sequence_stays_on_its_version_and_is_not_copied(server):
    put(server, "sum", weights={"1": 1, "2": 1}, shadow="1")
    scales = [outputs_of(recurrent.post_step(server, "sum", name, 1, start=True))["y"].item() for name in "abcd"]
    assert set(scales) == {1, 2}
    for total, weights in ((2, {"1": 1, "2": 1}), (3, {"2": 1}), (4, {})):
        put(server, "sum", weights=weights, shadow="1")
        answers = [outputs_of(recurrent.post_step(server, "sum", name, 1))["y"].item() for name in "abcd"]
        assert answers == [total * scale for scale in scales]
    assert settled(server, 0, "sum")["open"] == 0


def test_the_share_of_a_version_that_is_down_goes_to_the_others_and_the_server_stays_ready(server):
    put(server, "puppet", weights={"1": 1, "2": 1})
    server.second.set("hold-load")
    os.kill(*pids(server, "puppet/2"), signal.SIGKILL)
    server.wait_until(lambda: standing(server, "puppet")["shares"] == {"1": 1}, "version 2 to be missed")
    assert {server.infer("puppet", data=["a"]).headers["edge-model-version"] for _ in range(4)} == {"1"}
    assert server.is_ready() and server.is_ready("puppet") and not server.is_ready("puppet/versions/2")
    server.second.clear("hold-load")
    server.wait_until(lambda: standing(server, "puppet")["shares"] == {"1": 0.5, "2": 0.5}, "version 2 to be back")


@pytest.mark.parametrize(
    ("form", "counts", "problem"),
    [
        ({"shadow": "3"}, (5, 0, 0), ""),
        ({"shadow": "3", "tolerance": 0}, (5, 5, 0), "output 'y' differs"),
        ({"shadow": "2"}, (5, 5, 0), "output 'y' differs"),
        ({"shadow": "4"}, (0, 0, 5), "a copy failed with 400"),
    ],
)
def test_a_shadow_is_compared_and_answers_nobody(server, form, counts, problem):
    put(server, **form)
    assert {scale_of(server, "net", 7) for _ in range(5)} == {1}
    assert server.infer("net", wrong=ROW).status_code == 400 and scale_of(server, "net/versions/1") == 1
    shadow = settled(server, 5)
    assert (shadow["compared"], shadow["differing"], shadow["copies"]["failures"]) == counts
    assert (shadow["last_problem"], shadow["live"]["failures"]) == (problem, 1)
    assert sum(shadow["live"]["latency_counts"]) == sum(shadow["copies"]["latency_counts"]) == counts[0]
    assert metric(server, "edge_shadow_requests_total", model="net", outcome="differed") == counts[1]


def test_a_stuck_shadow_holds_a_few_copies_and_delays_no_caller(server):
    put(server, "puppet", weights={"1": 1}, shadow="2")
    server.first.set("gate")
    assert {server.infer("puppet", data=["wait gate"]).status_code for _ in range(40)} == {200}
    shadow = standing(server, "puppet")["shadow"]
    assert (shadow["open"], shadow["dropped"]) == (32, 8)
    server.second.set("gate")
    assert settled(server, 40, "puppet")["compared"] == 32


def test_a_lease_outlasts_a_load_and_then_ends_by_itself(server):
    put(server, weights={"2": 1}, leaseSecs=600)
    assert control(server, "load", "net").status_code == 200 and scale_of(server, "net") == 2
    assert 0 < put(server, weights={"2": 1}, leaseSecs=0.05)["leaseSecs"] <= 0.05
    server.wait_until(lambda: scale_of(server, "net") == 1, "the lease to end")


@pytest.mark.parametrize(
    ("body", "status", "fragment"),
    [
        ({"weights": {"9": 1}}, 404, "no version '9' (served: 1, 2, 3, 4)"),
        ({"shadow": ""}, 404, "no version ''"),
        ({"weights": {"1": 0}}, 400, "all are 0"),
        ({"weights": {"1": -1}}, 400, ">= 0"),
        ({"weight": {"1": 1}}, 400, "unknown field `weight`"),
        ({"defaultVersion": 2, "leaseSecs": 1}, 400, "under a lease"),
        ({"leaseSecs": 1, "ifLeased": True}, 409, "the lease has ended"),
        ([], 400, "expected JSON such as"),
    ],
)
def test_a_bad_change_is_refused_and_changes_nothing(server, body, status, fragment):
    before = put(server, weights={"2": 1})
    reply = server.client.put("/models/net/traffic", json=body)
    assert reply.status_code == status and fragment in reply.json()["message"]
    assert server.client.get("/models/net/traffic").json() == before == put(server, **before)


def test_a_saved_split_wins_over_the_files_through_a_restart_and_a_lease_does_not(tmp_path):
    for version in (1, 2, 3):
        put_model(tmp_path / "store/net", version, "defaultVersion: 1\ntraffic: {1: 0, 2: 5, 7: 5}", str(version))
    arguments = (tmp_path / "store", *FLAGS, "--no-allow-grpc", "--state-dir", tmp_path / "state")
    with Server(*arguments) as server:
        server.wait_until(lambda: scale_of(server, "net") == 2)
        server.wait_for_log("names version 7, which is not served")
        put(server, weights={"3": 1}, shadow="2")
        put(server, weights={"1": 1}, leaseSecs=600)
    with Server(*arguments, "--no-express") as server:
        server.wait_until(lambda: ask(server, "net").headers["edge-model-version"] == "3")
        assert server.client.delete("/models/net/3").status_code == 200 and scale_of(server, "net") == 1
        assert json.loads((tmp_path / "state/state.json").read_text())["traffic"]["net"]["weights"] == {}
        assert server.client.delete("/models/net/traffic").json()["weights"] == {"1": 0, "2": 5, "7": 5}


def test_versions_in_a_file_are_read_as_they_are_written(tmp_path):
    put_model(tmp_path, 1, "defaultVersion: 1\nshadow: 1.10\ntraffic: {1.10: 5}", "1")
    (spec,) = read_folder("net", tmp_path, None)
    assert (spec.settings.default_version, spec.settings.shadow, spec.settings.traffic) == ("1", "1.10", {"1.10": 5})


@pytest.mark.parametrize(
    ("text", "fragment"),
    [
        ("defaultVersion: 11", "defaultVersion is '11', but the model serves only 1"),
        ("traffic: {1: 0}", "all weights are 0"),
        ("traffic: {1: 90%}", "traffic.1: expected a number"),
        ("traffic: {1:90, 2:10}", "traffic.1:90: expected a number"),
        ("shadow: '../x'", "version '../x' is not allowed"),
    ],
)
def test_a_slip_in_a_file_fails_the_load(tmp_path, text, fragment):
    put_model(tmp_path, 1, text, "1")
    with pytest.raises(LoadError, match=fragment):
        read_folder("net", tmp_path, None)
