"""Rebuilds model.onnx, which computes y = x / 2 + 2. Run it with `python build.py`."""

from pathlib import Path

import onnx

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
half_plus_two (float[batch] x) => (float[batch] y)
<float half = {0.5}, float two = {2.0}>
{
    halved = Mul(x, half)
    y = Add(halved, two)
}
"""

if __name__ == "__main__":
    model = onnx.parser.parse_model(MODEL)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, Path(__file__).with_name("model.onnx"))
