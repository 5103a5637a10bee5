"""A public transformer, from the hub to many concurrent callers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tritonclient.http as triton
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.server import Server

REPOSITORY, NAME = "Xenova/all-MiniLM-L6-v2", "all-MiniLM-L6-v2"
SUBJECTS = ["The pump", "A camera on the second line", "It", "The old conveyor by the loading dock"]
EVENTS = ["stopped.", "runs hot after lunch.", "was replaced on Tuesday, and has been quiet since.", "leaks oil."]
CALLERS = 32
README_EXAMPLE = r"""(?s)curl localhost:8000(\S+) -d '(.*?)'.*?"embedding":\[(.*?),\.\.\."""
README = (Path(__file__).parent.parent / "README.md").read_text()


@pytest.mark.hub
def test_concurrent_sentences_of_mixed_lengths_are_batched_and_equal_onnx_runtime_alone():
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    alone = onnxruntime.InferenceSession(
        hf_hub_download(REPOSITORY, "onnx/model.onnx"), providers=["CPUExecutionProvider"]
    )
    feeds = []
    for sentence in (f"{subject} {event}" for subject in SUBJECTS for event in EVENTS):
        ids = np.int64([[token for token in tokenizer.encode(sentence).ids if token]])
        feeds.append({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
    expected = [alone.run(None, feed)[0] for feed in feeds]
    assert len({answer.shape for answer in expected}) > 6

    def call(caller):
        with triton.InferenceServerClient(server.address) as client:
            for turn in range(8):
                index = (caller + 5 * turn) % len(feeds)
                inputs = [
                    triton.InferInput(name, array.shape, "INT64").set_data_from_numpy(array)
                    for name, array in feeds[index].items()
                ]
                answer = client.infer(NAME, inputs).as_numpy("last_hidden_state")
                np.testing.assert_allclose(answer, expected[index], atol=1e-4, rtol=0, strict=True)

    # The reference runs on the CPU, which a GPU's TF32 would not match this closely.
    with (
        Server(f"hf://{REPOSITORY}", env={"CUDA_VISIBLE_DEVICES": ""}) as server,
        ThreadPoolExecutor(CALLERS) as threads,
    ):
        list(threads.map(call, range(CALLERS)))
        (statistics,) = server.client.get(f"/v2/models/{NAME}/stats").json()["model_stats"]
        (worker,) = server.client.get("/status").json()["models"][0]["workers"]
        route, body, shown = re.search(README_EXAMPLE, README).groups()
        vector = server.client.post(route, content=body).json()["data"][0]["embedding"]
        # These lengths take several runs, which overlap where the worker has two threads.
        texts = [" ".join(EVENTS[:count] * count) for count in (1, 2, 3, 4)]
        together, *singly = (server.client.post(route, json={"input": each}).json()["data"] for each in (texts, *texts))
    for one, (other,) in zip(together, singly, strict=True):
        assert one["embedding"] == pytest.approx(other["embedding"], abs=1e-5)
    assert vector[:3] == pytest.approx(json.loads(f"[{shown}]"), abs=1e-4)
    assert worker["runs_by_path"]["bound"] > 0
    assert statistics["execution_count"] < statistics["inference_count"] == CALLERS * 8
