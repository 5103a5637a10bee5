"""Rebuilds model.onnx, which gives the mean of a stream's values so far. Run it with `python build.py`."""

from pathlib import Path

import onnx

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
running_mean (float[batch] x, double[batch] count, double[batch] total)
    => (float[batch] mean, double[batch] next_count, double[batch] next_total)
<double one = {1.0}>
{
    wide = Cast<to = 11>(x)
    next_count = Add(count, one)
    next_total = Add(total, wide)
    exact = Div(next_total, next_count)
    mean = Cast<to = 1>(exact)
}
"""

if __name__ == "__main__":
    model = onnx.parser.parse_model(MODEL)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, Path(__file__).with_name("model.onnx"))
