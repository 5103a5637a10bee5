"""A Python model: the mean of each text's token vectors, scaled to length 1."""

from typing import Any

import numpy as np
import triton_python_backend_utils as backend  # type: ignore[import-not-found]


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        tokens, mask = (backend.get_input_tensor_by_name(request, name).as_numpy() for name in ("tokens", "mask"))
        total = (tokens * mask[:, :, None].astype(np.float32)).sum(axis=1)
        vectors = total / np.linalg.norm(total, axis=1, keepdims=True)
        return backend.InferenceResponse([backend.Tensor("vector", vectors)])
