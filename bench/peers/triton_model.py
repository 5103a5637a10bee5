"""The model that Triton's Python backend runs."""

from typing import Any

import triton_python_backend_utils as backend  # type: ignore[import-not-found]

from bench.peers.session import Session


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._session = Session(f"{arguments['model_repository']}/1/model.onnx")

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        name = self._session.output_name
        return [backend.InferenceResponse([backend.Tensor(name, row)]) for row in self._session.run_together(feeds)]
