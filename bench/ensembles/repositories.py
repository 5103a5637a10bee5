"""Writes a Triton repository, and samples with their answers: `python -m bench.ensembles.repositories NAME FOLDER`."""

import json
import shutil
import sys
from pathlib import Path

import msgspec
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from bench.models import MINILM, PROSE, build_mlp
from bench.peers.session import Array, Session
from bench.samples import Model, Sample, Tensor
from bench.workloads import BATCH_SIZE
from edge.core.tensors import pack_strings

_ONNX = 'backend: "onnxruntime"\nparameters { key: "intra_op_thread_count" value { string_value: "1" } }'
_TOKENS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ("INT64", [-1]))
_TEXT, _VECTOR = {"text": ("STRING", [1])}, {"vector": ("FP32", [384])}

Tensors = dict[str, tuple[str, list[int]]]
Step = tuple[str, dict[str, str], dict[str, str]]


def _write(folder: Path, head: str, inputs: Tensors, outputs: Tensors) -> Path:
    lines = [head, f"max_batch_size: {BATCH_SIZE}"]
    for role, tensors in (("input", inputs), ("output", outputs)):
        lines += [f'{role} {{ name: "{key}" data_type: TYPE_{it[0]} dims: {it[1]} }}' for key, it in tensors.items()]
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text("\n".join(lines))
    return folder / "1"


def _member(folder: Path, head: str, inputs: Tensors, outputs: Tensors) -> Path:
    return _write(
        folder, f"{head}\ndynamic_batching {{}}\ninstance_group {{ count: 1 kind: KIND_CPU }}", inputs, outputs
    )


def _ensemble(folder: Path, steps: list[Step], inputs: Tensors, outputs: Tensors) -> None:
    lines = ['platform: "ensemble"', "ensemble_scheduling {"]
    for model, *maps in steps:
        lines.append(f'step {{ model_name: "{model}" model_version: -1')
        for role, names in zip(("input", "output"), maps, strict=True):
            lines += [f'{role}_map {{ key: "{key}" value: "{value}" }}' for key, value in names.items()]
        lines.append("}")
    _write(folder, "\n".join([*lines, "}"]), inputs, outputs)


def _floats(name: str, values: Array) -> Tensor:
    return Tensor(name, "FP32", values.shape, values.astype(np.float32).tobytes())


def sentences(root: Path, length: int) -> dict[str, list[Sample]]:
    """A tokeniser, MiniLM and pooling. Texts have 4 to 16 tokens, each count as often, and are padded to `length`."""
    steps, words = Path(__file__).with_name("steps"), PROSE.split()
    head = f'backend: "python"\nparameters {{ key: "length" value {{ string_value: "{length}" }} }}'
    shutil.copy(steps / "tokeniser.py", _member(root / "tokeniser", head, _TEXT, _TOKENS) / "model.py")
    layout = json.dumps(json.loads(Path(hf_hub_download(MINILM, "tokenizer.json")).read_bytes()) | {"padding": None})
    (root / "tokeniser" / "tokenizer.json").write_text(layout)
    graph = _member(root / "minilm", _ONNX, _TOKENS, {"last_hidden_state": ("FP32", [-1, 384])}) / "model.onnx"
    graph.symlink_to(hf_hub_download(MINILM, "onnx/model.onnx"))
    pooled = {"tokens": ("FP32", [-1, 384]), "mask": ("INT64", [-1])}
    shutil.copy(steps / "pooling.py", _member(root / "pooling", 'backend: "python"', pooled, _VECTOR) / "model.py")
    same = {name: name for name in _TOKENS}
    joined = [
        ("tokeniser", {"text": "text"}, same),
        ("minilm", same, {"last_hidden_state": "tokens"}),
        ("pooling", {"tokens": "tokens", "mask": "attention_mask"}, {"vector": "vector"}),
    ]
    _ensemble(root / "ensemble", joined, _TEXT, _VECTOR)

    rng, session, samples = np.random.default_rng(0), Session(str(graph)), []
    tokenizer = Tokenizer.from_str(layout).compile()
    for count in rng.permutation(np.repeat(np.arange(2, 15), 16)):
        start = rng.integers(len(words) - count)
        text = " ".join(words[start : start + count])
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        mean = session.run({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}).mean(axis=1)
        given = Tensor("text", "BYTES", (1, 1), pack_strings([text.encode()]))
        samples.append(Sample((given,), _floats("vector", mean / np.linalg.norm(mean))))
    return {"ensemble": samples}


def chain(root: Path) -> dict[str, list[Sample]]:
    """Three small MLPs in a row. The last is the 16-32-4 of the other benchmarks, and is measured alone too."""
    rng, sessions, row = np.random.default_rng(0), [], {"x": ("FP32", [16])}
    for name, width in (("first", 16), ("second", 16), ("last", 4)):
        graph = _member(root / name, _ONNX, row, {"y": ("FP32", [width])}) / "model.onnx"
        feeds = build_mlp(rng, graph, (16, 32, width))
        sessions.append(Session(str(graph)))
    steps = [("first", {"x": "x"}, {"y": "a"}), ("second", {"x": "a"}, {"y": "b"}), ("last", {"x": "b"}, {"y": "y"})]
    _ensemble(root / "ensemble", steps, row, {"y": ("FP32", [4])})

    def sample(values: Array, through: list[Session]) -> Sample:
        given = _floats("x", values)
        for session in through:
            values = session.run({"x": values})
        return Sample((given,), _floats("y", values))

    routes = {"ensemble": sessions, "last": sessions[-1:]}
    return {name: [sample(feed["x"], through) for feed in feeds] for name, through in routes.items()}


if __name__ == "__main__":
    kind, folder = sys.argv[1], Path(sys.argv[2])
    root = folder / "models"
    made = chain(root) if kind == "chain" else sentences(root, 16 if kind == "padded" else 0)
    models = {name: Model(str(root), tuple(samples)) for name, samples in made.items()}
    (folder / "samples.msgpack").write_bytes(msgspec.msgpack.encode(models))
