"""A model's file with sample inputs and ONNX Runtime's answers to them, and their forms on the wire.

Nothing here imports numpy or ONNX Runtime: PSS divides a library's pages among the processes that map it, so a
harness that mapped Edge's libraries would take a part of Edge's memory off its bill.
"""

import hashlib
import math
from array import array
from pathlib import Path
from typing import Literal

import msgspec

from bench.host import BUILD, BenchError, onnxruntime_requirement, run_python, say

Encoding = Literal["json", "binary"]

TOLERANCE = 1e-4


class Tensor(msgspec.Struct, frozen=True):
    name: str
    datatype: Literal["FP32", "INT64", "BYTES"]
    shape: tuple[int, ...]
    raw: bytes

    def values(self) -> list[float]:
        return list(array("f" if self.datatype == "FP32" else "q", self.raw))


class Sample(msgspec.Struct, frozen=True):
    inputs: tuple[Tensor, ...]
    #: What ONNX Runtime answers to this input alone.
    output: Tensor


class Model(msgspec.Struct, frozen=True):
    path: str
    samples: tuple[Sample, ...]


class Body(msgspec.Struct, frozen=True):
    content: bytes
    #: The value of `Inference-Header-Content-Length`; 0 for plain JSON, which has no such header.
    header_bytes: int = 0


def load_model(name: str) -> Model:
    """Builds the model in another process, unless it was built by the same code and ONNX Runtime."""
    sources = [Path(__file__).with_name(file).read_bytes() for file in ("models.py", "networks.py")]
    recipe = b"".join([*sources, onnxruntime_requirement().encode()])
    index = BUILD / "models" / name / f"{hashlib.sha256(recipe).hexdigest()[:12]}.msgpack"
    if not index.exists():
        say(f"Building the model {name}")
        run_python("-m", "bench.models", name, str(index))
    return msgspec.msgpack.decode(index.read_bytes(), type=Model)


def encode_request(sample: Sample, encoding: Encoding) -> Body:
    """An Open Inference Protocol request. A newline ends its JSON, for peers whose handlers see no headers."""
    inputs = [
        {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        | ({"data": tensor.values()} if encoding == "json" else {"parameters": {"binary_data_size": len(tensor.raw)}})
        for tensor in sample.inputs
    ]
    if encoding == "json":
        return Body(msgspec.json.encode({"inputs": inputs}) + b"\n")
    header = msgspec.json.encode({"inputs": inputs, "parameters": {"binary_data_output": True}}) + b"\n"
    return Body(header + b"".join(tensor.raw for tensor in sample.inputs), len(header))


class _Output(msgspec.Struct):
    shape: tuple[int, ...]
    data: list[float] | None = None


class _Reply(msgspec.Struct):
    outputs: tuple[_Output]


def check_reply(sample: Sample, reply: Body) -> None:
    content = reply.content
    end = reply.header_bytes or content.find(b"\n") + 1 or len(content)
    try:
        (output,) = msgspec.json.decode(content[:end], type=_Reply).outputs
        if output.shape == sample.output.shape and content[end:] == sample.output.raw:
            return
        values = list(array("f", content[end:])) if output.data is None else output.data
    except (msgspec.DecodeError, ValueError) as error:
        raise BenchError(f"unreadable answer ({error}): {content[:200]!r}") from None
    check_answer(sample, output.shape, values)


def check_answer(sample: Sample, shape: tuple[int, ...], values: list[float]) -> None:
    expected = sample.output.values()
    if shape != sample.output.shape or len(values) != len(expected):
        raise BenchError(f"wrong answer: {len(values)} values of shape {shape}, expected {sample.output.shape}")
    for index, (got, wanted) in enumerate(zip(values, expected, strict=True)):
        if not math.isclose(got, wanted, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
            raise BenchError(f"wrong answer: element {index} is {got}, and ONNX Runtime gives {wanted}")
