"""Pairs of graphs that differ in one detail: one is proved, and the other is refused with its reason."""

import gc
import weakref

import numpy as np
import pytest
from onnx import TensorProto, helper, parser

from edge.runtime.load import row_analysis
from edge.runtime.load.graph import read_graph
from edge.runtime.load.row_analysis import analyse_rows
from tests.support import graphs

HEADER = '<ir_version: 10, opset_import: ["": {}, "ai.onnx.ml": 3, "com.microsoft": 1, "local": 1]>'
CONSTANTS = """
    int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1}, int64[1] rest = {-1},
    int64[1] two = {2}, int64[1] four = {4}, bool yes = {1}, float unit = {1}, float[4] gain = {1, 1, 1, 1}
"""
ROWS = "size = Shape <end = 1> (x)"
ACROSS, SIZE, POSITION = "across the rows", "on the batch size", "a row's position"


@pytest.fixture
def why(tmp_path):
    """The reason for a graph from `x` [n, length, 4] to `y`, in ONNX's text form."""

    def analyse(body, functions="", opset=18, inputs="float[n, length, 4] x", **weights):
        model = parser.parse_model(
            f"{HEADER.format(opset)} g ({inputs}) => (float[] y) <{CONSTANTS}> {{{body}}} {functions}"
        )
        for name, shape in weights.items():
            model.graph.initializer.append(helper.make_tensor(name, TensorProto.FLOAT, shape, np.ones(shape).flat))
        return read_graph(graphs.save(model, tmp_path / "model.onnx")).row_mixing

    return analyse


@pytest.mark.parametrize(
    ("body", "proved", "refused", "reason"),
    [
        ("y = Softmax <axis = @> (x)", "1", "-3", ACROSS),
        ("m = ReduceMax (x, @) y = Sub (x, m)", "second", '""', ACROSS),
        ("n = Shape <start = @, end = 2> (x) k = ReduceProd (n) f = Cast <to = 1> (k) y = Div (x, f)", "1", "0", SIZE),
        (
            "s = Shape (x) n = Gather (s, @) r = Range (zero, n, one) f = Cast <to = 1> (r) y = Add (x, f)",
            "one", "zero", POSITION,
        ),
        (f"{ROWS} y = Slice (x, first, @, first)", "size", "four", ACROSS),
        (f"{ROWS} y = Slice (x, first, @, second)", "four", "size", SIZE),
        ("t = Transpose <perm = @> (x) y = MatMul (x, t)", "[0, 2, 1]", "[1, 2, 0]", POSITION),
        # Two rows of odd length share a pair.
        (
            "p = Concat <axis = 0> (rest, two) "
            "r = ReduceSum (x, @) a = Reshape (r, p) b = Softmax (a) z = Shape (r) y = Reshape (b, z)",
            "second", "two", "may cut across",
        ),
        # The batch axis is merged behind the sequence, and must be split out the same way.
        (
            "t = Transpose <perm = [1, 0, 2]> (x) f = Flatten <axis = 2> (t) s = Shape (@) r = Reshape (f, s) "
            "y = Transpose <perm = [1, 0, 2]> (r)",
            "t", "x", "may cut across",
        ),
        ("p, at = MaxPool <kernel_shape = [1]> (x) y = Cast <to = 1> (@)", "p", "at", "rest of a batch"),
        ("u = Unsqueeze (x, second) y = Squeeze (u@)", ", second", "", "when there is one row"),
        ("no = Not (yes) y = Dropout (x, unit, @)", "no", "yes", "is random"),
        ("q, s, z = DynamicQuantizeLinear (@) y = Mul (x, s)", "gain", "x", ACROSS),
        (
            's = Constant <value_floats = [1.0, 1.0, 2.0]> () y = Resize <mode = "@"> (x, "", s)',
            "linear", "cubic", ACROSS,
        ),
        # Some converters slice a shape as floats.
        (
            "s = Shape (x) f = Cast <to = 1> (s) n = Slice (f, first, second) i = Cast <to = 7> (n) "
            "t = Concat <axis = 0> (i, rest) r = Reshape (x, t) y = Mul (r, @)",
            "unit", "n", SIZE,
        ),
        ("y = BatchNormalization <training_mode = @> (x, gain, gain, gain, gain)", "0", "1", ACROSS),
        ("y = @ (x)", "Relu", "local.Mystery", "does not know its operator 'local.Mystery'"),
        ("y = Identity (@)", "x", "gain", "'y' does not have one row for each input row"),
        ("y = Flatten <axis = @> (x)", "1", "2", "'y' does not have one row for each input row"),
        ("unused = ReduceSum (x, @) y = Relu (x)", "second", "first", ACROSS),
        ("y = Relu (later) later = CumSum (x, @)", "one", "zero", ACROSS),
        (
            "s = SplitToSequence <axis = 2> (x) a = SequenceAt (s, one) y = CumSum (a, @)",
            "one", "zero", ACROSS,
        ),
    ],
)  # fmt: skip
def test_one_detail_decides(why, body, proved, refused, reason):
    assert why(body.replace("@", proved)) == ""
    assert reason in why(body.replace("@", refused))


