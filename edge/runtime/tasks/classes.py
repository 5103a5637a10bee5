"""A classifier's classes: the name of each, and what turns the model's output into their scores."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from edge.core.errors import LoadError
from edge.core.tensors import TensorSpec
from edge.runtime.model_file import read_model_file
from edge.runtime.tasks.sidecars import Sidecars, cannot_apply

Activation = Callable[[NDArray[Any]], NDArray[Any]]

_PROBLEM_TYPES = (None, "single_label_classification", "multi_label_classification", "regression")
#: Operators that pass their first input's values on, at most rounded.
_PASSING = (
    "Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Dropout", "Clip", "QuantizeLinear",
    "DequantizeLinear",
)  # fmt: skip
#: TorchServe's file may give a class several names, of which the last is shown.
_Table = dict[str, str | list[str]] | list[str]


def choose_activation(
    problem_type: str | None, samples: Sequence[NDArray[Any]], graph_path: Path, output_name: str
) -> Activation:
    """What transformers' pipeline applies, unless the graph has applied it: a second one would flatten the scores."""
    if problem_type not in _PROBLEM_TYPES:
        raise cannot_apply("config.json", "problem_type", problem_type)
    if problem_type == "regression":
        return _unchanged
    independent = problem_type == "multi_label_classification" or samples[0].size == 1
    if all(row.min() >= 0 and row.max() <= 1 for row in samples):
        sums_to_one = not independent and all(abs(row.sum() - 1) < 0.01 for row in samples)
        # Logits can lie between 0 and 1 too, so only the graph can tell.
        if sums_to_one or _ends_in_probabilities(graph_path, output_name):
            return _unchanged
    return _sigmoid if independent else _softmax


def _ends_in_probabilities(path: Path, output_name: str) -> bool:
    graph = read_model_file(path).graph
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.get(output_name)
    while node is not None and node.op_type in _PASSING:
        node = producers.get(node.input[0])
    if node is None:
        return False
    # An optimised graph has the activation inside the operator before it.
    fused = [each.s.decode(errors="replace") for each in node.attribute if each.name == "activation"]
    return any(kind in ("Sigmoid", "HardSigmoid", "Softmax") for kind in (node.op_type, *fused))


def _unchanged(scores: NDArray[Any]) -> NDArray[Any]:
    return scores


def _sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    scores: NDArray[Any] = np.exp(-np.logaddexp(0, -logits))
    return scores


def _softmax(logits: NDArray[Any]) -> NDArray[Any]:
    scores: NDArray[Any] = np.exp(logits - logits.max())
    scores /= scores.sum()
    return scores


#: By the names that transformers' pipelines take.
ACTIVATIONS: dict[str, Activation] = {"none": _unchanged, "sigmoid": _sigmoid, "softmax": _softmax}


class _Config(Struct, frozen=True):
    id2label: dict[str, str] | None = None
    label_names: _Table | None = None


def read_label_table(files: Sidecars) -> tuple[dict[str, str], str] | None:
    """The labels by their classes' numbers, and where they are from. None if no file names the classes."""
    source = "index_to_name.json"
    table: _Table | None = files.read_json(source, _Table)  # type: ignore[arg-type]
    if table is None:
        config = files.read_json("config.json", _Config) or _Config()
        source = f"{'label_names' if config.label_names else 'id2label'} of config.json"
        table = config.label_names or (None if config.id2label is None else dict(config.id2label))
    if table is None:
        return None
    if isinstance(table, dict) and isinstance(names := table.get("object_type_names"), list):
        table = names
    if isinstance(table, list):
        table = {str(index): name for index, name in enumerate(table)}
    return {key: entry if isinstance(entry, str) else "".join(entry[-1:]) for key, entry in table.items()}, source


def read_labels(files: Sidecars, output: TensorSpec, count: int) -> list[str] | None:
    """One label for each of `count` classes, or None if nothing names them. Raises LoadError if they do not fit."""
    if (found := read_label_table(files)) is None:
        return _declared_labels(output, count) if output.classes else None
    table, source = found
    # Labels for 1000 classes on a model with a background class as well would all be off by one.
    missing = next((index for index in range(count) if not table.get(str(index))), None)
    if len(table) != count or missing is not None:
        gap = "" if missing is None else f" and none for class {missing}"
        raise LoadError(f"{source} has {len(table)} labels{gap}; expected one for each class from 0 to {count - 1}")
    return [table[str(index)] for index in range(count)]


def _declared_labels(output: TensorSpec, count: int) -> list[str]:
    """From `label_filename` or the graph. A blank line holds a class's place only where the count needs it to."""
    lines = [str(label).strip() for label in output.classes or ()]
    labels = [line for line in lines if line]
    if len(labels) == count:
        return labels
    if len(lines) < count or any(lines[count:]):
        raise LoadError(f"output {output.name!r} has {len(labels)} labels; expected one for each of {count} classes")
    return [line or str(index) for index, line in enumerate(lines[:count])]
