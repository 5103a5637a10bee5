"""A public sentence encoder behind `text_embedder`, against a pipeline that shares no code with it."""

import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from msgspec import json

from edge.repository.sources.layout import resolve
from tests.support.control import control
from tests.support.server import Server

LONG = (Path(__file__).parents[3] / "LICENSE").read_text()
TEXTS = ["Hello.", "The pump on line A vibrates more than usual!", "Café déjà vu, naïvely", LONG[:900], LONG]


def word_pieces(text, vocabulary):
    """BERT's tokenisation, as far as Latin text needs it."""
    plain = "".join(c for c in unicodedata.normalize("NFD", text.lower()) if not unicodedata.combining(c))
    for word in re.findall(r"[a-z0-9]+|\S", plain):
        prefix = ""
        while word:
            end = next(end for end in range(len(word), 0, -1) if prefix + word[:end] in vocabulary)
            yield vocabulary[prefix + word[:end]]
            word, prefix = word[end:], "##"


def reference(text, vocabulary, session):
    ids = np.array([[vocabulary["[CLS]"], *list(word_pieces(text, vocabulary))[:254], vocabulary["[SEP]"]]])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    vector = session.run(None, inputs)[0][0].mean(axis=0)
    return vector / np.linalg.norm(vector)


@pytest.mark.hub
def test_an_onnx_copy_embeds_with_its_base_models_pooling_and_length():
    (source,) = resolve("hf://Xenova/all-MiniLM-L6-v2")
    folder, path = Path(source.path).parents[1], f"/predictions/{source.name}"

    with (
        Server(source.origin, "--model-control-mode", "explicit", "--load-model", "*") as server,
        ThreadPoolExecutor(len(TEXTS)) as threads,
    ):
        found = server.client.post("/v1/embeddings", json={"input": TEXTS, "truncate": True}).json()["data"]
        assert server.client.get("/v1/models/Xenova%2Fall-MiniLM-L6-v2").json()["id"] == source.name
        config = '{"parameters": {"handler": {"string_value": "text_embedder"}}}'
        loaded = control(server, "load", source.name, config=config)
        assert loaded.status_code == 200, loaded.text
        apart = list(threads.map(lambda text: server.client.post(path, content=text).json(), TEXTS))
        together = server.client.post(path, json=TEXTS).json()

    vocabulary = json.decode((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    assert len(list(word_pieces(LONG, vocabulary))) > 512
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", providers=["CPUExecutionProvider"])
    expected = np.array([reference(text, vocabulary, session) for text in TEXTS])
    for served in (apart, together, [each["embedding"] for each in found]):
        assert np.linalg.norm(served, axis=1) == pytest.approx(1, abs=1e-5)
        assert (expected * served).sum(axis=1).min() > 0.9999