def test_an_old_softmax_works_along_every_axis_from_its_own(why):
    body = "t = Transpose <perm = [1, 0, 2]> (x) s = Softmax <axis = 0> (t) y = Transpose <perm = [1, 0, 2]> (s)"
    assert why(body, opset=13) == ""
    assert ACROSS in why(body, opset=12)


def test_a_weight_with_a_value_for_each_position_is_refused(why):
    assert why("y = Add (x, w)", w=[1, 1, 4]) == ""
    assert POSITION in why("y = Add (x, w)", w=[8, 1, 4])


def test_a_tree_takes_a_list_of_numbers_for_one_sample(why):
    body = "y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1> (x)"
    assert why(body, inputs="float[n, 1] x") == ""
    assert ACROSS in why(body, inputs="float[n] x")


def test_a_place_that_can_be_negative_may_lie_in_the_row_before(why):
    body = f"""
        {ROWS} n = Squeeze (size) rows = Range (zero, n, one) length = Shape <start = 1, end = 2> (x)
        flat = Flatten <axis = 2> (x) start = Mul (rows, length) scores = ReduceSum <keepdims = 0> (x, two)
        best = ArgMax <axis = 1, keepdims = 0> (scores) before = Sub (best, one)
        at = Add (start, @) y = Gather (flat, at)
    """
    assert why(body.replace("@", "best")) == ""
    assert POSITION in why(body.replace("@", "before"))


def test_an_if_is_followed_into_both_branches_and_may_not_turn_on_the_batch(why):
    body = """
        size = Shape <start = {0}, end = {1}> (x) single = Equal (size, second)
        y = If (single) <then_branch = a () => (float[] p) {{p = Relu (x)}},
                         else_branch = b () => (float[] q) {{q = CumSum (x, {2})}}>
    """
    assert why(body.format(1, 2, "one")) == ""
    assert why(body.format(1, 2, "zero")) == f"its CumSum node works {ACROSS} of a batch"
    assert SIZE in why(body.format(0, 1, "one"))


def test_a_loop_is_followed_past_its_first_step(why):
    body = """
        y, last = Loop (four, yes, x, one) <body = b (int64 i, bool go, float[] v, int64 axis) => (
            bool again, float[] w, int64 next) {again = Identity (go) w = CumSum (v, axis) next = @ (axis, one)}>
    """
    assert why(body.replace("@", "Mul")) == ""
    assert "CumSum" in why(body.replace("@", "Sub"))


def test_a_loop_may_not_take_its_course_from_the_batch(why):
    body = f"""
        {ROWS} positive = Greater (x, unit)
        y = Loop (@, x) <body = b (int64 i, bool go, float[] v) => (bool again, float[] w) {{
            again = Identity (go) w = Add (v, v)}}>
    """
    assert why(body.replace("@", "four, yes")) == ""
    assert SIZE in why(body.replace("@", "size, yes"))
    assert "one course for all the rows" in why(body.replace("@", "four, positive"))


