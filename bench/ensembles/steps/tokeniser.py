"""A Python model: texts to token ids, padded to the request's longest or to the parameter `length`."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as backend  # type: ignore[import-not-found]
from tokenizers import Tokenizer


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._length = int(json.loads(arguments["model_config"])["parameters"]["length"]["string_value"])
        self._tokenizer = Tokenizer.from_file(f"{arguments['model_repository']}/tokenizer.json").compile()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        texts = backend.get_input_tensor_by_name(request, "text").as_numpy().ravel()
        rows = [self._tokenizer.encode(text.decode()).ids for text in texts]
        ids = np.zeros((len(rows), max(self._length, *map(len, rows))), np.int64)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
        tensors = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}
        return backend.InferenceResponse([backend.Tensor(*item) for item in tensors.items()])
