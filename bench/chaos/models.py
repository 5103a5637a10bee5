"""Tiny models that take as much memory or time as a request asks for."""

import json
import shutil
from pathlib import Path

import onnx
import onnx.parser

#: Its JSON is nearly three times its size.
FILL_VALUE = 0.123456789
MANY_TENSORS = 3000

_FILLED = f"ConstantOfShape <value = float[1] {{{FILL_VALUE}}}> (size)"
#: `size` copies of FILL_VALUE.
FILL = f"(int64[1] size) => (float[n] y) {{ y = {_FILLED} }}"
#: The same in working memory, and then only one of them, so that no bound on outputs applies.
SCRATCH = f"(int64[1] size) => (float[1] y) {{ filled = {_FILLED}  y = ReduceMax(filled) }}"
#: A large input and a small output.
LARGEST = "(float[n] x) => (float[1] y) { y = ReduceMax(x) }"
STRINGS = "(string[n] x) => (string[n] y) { y = Identity(x) }"
#: Two graphs to put the handler around: one whose rows can share a run, and one whose rows cannot.
ANY_ROWS = "(float[n, 1] x) => (float[n, 1] y) { y = Neg(x) }"
ONE_ROW = "(float[1, 1] x) => (float[1, 1] y) { y = Neg(x) }"
HANDLER = "handler.py"


def many_tensors() -> str:
    """y0 = -x0, y1 = -x1, and so on."""
    inputs, outputs = (", ".join(f"float[1] {name}{n}" for n in range(MANY_TENSORS)) for name in "xy")
    return f"({inputs}) => ({outputs}) {{ {' '.join(f'y{n} = Neg(x{n})' for n in range(MANY_TENSORS))} }}"


def add_model(repository: Path, name: str, graph: str, **settings: object) -> None:
    """`graph` is in ONNX's text format. With `handler=HANDLER`, the model gets the one beside this module."""
    folder = repository / name
    folder.mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> main {graph}'), folder / "model.onnx")
    (folder / "model-config.yaml").write_text(json.dumps({"deviceType": "cpu", "intraOpThreads": 1} | settings))
    if "handler" in settings:
        shutil.copy(Path(__file__).with_name(HANDLER), folder)