def test_a_scan_may_not_step_through_the_rows(why):
    body = """
        y = Scan (x) <num_scan_inputs = 1, scan_input_axes = [@], scan_output_axes = [@],
                      body = b (float[] item) => (float[] out) {out = Relu (item)}>
    """
    assert why(body.replace("@", "1")) == ""
    assert ACROSS in why(body.replace("@", "0"))


def test_a_function_is_followed_with_the_attributes_of_each_call(why):
    functions = """
        <domain: "local", opset_import: ["": 18]>
        Share <along: int = 0> (a) => (b) {b = Softmax <axis: int = @along> (a)}
    """
    assert why("y = local.Share <along = 2> (x)", functions) == ""
    assert "Softmax" in why("t = local.Share <along = 2> (x) y = local.Share (t)", functions)


def test_a_function_that_calls_itself_ends_the_analysis(why):
    functions = '<domain: "local", opset_import: ["": 18, "local": 1]> Again (a) => (b) {b = local.Again (a)}'
    assert "too deeply nested" in why("y = local.Again (x)", functions)


def test_the_fused_layers_of_an_optimised_encoder_are_followed(why):
    body = """
        e, lengths = com.microsoft.EmbedLayerNormalization (ids, "", table, table, "", gain, gain, mask)
        a = com.microsoft.Attention <num_heads = 2> (e, qkv, "", lengths)
        h = com.microsoft.MultiHeadAttention <num_heads = 2> (a, a, @, "", mask)
        s = com.microsoft.SkipLayerNormalization (h, e, gain, gain)
        m = com.microsoft.FusedMatMul <transB = 1> (s, square)
        y = com.microsoft.BiasGelu (m, gain)
    """
    options = {
        "inputs": "int32[n, length] ids, int32[n, length] mask",
        "table": [9, 4],
        "qkv": [4, 12],
        "square": [4, 4],
    }
    assert why(body.replace("@", "a"), **options) == ""
    turned = "t = Transpose <perm = [1, 0, 2]> (a)"
    assert "MultiHeadAttention" in why(turned + body.replace("@", "t"), **options)


@pytest.mark.parametrize("body", ["y = Transpose <perm = [7]> (x)", "y = Gather (x)", "y = Relu (y)", "z = Relu (x)"])
def test_a_malformed_graph_is_unproved_and_left_for_the_runtime_to_refuse(why, body):
    assert why(body) != ""


def test_an_input_with_a_default_is_also_followed_as_rows_since_a_config_can_require_it(why):
    body = "total = ReduceSum (w, first) y = Add (x, total)"
    assert why(body, inputs="float[n, 4] x, float[1, 4] w", w=[1, 4]) == ""
    assert ACROSS in why(body, inputs="float[n, 4] x, float[n, 4] w", w=[1, 4])


def test_a_reason_quotes_the_name_of_its_node(tmp_path):
    model = graphs.cumsum()
    model.graph.node[0].name = "running\ntotal"
    reason = read_graph(graphs.save(model, tmp_path / "model.onnx")).row_mixing
    assert reason == "its CumSum node 'running\\ntotal' works across the rows of a batch"


@pytest.mark.parametrize("make", [graphs.affine, graphs.slow, graphs.noisy])
def test_the_parsed_model_is_freed_without_the_garbage_collector(tmp_path, monkeypatch, make):
    class Held:
        def __init__(self, model):
            self.graph, self.functions, self.opset_import = model.graph, model.functions, model.opset_import
            references.append(weakref.ref(self))

    references = []
    monkeypatch.setattr(row_analysis, "analyse_rows", lambda model, signature, _: analyse_rows(Held(model), signature))
    gc.disable()
    try:
        read_graph(graphs.save(make(), tmp_path / "model.onnx"))
        assert [reference() for reference in references] == [None]
    finally:
        gc.enable()
