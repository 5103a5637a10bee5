"""What the row analysis decides, and the shapes that it finds, as the callers of a real server see them."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from tests.support import graphs
from tests.support.server import Server, outputs_of, tensor

# Two requests that may share a run wait for each other, and so always do.
IN_PAIRS = "maxBatchDelay: 50000\npreferredBatchSizes: [2]"
HANDLER = """
import numpy as np
from edge.handler import Handler

class Numbers(Handler):
    def preprocess(self, data):
        return {"x": np.array([data.decode().split()], np.float32)}

    def postprocess(self, outputs):
        return outputs["y"][0].tolist()
"""
FLOWERS = np.float32([[5, 3.5, 1.4, 0.2], [6.7, 2.5, 5.2, 2.3]])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, graph, config in [
        ("imputer", graphs.mean_for_nan(), IN_PAIRS),
        ("handled", graphs.mean_for_nan(), "handler: handler.py\nbatchSize: 2\nmaxBatchDelay: 50000"),
        ("lightgbm", graphs.exported("lightgbm"), IN_PAIRS),
        ("targets", graphs.multi_output_classifier()[0], IN_PAIRS),
        ("features", graphs.dict_classifier()[0], IN_PAIRS),
    ]:
        graphs.save(graph, folder / name / "model.onnx")
        (folder / name / "model-config.yaml").write_text(config)
    (folder / "handled" / "handler.py").write_text(HANDLER)
    with Server(folder, "--no-allow-grpc") as server:
        yield server


def together(server, model, name, rows):
    """Sends each row as a request of its own. Gives the outputs, joined, and the number of runs that made them."""

    def send(row):
        # The client's own encoder refuses NaN.
        body = json.dumps({"inputs": [tensor(name, row[None])]})
        return outputs_of(server.client.post(f"/v2/models/{model}/infer", content=body))

    with ThreadPoolExecutor(len(rows)) as threads:
        replies = list(threads.map(send, rows))
    runs = server.client.get(f"/v2/models/{model}/stats").json()["model_stats"][0]["execution_count"]
    return {output: np.concatenate([reply[output] for reply in replies]) for output in replies[0]}, runs


def metadata(server, model):
    return server.client.get(f"/v2/models/{model}").json()


def shapes(tensors):
    return {each["name"]: each["shape"] for each in tensors}


def test_a_nan_is_never_replaced_by_the_mean_of_other_callers_rows(server):
    outputs, runs = together(server, "imputer", "x", np.float32([[np.nan, 1], [80, 80]]))
    assert (outputs["y"].tolist(), runs) == ([[0, 1], [80, 80]], 2)
    server.wait_for_log("imputer/1: batching is off: its ReduceMean node works across the rows of a batch")


def test_a_handlers_files_share_no_run_of_such_a_graph(server):
    with ThreadPoolExecutor(2) as threads:
        replies = threads.map(lambda text: server.client.post("/predictions/handled", content=text), ["nan 1", "80 80"])
        assert [reply.json() for reply in replies] == [[0, 1], [80, 80]]


def test_lightgbms_label_has_a_row_for_each_input_row_and_is_batched(server):
    model = graphs.exported("lightgbm")
    assert [axis.dim_value for axis in model.graph.output[0].type.tensor_type.shape.dim] == [1]
    assert shapes(metadata(server, "lightgbm")["outputs"]) == {"label": [-1], "probabilities": [-1, 3]}
    rows = np.float32([[2, 0, 0, 0], [0, np.nan, 2, 0]])
    outputs, runs = together(server, "lightgbm", "input", rows)
    assert (outputs["label"].tolist(), runs) == ([0, 2], 1)
    plain = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    alone = [list(plain.run(["probabilities"], {"input": row[None]})[0][0].values()) for row in rows]
    np.testing.assert_allclose(outputs["probabilities"], alone, atol=1e-6)


def test_a_multi_output_classifier_has_probabilities_for_each_target(server):
    estimator = graphs.multi_output_classifier()[1]
    expected = {"label": [-1, 2], "probabilities_0": [-1, 3], "probabilities_1": [-1, 2]}
    assert shapes(metadata(server, "targets")["outputs"]) == expected
    outputs, runs = together(server, "targets", "X", FLOWERS)
    assert (outputs["label"].tolist(), runs) == (estimator.predict(FLOWERS).tolist(), 1)
    for target, probabilities in enumerate(estimator.predict_proba(FLOWERS)):
        np.testing.assert_allclose(outputs[f"probabilities_{target}"], probabilities, atol=1e-5)


def test_a_dict_vectorizer_takes_a_column_for_each_feature(server):
    estimator, records = graphs.dict_classifier()[1], [{"wear": 4.0}, {"load": 2.0, "age": 1.0}]
    (given,) = metadata(server, "features")["inputs"]
    assert (given["shape"], given["parameters"]["classes"]) == ([-1, 3], ["age", "load", "wear"])
    rows = np.float32([[record.get(key, 0) for key in given["parameters"]["classes"]] for record in records])
    outputs, runs = together(server, "features", "features", rows)
    assert (outputs["output_label"].tolist(), runs) == (estimator.predict(records).tolist(), 1)
    np.testing.assert_allclose(outputs["output_probability"], estimator.predict_proba(records), atol=1e-5)
