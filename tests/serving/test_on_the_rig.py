"""A real server whose workers use ONNX Runtime's CUDA provider, on the test rig."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

from bench.networks import resnet50
from tests.support import graphs
from tests.support.cuda_rig import Rig, needs_rig
from tests.support.puppets import Call, add_model
from tests.support.scrape import metric
from tests.support.server import Server, outputs_of, tensor, wait_until

pytestmark = needs_rig

FAST = {"deviceType": "gpu", "overlapCopies": True, "cudaGraphs": True}
ALL_ON = dict.fromkeys(["binding", "pageLocking", "overlapCopies", "cudaGraphs"], "on")
ALONE = onnxruntime.InferenceSession(graphs.mlp().SerializeToString(), providers=["CPUExecutionProvider"])


def row(seed):
    return np.random.default_rng(seed).standard_normal((1, 16)).astype(np.float32)


def workers_of(server, name):
    return next(model for model in server.client.get("/status").json()["models"] if model["name"] == name)["workers"]


def assert_answered(call, seed):
    reply = call.reply()
    assert reply.status == 200, reply
    np.testing.assert_allclose(reply.content, ALONE.run(None, {"x": row(seed)})[0][0], atol=5e-3)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("rig"), gpus=2)


@pytest.fixture(scope="module")
def server(tmp_path_factory, rig):
    repository = tmp_path_factory.mktemp("models")
    add_model(repository, "fast", graphs.mlp(), **FAST)
    add_model(repository, "spread", graphs.mlp(), deviceType="auto", deviceIds="all", minWorkers=3)
    with Server(repository, "--no-allow-grpc", env=rig.env) as server:
        server.wait_until(lambda: len(server.worker_pids("spread")) == 3)
        yield server


def test_device_ids_all_deals_workers_over_every_gpu(server):
    assert [worker["device"] for worker in workers_of(server, "spread")] == ["cuda:0", "cuda:1", "cuda:0"]


@pytest.mark.parametrize(("model", "path"), [("fast", "graph"), ("spread", "bound")])
def test_concurrent_callers_each_get_their_own_answer(server, model, path):
    with ThreadPoolExecutor(24) as threads:
        replies = list(threads.map(lambda seed: server.infer(model, x=row(seed)), range(240)))
    for seed, reply in enumerate(replies):
        np.testing.assert_allclose(outputs_of(reply)["y"], ALONE.run(None, {"x": row(seed)})[0], atol=5e-3)
    assert any(worker["runs_by_path"].get(path) for worker in workers_of(server, model))


def hold_two(server, rig, first, second):
    """Leaves two lone requests on the card, both copied in and neither done. `first` is given the attempt."""
    for attempt in range(50):
        # So that the next batch is expected to be one request as well.
        for _ in range(2):
            server.infer("fast", x=row(0))
        rig.calls()
        rig.hold.touch()
        calls = [Call(server, "fast", [tensor("x", x)]) for x in (first(attempt), second)]
        copied = []

        def has_settled(copied=copied):
            copied += rig.calls("copy_in")
            return len(copied) == 2 or metric(server, "nv_inference_pending_request_count", model="fast")

        wait_until(has_settled)
        # On a slow machine the first run may have been given up on before the second request came.
        if len(copied) == 2:
            return calls
        rig.hold.unlink()
        for call in calls:
            call.reply()
    pytest.fail("the second batch was never staged")


def test_the_next_batch_is_staged_while_the_card_is_busy(server, rig):
    calls = hold_two(server, rig, lambda _: row(1), row(2))
    rig.hold.unlink()
    assert_answered(calls[0], 1)
    assert_answered(calls[1], 2)


def test_a_request_that_breaks_the_card_does_not_take_the_batch_beside_it_along(server, rig):
    def poison(attempt):
        """Each is new, since the repeat of one that has ended workers is refused without a run."""
        return np.array([[graphs.TRIGGER] * 15 + [attempt]], np.float32)

    culprit, innocent = hold_two(server, rig, poison, row(1))
    rig.hold.unlink()
    assert "this request crashes the model: 3 workers ended on it" in culprit.reply().content
    assert_answered(innocent, 1)


@pytest.mark.hub
def test_resnet50_and_minilm_take_every_fast_path(tmp_path):
    """The rig cannot compute these, so every answer is zeros, and only a configured batch size batches them."""
    add_model(tmp_path / "models", "resnet", resnet50(np.random.default_rng(0)), batchSize=4, **FAST)
    path = add_model(tmp_path / "models", "minilm", batchSize=4, **FAST)
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    rig = Rig(tmp_path, blank=True)

    def ids(length):
        return dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], np.ones((3, length), np.int64))

    with Server(tmp_path / "models", "--no-allow-grpc", env=rig.env) as server:
        assert len(rig.calls("convolution")) >= 53
        assert outputs_of(server.infer("resnet", x=np.ones((1, 3, 224, 224), np.float32)))["y"].shape == (1, 1000)
        copy_in, graph, copy_out = rig.calls("copy_in", "graph", "copy_out", "convolution", "kernel")
        assert graph["steps"] > 100
        assert len({copy_in["stream"], graph["stream"], copy_out["stream"]}) == 3
        for length in (16, 9, 9):
            assert outputs_of(server.infer("minilm", **ids(length)))["last_hidden_state"].shape == (3, length, 384)
        (resnet,), (minilm,) = workers_of(server, "resnet"), workers_of(server, "minilm")
        assert resnet["fast_paths"] == minilm["fast_paths"] == ALL_ON
        assert minilm["runs_by_path"] == {"graph": 1, "copied": 1, "overlapped": 1}
        assert server.infer("minilm", **ids(9) | {"input_ids": np.full((3, 9), 30522)}).status_code == 400
