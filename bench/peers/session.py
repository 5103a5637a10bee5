"""One ONNX Runtime session on one thread, as every peer runs it."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

Array = NDArray[Any]
Feed = dict[str, Array]

DTYPES = {"FP32": np.float32, "INT64": np.int64}


class Session:
    """For the benchmark's models, which have one output, and requests of one row."""

    def __init__(self, path: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.input_names: list[str] = [tensor.name for tensor in self._session.get_inputs()]
        self.output_name: str = self._session.get_outputs()[0].name

    def run(self, feed: Feed) -> Array:
        output: Array = self._session.run([self.output_name], feed)[0]
        return output

    def run_together(self, feeds: list[Feed]) -> list[Array]:
        """One run for each shape among the requests. Nothing is padded."""
        if len(feeds) == 1:
            return [self.run(feeds[0])]
        by_shape = defaultdict(list)
        for index, feed in enumerate(feeds):
            by_shape[feed[self.input_names[0]].shape].append(index)
        answers = {}
        for indexes in by_shape.values():
            output = self.run({name: np.concatenate([feeds[i][name] for i in indexes]) for name in self.input_names})
            for row, index in enumerate(indexes):
                answers[index] = output[row : row + 1]
        return [answers[index] for index in range(len(feeds))]
