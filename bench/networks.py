"""Builds ResNet-50 and a BERT-sized encoder with random weights, for boxes that cannot download the real ones."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY = 30522


class _Builder:
    """Names each node's output, and each weight, by its number."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[TensorProto] = []

    def node(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{kind}{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        self._weights.append(numpy_helper.from_array(np.asarray(value, dtype), f"w{len(self._weights)}"))
        return self._weights[-1].name

    def random(self, shape: tuple[int, ...], deviation: float) -> str:
        return self.constant(self._rng.standard_normal(shape, np.float32) * np.float32(deviation))

    def model(self, inputs: list[onnx.ValueInfoProto], output: onnx.ValueInfoProto) -> onnx.ModelProto:
        graph = helper.make_graph(self._nodes, "network", inputs, [output], self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def resnet50(rng: np.random.Generator) -> onnx.ModelProto:
    """`x` [batch, 3, 224, 224] to `y` [batch, 1000], with batch normalisation folded in, as exporters leave it."""
    net = _Builder(rng)

    def convolve(x: str, inward: int, outward: int, size: int, stride: int = 1, gain: float = 2.0) -> str:
        weights = net.random((outward, inward, size, size), (gain / inward / size**2) ** 0.5)
        return net.node("Conv", x, weights, net.random((outward,), 0.01), strides=[stride] * 2, pads=[size // 2] * 4)

    x = net.node("Relu", convolve("x", 3, 64, 7, 2))
    x, channels = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = net.node("Relu", convolve(x, channels, width, 1))
            y = net.node("Relu", convolve(y, width, width, 3, stride))
            # A weak branch keeps the sums near 1, so that FP16 can hold them.
            y = convolve(y, width, 4 * width, 1, gain=0.1)
            shortcut = x if block else convolve(x, channels, 4 * width, 1, stride, gain=1)
            x, channels = net.node("Relu", net.node("Add", y, shortcut)), 4 * width
    x = net.node("Flatten", net.node("GlobalAveragePool", x))
    net.node("Gemm", x, net.random((1000, channels), channels**-0.5), net.random((1000,), 0.01), transB=1, output="y")
    image = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3, 224, 224])
    return net.model([image], helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 1000]))


def encoder(rng: np.random.Generator, length: int, layers: int = 12, width: int = 768) -> onnx.ModelProto:
    """`input_ids` and `attention_mask` [batch, length] to the first token's vector `y`. BERT-base's size by default."""
    net, heads = _Builder(rng), width // 64

    def dense(x: str, inward: int, outward: int) -> str:
        product = net.node("MatMul", x, net.random((inward, outward), inward**-0.5))
        return net.node("Add", product, net.random((outward,), 0.01))

    def normalize(x: str, residual: str) -> str:
        scale, shift = net.constant(np.ones(width)), net.constant(np.zeros(width))
        return net.node("LayerNormalization", net.node("Add", x, residual), scale, shift)

    def split_heads(x: str, order: list[int]) -> str:
        shape = net.constant([0, 0, heads, 64], np.int64)
        return net.node("Transpose", net.node("Reshape", dense(x, width, width), shape), perm=order)

    mask = net.node("Unsqueeze", "attention_mask", net.constant([1, 2], np.int64))
    hidden = net.node("Sub", net.constant(1), net.node("Cast", mask, to=TensorProto.FLOAT))
    mask = net.node("Mul", hidden, net.constant(-10000))
    x = normalize(net.node("Gather", net.random((VOCABULARY, width), 1), "input_ids"), net.random((length, width), 1))
    for _ in range(layers):
        scores = net.node("MatMul", split_heads(x, [0, 2, 1, 3]), split_heads(x, [0, 2, 3, 1]))
        weights = net.node("Softmax", net.node("Add", net.node("Div", scores, net.constant(8)), mask), axis=-1)
        mixed = net.node("Transpose", net.node("MatMul", weights, split_heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = normalize(dense(net.node("Reshape", mixed, net.constant([0, 0, width], np.int64)), width, width), x)
        y = dense(x, width, 4 * width)
        gate = net.node("Add", net.node("Erf", net.node("Div", y, net.constant(2**0.5))), net.constant(1))
        x = normalize(dense(net.node("Mul", net.node("Mul", y, gate), net.constant(0.5)), 4 * width, width), x)
    net.node("Gather", x, net.constant(0, np.int64), axis=1, output="y")
    names = ("input_ids", "attention_mask")
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", length]) for name in names]
    return net.model(inputs, helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", width]))
