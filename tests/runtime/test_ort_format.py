import random

import numpy as np
import pytest
from msgspec.structs import replace

from edge.core.errors import LoadError
from edge.runtime.load.graph import read_graph
from edge.runtime.model_file import read_model_file
from edge.runtime.tasks.classes import choose_activation
from tests.support import graphs
from tests.support.model_folders import write
from tests.support.ort_files import as_ort

EXPORTS = ("bert-dynamo", "resnet-torchscript", "lstm-torchscript", "lightgbm")
BUILT = ("gather", "slow", "centred", "optional_shift", "scalar_input")


@pytest.mark.parametrize("name", EXPORTS + BUILT)
def test_the_facts_are_those_of_the_onnx_file_that_it_was_made_from(tmp_path, name):
    model = graphs.exported(name) if name in EXPORTS else getattr(graphs, name)()
    original = read_graph(graphs.save(model, tmp_path / "model.onnx"))
    converted = read_graph(write(tmp_path / "model.ort", as_ort(model)))
    assert replace(converted, rewritten=None) == replace(original, rewritten=None)
    assert bool(converted.rewritten) == bool(original.rewritten)


def test_fused_nodes_come_before_those_that_read_them(tmp_path):
    graph = read_model_file(write(tmp_path / "model.ort", as_ort(graphs.exported("bert-dynamo")))).graph
    known = {"", *(each.name for each in (*graph.input, *graph.initializer))}
    for node in graph.node:
        assert known.issuperset(node.input)
        known.update(node.output)
    assert any(node.domain == "com.microsoft" for node in graph.node)


def test_operators_for_one_kind_of_cpu_prove_nothing(tmp_path):
    path = write(tmp_path / "model.ort", as_ort(graphs.cnn(), "ORT_ENABLE_ALL"))
    if not any("nchwc" in node.domain for node in read_model_file(path).graph.node):
        pytest.skip("this CPU has no blocked layout")
    graph = read_graph(path)
    assert "nchwc" in graph.row_mixing and graph.traits.shaping_node


@pytest.mark.parametrize(("last", "score"), [("Sigmoid", 0), ("Identity", 0.5)])
def test_a_classifiers_scores_are_squashed_once_though_the_activation_is_fused(tmp_path, last, score):
    nodes = [graphs.node("Gemm", ["x", "w"], ["logits"]), graphs.node(last, ["logits"], ["y"])]
    model = graphs.build(nodes, [graphs.value("x")], [graphs.value("y")], w=np.eye(4, dtype=np.float32))
    path = write(tmp_path / "model.ort", as_ort(model))
    assert len(read_model_file(path).graph.node) == 1
    activate = choose_activation("multi_label_classification", [np.zeros(4)], path, "y")
    assert activate(np.zeros(4)).tolist() == [score] * 4


def test_damage_is_a_load_error(tmp_path):
    whole, generator, refused = as_ort(graphs.slow()), random.Random(0), 0
    for _ in range(300):
        content = bytearray(whole)
        for _ in range(8):
            content[generator.randrange(len(content))] = generator.randrange(256)
        try:
            read_graph(write(tmp_path / "model.ort", bytes(content)))
        except LoadError:
            refused += 1
    assert refused > 50
