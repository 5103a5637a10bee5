"""`precision: fp16`: converts a graph's arithmetic to FP16, and keeps the types of its inputs and outputs."""

from typing import Any


def convert_to_fp16(model: Any, weights_folder: str) -> bytes:
    """For a `ModelProto`. Both imports are slow, and few models need them."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.load_external_data_for_model(model, weights_folder)
    return bytes(convert_float_to_float16(model, keep_io_types=True).SerializeToString())
