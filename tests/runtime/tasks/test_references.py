"""The built-in handlers against the recorded answers of transformers, timm and sentence-transformers.

tests/fixtures/handlers/make.py makes the fixtures.
"""

import base64
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import graphs
from tests.support.graphs import node, value
from tests.support.handled import Handled

FIXTURES = Path(__file__).parents[2] / "fixtures/handlers"
IMAGES, TOKENS, SENTENCES = (
    json.loads((FIXTURES / f"{name}.json").read_bytes()) for name in ("images", "tokens", "sentences")
)


@pytest.mark.parametrize("case", IMAGES["cases"].values(), ids=IMAGES["cases"])
def test_the_graph_is_given_the_pixels_that_transformers_gives(tmp_path, case):
    means = [node("ReduceMean", ["x"], ["y"], axes=(2, 3), keepdims=0)]
    graph = graphs.build(means, [value("x", ["n", 3, "h", "w"])], [value("y", ["n", 3])])
    model = Handled(tmp_path, graph, "image_classifier", case["files"])
    model.post((FIXTURES / "photo.png").read_bytes())
    (pixels,) = model.runs[0]["x"]
    assert list(pixels.shape) == case["shape"]
    rows, columns = (np.linspace(0, side - 1, 4).astype(int) for side in pixels.shape[1:])
    errors = np.abs(pixels[:, rows][:, :, columns].ravel() - case["grid"])
    # Edge resizes only the part that it keeps, which now and then rounds a pixel the other way.
    assert errors.max() < 1.5 * np.ptp(case["grid"]) / 255
    assert np.quantile(errors, 0.9) < 1e-4


@pytest.mark.parametrize("case", TOKENS["cases"].values(), ids=TOKENS["cases"])
def test_the_graph_is_given_the_tokens_that_transformers_gives(tmp_path, case):
    lookup = [node("Gather", ["table", "input_ids"], ["hidden"])]
    inputs, outputs = [value("input_ids", ["n", "t"], "INT64")], [value("hidden", ["n", "t", 2])]
    graph = graphs.build(lookup, inputs, outputs, table=np.ones((300, 2), np.float32))
    model = Handled(tmp_path, graph, "text_embedder", case["files"], run_rows=0, handler_options={"pooling": "mean"})
    model.post(*map(str.encode, TOKENS["texts"]))
    assert [run["input_ids"][0].tolist() for run in model.runs] == case["ids"]


@pytest.mark.parametrize("case", SENTENCES["cases"].values(), ids=SENTENCES["cases"])
def test_vectors_are_those_of_sentence_transformers(tmp_path, case):
    files = next(iter(SENTENCES["cases"].values()))["files"] | case["files"]
    files |= {name: base64.b64decode(text) for name, text in files.items() if name.endswith(".safetensors")}
    model = Handled(tmp_path, onnx.load(FIXTURES / "encoder.onnx"), "text_embedder", files)
    np.testing.assert_allclose(model.post(*map(str.encode, SENTENCES["texts"])), case["vectors"], atol=3e-5)
    assert model.run_shapes()[0][0] == len(SENTENCES["texts"])
