"""A batch's runs go two at a time, and each text still gets its own answer or its own failure."""

import threading
from types import SimpleNamespace

import msgspec
import numpy as np

from edge.core.task import Task
from edge.core.tensors import Tensor, pack_strings, to_array
from edge.core.texts import TextOptions
from edge.runtime.model import RunFailure
from edge.runtime.tasks.text_batches import TextBatches


class Lengths:
    """A text model that pads nothing, so each length is a run. Its answer is the length, and it refuses three."""

    width, max_batch_tokens, fixed_length, pads = 1, 0, 0, False

    def __init__(self):
        self.model = SimpleNamespace(batching=SimpleNamespace(size=32), run=self.run)
        self.overlapped = []
        self._both_running = threading.Barrier(2, timeout=30)

    def task(self):
        return Task("text_embedder")

    def encode(self, text, options):
        return [SimpleNamespace(ids=list(text))]

    def inputs(self, rows):
        return {"x": np.float32([[len(row.ids)] for row in rows])}

    def run(self, inputs):
        if threading.current_thread() is not threading.main_thread():
            self._both_running.wait()
            self.overlapped.append(inputs["x"][0, 0])
        if 3 in inputs["x"]:
            raise RunFailure("rejected", "three")
        return inputs

    def finish(self, outputs, index, tokens, options):
        return outputs["x"][index]


def test_overlapped_runs_keep_their_texts_apart():
    model, texts = Lengths(), [b"a", b"dddd", b"ccc", b"bb", b"dddd"]
    options = [msgspec.json.encode(TextOptions("embed"))] * len(texts)
    inputs = [Tensor("", "BYTES", (len(texts),), pack_strings(each)) for each in (texts, options)]
    (values, _, problems), failures = TextBatches(model, on_gpu=False, overlaps=True).answer(inputs)
    assert (to_array(values).ravel().tolist(), failures) == ([1, 4, 0, 2, 4], ())
    assert to_array(problems).tolist() == [b"", b"", b"the model rejected it: three", b"", b""]
    assert sorted(model.overlapped) == [1, 2, 3, 4]
