"""Reads a flower's four sizes, in millimetres, from a line of text, and gives them in centimetres."""

import re

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        return [self.answer(request) for request in requests]

    def answer(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        lines = pb_utils.get_input_tensor_by_name(request, "line").as_numpy().ravel()
        rows = [[float(number) / 10 for number in re.findall(rb"\d+(?:\.\d+)?", line)] for line in lines]
        if any(len(row) != 4 for row in rows):
            error = pb_utils.TritonError("expected four numbers in each line", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor("sizes", np.array(rows, np.float32).reshape(-1, 4))])
