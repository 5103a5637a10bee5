"""The response cache on a real server, with a handler that writes down every run."""

import json

import numpy as np
import pytest
import tritonclient.grpc as grpcclient

from tests.support import graphs
from tests.support.puppets import Puppet, add_model
from tests.support.server import Server, outputs_of, tensor

SIZE_BYTES = 64 << 20
LEVELS = "dynamic_batching {priority_levels: 2 default_priority_level: 2} response_cache {enable: true}"
PIPELINE = """platform: "ensemble" response_cache {enable: true}
input {name: "x" data_type: TYPE_FP32 dims: [-1, 4]} output {name: "y" data_type: TYPE_FP32 dims: [-1, 4]}
ensemble_scheduling {
  step {model_name: "member" model_version: -1 input_map {key: "x" value: "x"} output_map {key: "y" value: "y"}}
}"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    puppet = Puppet(repository, jobQueueSize=4, batchSize=1)
    (puppet.path.parent / "config.pbtxt").write_text(LEVELS)
    puppet.affine = add_model(repository, "affine", responseCache=True)
    puppet.member = add_model(repository, "member")
    (repository / "pipeline" / "1").mkdir(parents=True)
    (repository / "pipeline" / "config.pbtxt").write_text(PIPELINE)
    flags = ("--cache-config", f"local,size={SIZE_BYTES}", "--enable-model-api", "--load-model", "*")
    with Server(repository, *flags) as puppet.server:
        yield puppet


def counts(server, name):
    (stats,) = server.client.get(f"/v2/models/{name}/stats").json()["model_stats"]
    found = {key: value["count"] for key, value in stats["inference_stats"].items()}
    keys = ("success", "queue", "cache_hit", "cache_miss", "compute_infer", "fail")
    return np.array([*(found[key] for key in keys), stats["execution_count"]])


def test_a_repeat_is_not_run_on_any_protocol_and_counts_as_in_triton(model):
    server, x = model.server, np.full((1, 4), 7, np.float32)
    before = counts(server, "affine")
    first, second = (outputs_of(server.infer("affine", x=x))["y"] for _ in range(2))
    with grpcclient.InferenceServerClient(server.grpc_address) as client:
        third = client.infer("affine", [grpcclient.InferInput("x", [1, 4], "FP32").set_data_from_numpy(x)])
        assert client.get_model_config("affine").config.response_cache.enable
    assert first.tolist() == second.tolist() == third.as_numpy("y").tolist()
    assert (counts(server, "affine") - before).tolist() == [3, 3, 2, 1, 1, 0, 1]
    page = server.client.get("/metrics").text
    assert f'nv_cache_num_hits_per_model{{model="affine",version="1"}} {before[2] + 2}\n' in page


def test_a_long_pipeline_of_hits_is_answered(model):
    body = json.dumps({"inputs": [tensor("x", np.ones((1, 4), np.float32))]})
    head = f"POST /v2/models/affine/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    with model.server.connect() as connection:
        connection.sendall((f"{head}\r\n{body}" * 400 + f"{head}Connection: close\r\n\r\n{body}").encode())
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 401


@pytest.mark.parametrize("text", ["small", "large" * 20_000], ids=["small", "hashed on the thread"])
def test_identical_requests_in_flight_run_once_though_the_first_caller_leaves(model, text):
    running, before = model.occupy(), counts(model.server, model.name)
    first, *others = (model.send(text) for _ in range(3))
    first.leave()
    model.server.wait_until(lambda: counts(model.server, model.name)[5] > before[5], "the caller to be missed")
    model.release(running)
    assert [call.reply()[:2] for call in [*others, model.send(text)]] == [(200, [text])] * 3
    assert len(model.runs_of(text)) == 1


def test_a_request_that_all_have_left_is_not_run(model):
    running, before = model.occupy(), counts(model.server, model.name)
    for call in [model.send("abandoned") for _ in range(2)]:
        call.leave()
    model.server.wait_until(lambda: counts(model.server, model.name)[5] == before[5] + 2, "both to be missed")
    model.release(running)
    assert model.ask("later").status == 200 and not model.runs_of("abandoned")


def test_neither_a_short_timeout_nor_a_low_priority_is_passed_on(model):
    running = model.occupy()
    calls = [model.send("other"), model.send("same")]
    hasty = [model.send("same", parameters={"timeout": 100_000}) for _ in range(2)]
    calls.append(model.send("same", parameters={"priority": 1}))
    assert all("Request timeout expired" in call.reply().content for call in hasty)
    model.release(running)
    assert [call.reply().status for call in calls] == [200] * 3
    assert model.history()[-2:] == ["same", "other"] and len(model.runs_of("same")) == 1


def test_waiting_for_anothers_run_is_bounded_like_the_queue(model):
    running = model.occupy()
    calls = [model.send("popular") for _ in range(8)]
    assert "Exceeds maximum queue size" in model.ask("popular").content
    model.release(running)
    assert {call.reply().status for call in calls} == {200}


def test_a_failure_is_not_stored(model):
    replies = [model.server.infer(model.name, data=["fits"]) for _ in range(2)]
    assert all(reply.status_code >= 400 for reply in replies) and len(model.runs_of("fits")) == 2


def test_a_reload_gives_the_new_models_answer(model):
    server, x = model.server, np.ones((1, 4), np.float32)
    old = outputs_of(server.infer("affine", x=x))["y"]
    graphs.save(graphs.affine(scale=3), model.affine)
    assert server.client.post("/v2/repository/models/affine/load").status_code == 200
    assert (outputs_of(server.infer("affine", x=x))["y"] != old).all()


def test_its_whole_size_is_in_the_budget(model):
    status = model.server.client.get("/status").json()
    assert status["memory"]["server_bytes"] > SIZE_BYTES + (96 << 20)
    assert "edge_cache_bytes 0\n" not in model.server.client.get("/metrics?name[]=edge_cache_bytes").text


def test_an_ensembles_hit_skips_its_member_until_that_is_reloaded(model):
    server, x = model.server, np.full((1, 4), 5, np.float32)
    old, before = outputs_of(server.infer("pipeline", x=x))["y"], counts(server, "member")
    assert (outputs_of(server.infer("pipeline", x=x))["y"] == old).all() and (counts(server, "member") == before).all()
    graphs.save(graphs.affine(scale=3), model.member)
    assert server.client.post("/v2/repository/models/member/load").status_code == 200
    assert (outputs_of(server.infer("pipeline", x=x))["y"] != old).all()
