"""Requests that share a batch, or must not, on a real server in both lanes."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import tritonclient.http as triton

from tests.support import graphs
from tests.support.server import Server, outputs_of, tensor

# A partial batch outwaits any test, so these models run exactly when their batch is full.
WHEN_FULL = "maxBatchDelay: 50000\nbatchSize: {}"
UNBATCHED = {
    "mean": (graphs.mean_over_rows, {"x": (3, 4)}),
    "cumsum": (graphs.cumsum, {"x": (3, 4)}),
    "detector": (graphs.empty_detector, {"x": (3, 4)}),
    "voice": (graphs.voice, {"x": (1, 5), "scales": (3,)}),
    "state": (graphs.state_on_axis_one, {"x": (2, 4), "state": (2, 2, 4)}),
    "scalar": (graphs.scalar_input, {"x": (2, 4), "gain": ()}),
    "fixed": (graphs.fixed_batch, {"x": (1, 4)}),
}
CLASSIFIERS = {"words": (("b", "a", "c"), np.float32), "numbers": ((30, 10, 20), np.float64)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    padded = "\npadding: {buckets: [4, 8], inputs: {ids: {}, mask: {}}, outputs: {tokens: {}}}"
    for name, graph, config in [
        ("gather", graphs.gather(), WHEN_FULL.format(8)),
        ("echo", graphs.identity(), WHEN_FULL.format(10)),
        ("lengths", graphs.identity(), WHEN_FULL.format(2)),
        ("text", graphs.identity("BYTES"), WHEN_FULL.format(3)),
        ("pair", graphs.sum_and_difference(), WHEN_FULL.format(3)),
        ("drops", graphs.drops_triggered_rows(), WHEN_FULL.format(3)),
        ("optional", graphs.optional_shift(), WHEN_FULL.format(2)),
        ("padded", graphs.text_encoder(), WHEN_FULL.format(3) + padded),
        ("default", graphs.affine(), ""),
        *((name, build(), "") for name, (build, _) in UNBATCHED.items()),
        *((name, graphs.sklearn_classifier(*options)[0], "") for name, options in CLASSIFIERS.items()),
    ]:
        graphs.save(graph, folder / name / "model.onnx")
        (folder / name / "model-config.yaml").write_text(config)
    return folder


@pytest.fixture(scope="module", params=["--express", "--no-express"])
def server(request, models):
    with Server(models, request.param) as server:
        yield server


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def runs(server, model):
    return server.client.get(f"/v2/models/{model}/stats").json()["model_stats"][0]["execution_count"]


def distinct(shapes):
    return [np.arange(np.prod(shape), dtype="f").reshape(shape) + 1000 * n for n, shape in enumerate(shapes, 1)]


def assert_echoed(server, model, arrays, expected_runs):
    before = runs(server, model)
    for sent, response in zip(arrays, at_once(lambda x: server.infer(model, x=x), arrays), strict=True):
        answer = outputs_of(response)["y"]
        assert answer.shape == sent.shape and answer.tolist() == sent.tolist()
    assert runs(server, model) - before == expected_runs


def test_one_index_out_of_range_fails_only_its_own_request(server):
    indices = [0, 1, 2, 3, 4, 99, 6, 7]
    responses = at_once(lambda index: server.infer("gather", x=np.int64([index])), indices)
    refused = responses.pop(5)
    assert refused.status_code == 400 and "99" in refused.json()["error"] and ".cc" not in refused.text
    assert [outputs_of(response)["y"][0].tolist() for response in responses] == graphs.TABLE[
        [0, 1, 2, 3, 4, 6, 7]
    ].tolist()
    assert len(server.worker_pids("gather")) == 1 and "ERROR" not in server.log


def test_each_caller_gets_its_own_rows_and_nothing_from_an_earlier_batch(server):
    assert_echoed(server, "echo", distinct([(1, 9), (2, 9), (3, 9), (4, 9)]), 1)
    assert_echoed(server, "lengths", distinct([(2, 50)]), 1)
    assert_echoed(server, "lengths", distinct([(1, 2), (1, 2)]), 1)
    assert_echoed(server, "echo", distinct([(1, 1)] * 10), 1)


def test_batches_of_ten_then_two_then_ten_rows_leak_nothing(server):
    for rows in (10, 2, 10):
        (x,) = distinct([(rows, 4)])
        assert (outputs_of(server.infer("default", x=x + rows))["y"] == 2 * (x + rows) + 1).all()


def test_zero_rows_never_shift_a_neighbour(server):
    assert_echoed(server, "echo", distinct([(4, 3), (0, 3), (6, 3)]), 2)


def test_strings_do_not_run_into_their_neighbours(server):
    assert_echoed(server, "text", [np.array([texts], object) for texts in (["ab", ""], ["c", "é\0"], ["", "d"])], 1)


def test_interleaved_lengths_make_two_batches_and_are_not_padded(server):
    assert_echoed(server, "lengths", distinct([(1, 3), (1, 5), (1, 3), (1, 5)]), 2)


def test_a_request_over_an_explicit_batch_size_is_split_and_joined(server):
    assert_echoed(server, "echo", distinct([(25, 2)]), 3)


def test_a_request_over_the_default_batch_size_runs_whole(server):
    before = runs(server, "default")
    assert outputs_of(server.infer("default", x=np.ones((100, 4), "f")))["y"].shape == (100, 4)
    assert runs(server, "default") - before == 1


def test_a_request_that_replaces_a_weight_runs_alone(server):
    x = np.zeros((1, 4), "f")
    responses = at_once(lambda extra: server.infer("optional", x=x, **extra), [{}, {"shift": np.full(4, 5, "f")}, {}])
    assert [outputs_of(response)["y"][0, 0] for response in responses] == [1, 5, 1]


def test_batch_mates_choose_their_own_outputs_and_encodings(server):
    def call(n):
        wanted = [[{"name": "difference"}], [{"name": "sum", "parameters": {"binary_data": True}}], None][n]
        inputs = [tensor("a", np.full((1, 4), 10 * n, "f")), tensor("b", np.ones((1, 4), "f"))]
        return server.client.post("/v2/models/pair/infer", json={"id": f"n{n}", "inputs": inputs, "outputs": wanted})

    before = runs(server, "pair")
    first, second, third = at_once(call, range(3))
    assert runs(server, "pair") - before == 1
    assert {name: y[0, 0] for name, y in outputs_of(first).items()} == {"difference": -1}
    assert {name: y[0, 0] for name, y in outputs_of(third).items()} == {"sum": 21, "difference": 19}
    length = int(second.headers["inference-header-content-length"])
    assert second.content[length:] == np.full(4, 11, "f").tobytes()
    assert [first.json()["id"], json.loads(second.content[:length])["id"], third.json()["id"]] == ["n0", "n1", "n2"]


def test_outputs_that_stop_matching_their_rows_are_never_sliced(server):
    rows = [np.full((1, 4), value, "f") for value in (1, graphs.TRIGGER, 3)]
    answers = [outputs_of(each)["y"].tolist() for each in at_once(lambda x: server.infer("drops", x=x), rows)]
    assert answers == [[[1] * 4], [], [[3] * 4]]
    server.wait_for_log("drops/1: batching is now off: .*one row for each")
    assert outputs_of(server.infer("drops", x=rows[0]))["y"].tolist() == [[1] * 4]


def test_padding_lets_lengths_share_a_batch_and_is_trimmed_off(server):
    before, sent = runs(server, "padded"), [np.arange(1, length + 1)[None] for length in (1, 3, 4)]
    responses = at_once(lambda ids: server.infer("padded", ids=ids, mask=np.ones_like(ids)), sent)
    assert runs(server, "padded") - before == 1
    for ids, outputs in zip(sent, map(outputs_of, responses), strict=True):
        assert outputs["tokens"].tolist() == graphs.TABLE[ids].tolist()
        assert outputs["pooled"].tolist() == graphs.TABLE[ids].sum(1).tolist()


@pytest.mark.parametrize("name", UNBATCHED)
def test_a_model_whose_rows_are_not_independent_is_served_unbatched(server, models, name):
    server.wait_for_log(rf"{name}/1: batching is off: \S.{{15}}")
    alone = onnxruntime.InferenceSession(models / name / "model.onnx", providers=["CPUExecutionProvider"])
    random = np.random.default_rng(0)
    shapes = UNBATCHED[name][1].items()
    feeds = [{key: np.asarray(random.integers(0, 10**6, shape), "f") for key, shape in shapes} for _ in range(8)]
    before = runs(server, name)
    for feed, response in zip(feeds, at_once(lambda feed: server.infer(name, **feed), feeds), strict=True):
        assert [y.tolist() for y in outputs_of(response).values()] == [y.tolist() for y in alone.run(None, feed)]
    assert runs(server, name) - before == len(feeds)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_zipmap_is_a_tensor_with_the_class_of_each_column(server, name):
    classes, dtype = CLASSIFIERS[name]
    estimator, flowers = (
        graphs.sklearn_classifier(classes, dtype)[1],
        np.array([[5, 3.5, 1.4, 0.2], [6.7, 3, 5.2, 2.3]]),
    )
    with triton.InferenceServerClient(server.address) as client:
        metadata = client.get_model_metadata(name)
    outputs = outputs_of(server.infer(name, X=flowers.astype(dtype)))
    assert metadata["outputs"][1]["parameters"]["classes"] == sorted(classes)
    assert outputs["output_label"].tolist() == estimator.predict(flowers).tolist()
    np.testing.assert_allclose(outputs["output_probability"], estimator.predict_proba(flowers), atol=1e-5)
