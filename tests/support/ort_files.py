"""Converts models to ONNX Runtime's own format, as its converter does."""

import tempfile
from pathlib import Path

import onnxruntime


def as_ort(model, level="ORT_ENABLE_EXTENDED"):
    """The bytes of a `.ort` file."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.optimized_model_filepath = f"{folder}/model.ort"
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return Path(options.optimized_model_filepath).read_bytes()
