"""Decides what turns a classifier's output into the scores of its reply."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.runtime.model_file import read_model_file
from edge.runtime.tasks.sidecars import cannot_apply

Activation = Callable[[NDArray[Any]], NDArray[Any]]

_PROBLEM_TYPES = (None, "single_label_classification", "multi_label_classification", "regression")
#: Operators that pass their first input's values on, at most rounded.
_PASSING = (
    "Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Dropout", "Clip", "QuantizeLinear",
    "DequantizeLinear",
)  # fmt: skip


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
        if not independent and all(abs(row.sum() - 1) < 0.01 for row in samples):
            return _unchanged
        # Logits can lie between 0 and 1 too, so only the graph can tell.
        if _ends_in_probabilities(graph_path, output_name):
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
