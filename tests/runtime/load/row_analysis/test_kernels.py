"""Operators whose result in ONNX Runtime varies with a row's place in memory are repaired, or else not batched."""

import json

import numpy as np
import onnx
import pytest
from onnx import parser

from edge.runtime.load.graph import read_graph
from tests.support import graphs
from tests.support.random_graphs import session_of
from tests.support.server import Server, outputs_of, tensor

CONSTANTS = (
    "int64[1] second = {1}, int64[1] last = {-1}, float[3] twice = {1, 1, 2}, int64[1] nine = {9}, bool yes = {1}"
)
SOFTMAX = "m = ReduceMax (x, last) d = Sub (x, m) e = Exp (d) s = ReduceSum (e, {}) y = Div (e, s)"
AWKWARD = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, 1, -9, 2, 3e9, -3e9, *range(20)])


def model_of(body, row="3, 5", functions=""):
    header = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
    return parser.parse_model(f"{header} g (float[n, {row}] x) => (float[] y) <{CONSTANTS}> {{{body}}} {functions}")


@pytest.fixture
def read(tmp_path):
    return lambda model: read_graph(graphs.save(model, tmp_path / "model.onnx"))


@pytest.mark.parametrize(
    ("body", "is_rewritten"),
    [
        ("y = ReduceMax (x, last)", True),
        ("y = ReduceMin <keepdims = 0> (x, second)", True),
        ("c = Cast <to = 11> (x) m = ReduceMin (c, last) y = Cast <to = 1> (m)", True),
        ("c = Cast <to = 10> (x) m = ReduceMax (c, last) y = Cast <to = 1> (m)", True),
        (
            "y = If (yes) <then_branch = t () => (float[] a) {a = ReduceMax (x, last)}, "
            "else_branch = e () => (float[] b) {b = ReduceMin (x, last)}>",
            True,
        ),
        (SOFTMAX.format("last"), False),
        (SOFTMAX.format("second"), True),
        ("c = Cast <to = 6> (x) m = ReduceMax (c, last) y = Cast <to = 1> (m)", False),
        *(
            (f"c = Cast <to = 7> (x) k = Squeeze (nine) n = Neg (k) m = {each} y = Cast <to = 1> (m)", True)
            for each in (
                "ReduceMax (c, last)",
                "ReduceMin <keepdims = 0> (c, last)",
                "Max (k, c)",
                "Min (c, k, n)",
                "Clip (c, n, k)",
                'Clip (c, "", k)',
            )
        ),
        ("c = Cast <to = 9> (x) u = Cast <to = 12> (c) y = Cast <to = 1> (u)", False),
        ("m = ReduceMax (twice) y = Mul (x, m)", False),
        ("y = LogSoftmax (x)", False),
        ('y = Resize <mode = "linear"> (x, "", twice)', True),
        ('s = Shape <end = 2> (x) t = Concat <axis = 0> (s, nine) y = Resize <mode = "linear"> (x, "", "", t)', True),
    ],
)
def test_a_row_gets_the_same_answer_at_any_place(read, body, is_rewritten):
    graph = read(model := model_of(body))
    assert (graph.row_mixing, bool(graph.rewritten)) == ("", is_rewritten)
    session = session_of(onnx.load_from_string(graph.rewritten) if is_rewritten else model)
    x = np.random.default_rng(0).choice(AWKWARD, (200, 3, 5))
    alone = np.concatenate([session.run(None, {"x": row[None].copy()})[0] for row in x])
    np.testing.assert_allclose(session.run(None, {"x": x})[0], alone, rtol=1e-5, atol=1e-30)
    finite = {"x": np.random.default_rng(1).normal(size=(4, 3, 5)).astype(np.float32)}
    np.testing.assert_allclose(session.run(None, finite)[0], session_of(model).run(None, finite)[0], atol=1e-6)


@pytest.mark.parametrize(
    "body",
    [
        "y = Hardmax (x)",
        "c = Cast <to = 7> (x) s = Sign (c) y = Cast <to = 1> (s)",
        "u = Cast <to = 12> (x) y = Cast <to = 1> (u)",
        "k = Cast <to = 12> (nine) u = CastLike (x, k) y = Cast <to = 1> (u)",
        "c = Cast <to = 11> (x) l = LogSoftmax (c) y = Cast <to = 1> (l)",
        "y = local.Largest (x, last)",
    ],
)
def test_what_is_not_repaired_is_not_proved(read, body):
    function = '<domain: "local", opset_import: ["": 18]> Largest (a, axes) => (b) {b = ReduceMax (a, axes)}'
    graph = read(model_of(body, functions=function))
    assert "a row's position" in graph.row_mixing and not graph.rewritten


def test_a_served_maximum_is_batched_and_gives_what_numpy_does(tmp_path):
    x = np.random.default_rng(0).choice(AWKWARD, (30, 5))
    x[::3] = [0.5, np.nan, -9, 1, 0]
    with Server(graphs.save(model_of("y = ReduceMax (x, second)", "5"), tmp_path / "top.onnx")) as server:
        assert server.client.get("/v2/models/top/config").json()["max_batch_size"] == 32
        for rows in (x[:1], x):
            reply = server.client.post("/v2/models/top/infer", content=json.dumps({"inputs": [tensor("x", rows)]}))
            np.testing.assert_array_equal(outputs_of(reply)["y"], rows.max(1, keepdims=True))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = ReduceMax (x, second)", lambda x: x.max(1, keepdims=True)),
        ("a = Concat <axis = 0> (second, last) y = ReduceMin <keepdims = 0> (x, a)", lambda x: x.min((1, 2))),
        ("y = Max (nine, x)", lambda x: np.maximum(x, 9)),
        ("a = Squeeze (last) b = Squeeze (nine) y = Clip (x, a, b)", lambda x: x.clip(-1, 9)),
    ],
)
def test_large_integers_are_ordered_exactly(read, body, expected):
    model = model_of(body)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.INT64
    x = np.random.default_rng(0).choice([3, -5, 2**31, 3 * 10**9, -3 * 10**9, 2**62, 2**62 + 1], (20, 3, 5))
    session = session_of(onnx.load_from_string(read(model).rewritten))
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected(x))
