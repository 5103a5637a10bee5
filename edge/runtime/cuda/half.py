"""`precision: fp16`: converts a graph's arithmetic to FP16, and keeps the types of its inputs and outputs."""

from pathlib import Path


def convert_to_fp16(path: Path, rewritten: bytes | None) -> bytes:
    """Both imports are slow, and few models need them."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.load_from_string(rewritten or path.read_bytes())
    onnx.load_external_data_for_model(model, str(path.parent))
    return bytes(convert_float_to_float16(model, keep_io_types=True).SerializeToString())
