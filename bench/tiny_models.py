"""Builds a repository like that of Triton's L0_infer test: `python -m bench.tiny_models FOLDER`.

Each model gives the sum and the difference of two inputs. Its later versions swap the two outputs.
"""

import sys
from pathlib import Path

WIDTH = 16
VERSIONS = ("1", "2", "3")
#: By the name of each datatype in the protocol, its name in ONNX's text format.
_ELEMENT_TYPES = {
    "FP32": "float", "FP64": "double", "FP16": "float16", "INT8": "int8", "INT16": "int16", "INT32": "int32",
    "INT64": "int64", "UINT8": "uint8",
}  # fmt: skip
#: By name: the datatype, and whether there is a batch axis.
MODELS = {
    f"onnx{'' if is_batched else '_nobatch'}_{datatype.lower()}": (datatype, is_batched)
    for datatype in _ELEMENT_TYPES
    for is_batched in (True, False)
}


def _config(name: str) -> str:
    datatype, is_batched = MODELS[name]
    lines = [f'name: "{name}"', 'platform: "onnxruntime_onnx"', f"max_batch_size: {8 * is_batched}"]
    lines.append("version_policy { all {} }")
    for kind in ("input", "output"):
        lines += [f'{kind} {{ name: "{kind.upper()}{n}" data_type: TYPE_{datatype} dims: {WIDTH} }}' for n in (0, 1)]
    return "\n".join(lines)


def _graph(name: str, version: str) -> str:
    datatype, is_batched = MODELS[name]
    tensor = f"{_ELEMENT_TYPES[datatype]}[{'N, ' * is_batched}{WIDTH}]"
    first, second = ("Add", "Sub") if version == VERSIONS[0] else ("Sub", "Add")
    return f"""
        <ir_version: 8, opset_import: ["": 17]>
        add_sub ({tensor} INPUT0, {tensor} INPUT1) => ({tensor} OUTPUT0, {tensor} OUTPUT1) {{
            OUTPUT0 = {first}(INPUT0, INPUT1)
            OUTPUT1 = {second}(INPUT0, INPUT1)
        }}"""


def main(repository: Path) -> None:
    # Here, because the harness reads this module's names, and must not share the libraries whose PSS it measures.
    import onnx.parser

    for name in MODELS:
        for version in VERSIONS:
            (repository / name / version).mkdir(parents=True)
            onnx.save(onnx.parser.parse_model(_graph(name, version)), repository / name / version / "model.onnx")
        (repository / name / "config.pbtxt").write_text(_config(name))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
