"""Which models are batched, and why not."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from edge.core.errors import LoadError
from edge.core.spec import PaddedInput, PaddedOutput, Padding
from tests.support import graphs
from tests.support.graphs import build, node, value
from tests.support.worker import load_file, load_here, skip_row_analysis, write_warmup


def batching_of(model, folder, **settings):
    return load_here(model, folder, settings=settings).report.facts.batching


def logarithm():
    return build([node("Log", ["x"], ["y"])], [value("x")], [value("y")])


def constant_label():
    nodes = [node("Softmax", ["x"], ["scores"]), node("IsNaN", ["x"], ["label"])]
    return build(nodes, [value("x")], [value("scores"), value("label", datatype="BOOL")])


def one_row_inside():
    return build([node("Reshape", ["x", "shape"], ["y"])], [value("x")], [value("y", ["m", 4])], shape=[1, 4])


def scaled_by_largest(factor):
    nodes = [
        node("ReduceMax", ["x"], ["top"]),
        node("Div", ["x", "top"], ["unit"]),
        node("Mul", ["unit", "factor"], ["y"]),
    ]
    return build(nodes, [value("x")], [value("y")], factor=factor)


@pytest.mark.parametrize(
    "make",
    [
        *(partial(graphs.identity, datatype) for datatype in graphs.ELEMENT_TYPES),
        graphs.sum_and_difference,
        graphs.optional_shift,
        partial(graphs.mlp, (256, 2048, 512, 1)),
        graphs.cnn,
        partial(graphs.cnn, kernel=33),
        partial(graphs.cnn, ("n", "channels", "height", "width")),
        graphs.gather,
        graphs.text_encoder,
        logarithm,
        constant_label,
    ],
)
def test_independent_rows_are_batched(tmp_path, make):
    batching = batching_of(make(), tmp_path)
    assert (batching.size, batching.splits) == (32, False), batching.reason


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (graphs.mean_over_rows, "'y' has shape [1, 4] for 8 rows"),
        (graphs.centred, "when rows run together"),
        (graphs.cumsum, "when rows run together"),
        (partial(scaled_by_largest, 1.0), "when rows run together"),
        (partial(scaled_by_largest, 1e-9), "when rows run together"),
        (graphs.voice, "'scales' has a fixed first axis of 3"),
        (graphs.state_on_axis_one, "'state' has a fixed first axis of 2"),
        (partial(graphs.state_on_axis_one, "layers"), "for one row"),
        (graphs.scalar_input, "'gain' is a scalar"),
        (graphs.fixed_batch, "fixed first axis of 1"),
        (partial(graphs.identity, shape=None), "no declared shape"),
        (one_row_inside, "runs single rows but not 8 together"),
        (graphs.empty_detector, "is empty"),
        (graphs.constant_output, "is the same for all"),
        (graphs.noisy, "is random"),
        (graphs.dynamically_quantized, "when rows run together"),
        (graphs.picky, "rejects made-up input"),
        (partial(graphs.identity, "BOOL", ["n"]), "under 4 distinct rows"),
    ],
)
def test_the_probe_alone_leaves_other_models_unbatched_with_the_reason(tmp_path, monkeypatch, make, reason):
    assert batching_of(make(), tmp_path).size == 0
    skip_row_analysis(monkeypatch)
    batching = batching_of(make(), tmp_path)
    assert batching.size == 0
    assert reason in batching.reason


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (graphs.mean_for_nan, "its ReduceMean node works across the rows of a batch"),
        (graphs.drops_triggered_rows, "its Compress node works across the rows of a batch"),
        (graphs.slow, "its ReduceMax node works across the rows of a batch"),
    ],
)
def test_the_graph_shows_what_the_probe_misses(tmp_path, monkeypatch, make, reason):
    batching = batching_of(make(), tmp_path)
    assert (batching.size, batching.reason) == (0, reason)
    skip_row_analysis(monkeypatch)
    assert batching_of(make(), tmp_path).size == 32


def test_real_rows_let_a_picky_model_batch(tmp_path):
    assert "warmup.json" in load_here(graphs.picky(), tmp_path).report.warnings[0]
    write_warmup(tmp_path, {"x": np.arange(5000, 5004)})
    report = load_here(graphs.picky(), tmp_path).report
    assert (report.facts.batching.size, report.warnings) == (32, ())


def test_real_rows_show_what_noise_misses(tmp_path, monkeypatch):
    skip_row_analysis(monkeypatch)
    assert batching_of(graphs.drops_triggered_rows(), tmp_path).size == 32
    write_warmup(tmp_path, {"x": np.full((1, 4), graphs.TRIGGER, np.float32)})
    assert batching_of(graphs.drops_triggered_rows(), tmp_path).size == 0


@pytest.mark.parametrize(("make", "warnings"), [(graphs.affine, 0), (graphs.cumsum, 1), (graphs.mean_for_nan, 1)])
def test_a_configured_size_is_obeyed_with_a_warning_if_rows_may_mix(tmp_path, make, warnings):
    report = load_here(make(), tmp_path, settings={"batch_size": 8}).report
    assert (report.facts.batching.size, report.facts.batching.splits, len(report.warnings)) == (8, True, warnings)


def test_a_configured_size_needs_a_common_first_axis(tmp_path):
    with pytest.raises(LoadError, match=r"no common first axis.*'scales'"):
        batching_of(graphs.voice(), tmp_path, batch_size=8)
    assert batching_of(graphs.voice(), tmp_path, batch_size=1).size == 0


def test_a_size_of_zero_turns_batching_off(tmp_path):
    assert batching_of(graphs.affine(), tmp_path, batch_size=0).size == 0


def minilm(name):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


@pytest.mark.hub
def test_a_real_text_encoder_is_batched_and_padded():
    inputs = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], PaddedInput())
    padding = Padding((16, 64), inputs, {"last_hidden_state": PaddedOutput()})
    batching = load_file(minilm("model"), settings={"padding": padding}, snapshot=False).report.facts.batching
    assert (batching.size, batching.pads) == (32, True)


@pytest.mark.hub
def test_its_quantised_form_is_caught_by_its_nodes_and_by_its_answers_alone(monkeypatch):
    path = minilm("model_quantized")
    assert "DynamicQuantizeLinear" in load_file(path, snapshot=False).report.facts.batching.reason
    skip_row_analysis(monkeypatch)
    batching = load_file(path, snapshot=False).report.facts.batching
    assert batching.size == 0
    assert "moves by" in batching.reason
