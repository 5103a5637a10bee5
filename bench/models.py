"""Builds a benchmark model and its samples from a fixed seed: `python -m bench.models NAME INDEX_FILE`."""

import json
import sys
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench import networks
from bench.peers.session import Array, Feed, Session
from bench.samples import Model, Sample, Tensor

IMAGE_SHAPE = (3, 224, 224)
MINILM = "Xenova/all-MiniLM-L6-v2"
#: Each of these words is one token.
PROSE = (
    "the ferry left the harbour before dawn and the passengers slept until the coast came into view while a baker in "
    "the old town opened her shop and counted the cakes that would be sold to children on their way to school"
)


def _weights(rng: np.random.Generator, name: str, shape: tuple[int, ...]) -> onnx.TensorProto:
    """Scaled by fan-in, so that answers stay near 1 and the tolerance of the check means something."""
    return numpy_helper.from_array(rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(np.float32), name)


def _save(
    path: Path, nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto], row: tuple[int, ...], width: int
) -> None:
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", *row])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", width])
    graph = helper.make_graph(nodes, path.parent.name, [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def _noise(rng: np.random.Generator, row: tuple[int, ...], count: int) -> list[Feed]:
    """Each at its own scale: pooling would otherwise give all noise one answer, and hide swapped replies."""
    return [{"x": rng.normal(0, 1 + index / count, (1, *row)).astype(np.float32)} for index in range(count)]


def build_mlp(rng: np.random.Generator, path: Path, widths: tuple[int, ...]) -> list[Feed]:
    nodes, weights, source = [], [], "x"
    for layer, (fan_in, fan_out) in enumerate(pairwise(widths)):
        if layer:
            nodes.append(helper.make_node("Relu", [source], [f"relu{layer}"]))
            source = f"relu{layer}"
        target = "y" if layer == len(widths) - 2 else f"dense{layer}"
        weights += [_weights(rng, f"w{layer}", (fan_out, fan_in)), _weights(rng, f"b{layer}", (fan_out,))]
        nodes.append(helper.make_node("Gemm", [source, f"w{layer}", f"b{layer}"], [target], transB=1))
        source = target
    _save(path, nodes, weights, widths[:1], widths[-1])
    return _noise(rng, widths[:1], 64)


def build_cnn(rng: np.random.Generator, path: Path) -> list[Feed]:
    """About two million multiply-adds an image, so that moving the image costs more than running it."""
    nodes = [
        helper.make_node("Conv", ["x", "w0"], ["conv0"], strides=[4, 4]),
        helper.make_node("Relu", ["conv0"], ["relu0"]),
        helper.make_node("Conv", ["relu0", "w1"], ["conv1"], strides=[2, 2]),
        helper.make_node("Relu", ["conv1"], ["relu1"]),
        helper.make_node("GlobalAveragePool", ["relu1"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("Gemm", ["flat", "w2"], ["y"], transB=1),
    ]
    weights = [_weights(rng, "w0", (8, 3, 4, 4)), _weights(rng, "w1", (16, 8, 3, 3)), _weights(rng, "w2", (10, 16))]
    _save(path, nodes, weights, IMAGE_SHAPE, 10)
    return _noise(rng, IMAGE_SHAPE, 8)


def build_maximum(rng: np.random.Generator, path: Path, images: int) -> list[Feed]:
    """The largest of as many floats as `images` images hold: a body of any size at almost no cost to run."""
    row = (images * int(np.prod(IMAGE_SHAPE)),)
    _save(path, [helper.make_node("ReduceMax", ["x"], ["y"], axes=[1])], [], row, 1)
    return _noise(rng, row, 1)


def build_relu(rng: np.random.Generator, path: Path) -> list[Feed]:
    """16 MiB in and as much out, so that nearly all of the cost is moving them."""
    width = 4 << 20
    _save(path, [helper.make_node("Relu", ["x"], ["y"])], [], (width,), width)
    return _noise(rng, (width,), 2)


def build_encoder(rng: np.random.Generator, path: Path, length: int = 128) -> list[Feed]:
    onnx.save(networks.encoder(rng, length), path)
    rows = rng.integers(networks.VOCABULARY, size=(4, 1, length))
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in rows]


def fetch_minilm(rng: np.random.Generator, path: Path) -> list[Feed]:
    """Runs of real words, 4 to 16 tokens with [CLS] and [SEP], each length as often. The first has 16."""
    from huggingface_hub import hf_hub_download

    path.write_bytes(Path(hf_hub_download(MINILM, "onnx/model.onnx")).read_bytes())
    vocabulary = json.loads(Path(hf_hub_download(MINILM, "tokenizer.json")).read_bytes())["model"]["vocab"]
    first, *words, last = (vocabulary[word] for word in ("[CLS]", *PROSE.split(), "[SEP]"))
    lengths = rng.permutation(np.repeat(np.arange(4, 17), 16))
    feeds: list[Feed] = []
    for length in np.roll(lengths, -int(np.argmax(lengths))):
        start = rng.integers(len(words) - length)
        ids = np.array([[first, *words[start : start + length - 2], last]], np.int64)
        feeds.append({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
    return feeds


def build(name: str, path: Path) -> list[Feed]:
    rng = np.random.default_rng(0)
    match name.split("-"):
        case ["small"]:
            return build_mlp(rng, path, (16, 32, 4))
        case ["wide"]:
            return build_mlp(rng, path, (256, 2048, 2048, 10))
        case ["image"]:
            return build_cnn(rng, path)
        case ["relu"]:
            return build_relu(rng, path)
        case ["heavy"]:
            return build_mlp(rng, path, (4096, 4096, 4096))
        case ["resnet50"]:
            onnx.save(networks.resnet50(rng), path)
            return _noise(rng, IMAGE_SHAPE, 4)
        case ["bert"]:
            return build_encoder(rng, path)
        case ["minilm"]:
            return fetch_minilm(rng, path)
        case ["maximum", images]:
            return build_maximum(rng, path, int(images))
    raise SystemExit(f"No model is called {name}")


def _tensor(name: str, values: Array) -> Tensor:
    return Tensor(name, "FP32" if values.dtype == np.float32 else "INT64", values.shape, values.tobytes())


def main(name: str, index: Path) -> None:
    index.parent.mkdir(parents=True, exist_ok=True)
    path = index.with_name("model.onnx")
    feeds = build(name, path)
    session = Session(str(path))
    samples = tuple(
        Sample(tuple(_tensor(*item) for item in feed.items()), _tensor(session.output_name, session.run(feed)))
        for feed in feeds
    )
    for stale in index.parent.glob("*.msgpack"):
        stale.unlink()
    index.write_bytes(msgspec.msgpack.encode(Model(str(path), samples)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
