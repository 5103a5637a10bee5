"""The modules of sentence-transformers that follow the graph, in numpy: poolings, and layers on the pooled vector."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors
from msgspec import Struct
from numpy.typing import NDArray

from edge.core.errors import LoadError, quoted
from edge.core.tensors import Datatype, numpy_dtype
from edge.runtime.tasks.sidecars import Sidecars, cannot_apply

Vector = NDArray[Any]
Layer = Callable[[Vector], Vector]

#: Each takes the tokens' vectors and their positions, counted from 1.
POOLINGS: dict[str, Callable[[Vector, Vector], Vector]] = {
    "cls": lambda vectors, _: vectors[0],
    "max": lambda vectors, _: vectors.max(axis=0),
    "mean": lambda vectors, _: vectors.mean(axis=0),
    "mean_sqrt_len_tokens": lambda vectors, _: vectors.sum(axis=0) / math.sqrt(len(vectors)),
    "weightedmean": lambda vectors, positions: positions @ vectors / positions.sum(),
    "lasttoken": lambda vectors, _: vectors[-1],
}
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.array([math.erf(each) for each in x / math.sqrt(2)], np.float32)) / 2,
}
_WEIGHT_TYPES: dict[str, Datatype] = {"F16": "FP16", "BF16": "BF16", "F32": "FP32", "F64": "FP64"}
_POOLED = "sentence_embedding"


class _LayerConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The `config.json` of a Dense, LayerNorm or Normalize module."""

    in_features: int = 0
    out_features: int = 0
    dimension: int = 0
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = _POOLED
    module_output_name: str | None = None


class Module(Struct, frozen=True):
    """An entry of `modules.json`."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The class's name, where it is one of sentence-transformers' own."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type

    def file(self, name: str) -> str:
        return f"{self.path}/{name}" if self.path else name


def unit_length(vector: Vector) -> Vector:
    return vector / np.float32(max(float(np.linalg.norm(vector)), 1e-12))


def widths(files: Sidecars, module: Module) -> tuple[int, int] | None:
    """The sizes of the vectors that a module takes and gives; None if it takes any, and keeps it."""
    if module.kind not in ("Dense", "LayerNorm"):
        return None
    config = _config(files, module)
    return config.in_features or config.dimension, config.out_features or config.dimension


def load_layer(files: Sidecars, module: Module) -> Layer:
    if module.kind not in ("Dense", "LayerNorm", "Normalize"):
        raise cannot_apply("modules.json", "type", module.type)
    config = _config(files, module)
    for key in ("module_input_name", "module_output_name"):
        if getattr(config, key) not in (None, _POOLED):
            raise cannot_apply(module.file("config.json"), key, getattr(config, key))
    if module.kind == "Normalize":
        return unit_length
    if module.kind == "Dense":
        return _dense(files, module, config)
    gain, bias = _weights(files, module, dict.fromkeys(("norm.weight", "norm.bias"), (config.dimension,))).values()
    return lambda x: (x - x.mean()) / np.sqrt(x.var() + np.float32(1e-5)) * gain + bias


def _config(files: Sidecars, module: Module) -> _LayerConfig:
    config = files.read_json(module.file("config.json"), _LayerConfig) if module.path else None
    if config is None and module.kind != "Normalize":
        raise LoadError(
            f"modules.json lists a {module.kind} module, but {quoted(module.file('config.json'))} is missing"
        )
    return config or _LayerConfig()


def _dense(files: Sidecars, module: Module, config: _LayerConfig) -> Layer:
    activate = _ACTIVATIONS.get(config.activation_function.rpartition(".")[2])
    if activate is None or not config.activation_function.startswith("torch."):
        raise cannot_apply(module.file("config.json"), "activation_function", config.activation_function)
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (config.out_features, config.in_features)}
    if config.bias:
        shapes["linear.bias"] = (config.out_features,)
    if config.use_residual and config.in_features != config.out_features:
        shapes["residual.weight"] = shapes["linear.weight"]
    weights = _weights(files, module, shapes)

    def dense(x: Vector) -> Vector:
        y = activate(weights["linear.weight"] @ x + weights.get("linear.bias", 0))
        if config.use_residual:
            y = y + (weights["residual.weight"] @ x if "residual.weight" in weights else x)
        return y

    return dense


def _weights(files: Sidecars, module: Module, shapes: dict[str, tuple[int, ...]]) -> dict[str, Vector]:
    name = module.file("model.safetensors")
    path = files.find(name)
    if path is None:
        raise LoadError(
            f"modules.json lists a {module.kind} module, but {quoted(name)} is missing. Edge reads no "
            "pytorch_model.bin, which can hold code: save the model again with sentence-transformers"
        )
    try:
        saved = dict(safetensors.deserialize(path.read_bytes()))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise LoadError(f"{quoted(name)} cannot be used: {error}") from error
    weights = {}
    for key, shape in shapes.items():
        tensor = saved.get(key)
        if tensor is None or tuple(tensor["shape"]) != shape or tensor["dtype"] not in _WEIGHT_TYPES:
            raise LoadError(
                f"{quoted(name)} does not fit its config.json; expected floats {key} of shape {list(shape)}"
            )
        values = np.frombuffer(tensor["data"], numpy_dtype(_WEIGHT_TYPES[tensor["dtype"]]))
        weights[key] = values.astype(np.float32).reshape(shape)
    return weights
