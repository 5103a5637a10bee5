"""I/O binding on the CPU, in a real worker, and what a graph's operators say about it."""

import numpy as np
import onnx.parser
import pytest
from msgspec.structs import replace

from edge.core.inference import GraphTraits
from edge.core.spec import DeclaredTensor
from edge.ipc.messages import Failed
from edge.runtime.load.graph import read_graph
from edge.runtime.load.traits import read_traits
from edge.runtime.runner import MOST_PLANS
from tests.support import graphs
from tests.support.graphs import build, node, value
from tests.support.worker import Worker, start_message


def started(model, folder, settings=None, **options):
    path = graphs.save(model, folder / "model.onnx")
    return Worker(start_message(path, settings={"device_type": "cpu", **(settings or {})}, **options))


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def test_a_shape_is_bound_from_its_second_batch_and_stays_right_when_the_slots_grow(tmp_path):
    with started(graphs.affine(shape=("n", "m")), tmp_path) as worker:
        shapes = [(10, 4), (10, 4), (2, 4), (10, 4), (300, 400), (300, 400), (10, 4), (0, 4), (0, 4)]
        for seed, shape in enumerate(shapes):
            x = numbers(*shape, seed=seed)
            np.testing.assert_array_equal(worker.run(x=x)["y"], 2 * x + 1, strict=True)
    assert [path[0] for path in worker.paths] == list("cbcbcbbcc")


def test_only_the_shapes_that_were_used_last_keep_their_binding(tmp_path):
    with started(graphs.identity(), tmp_path) as worker:
        for length in (1, 2, *range(3, MOST_PLANS + 1), 1, MOST_PLANS + 1, 1, 2):
            worker.run(x=numbers(1, length))
    assert worker.paths[-4:] == ["bound", "copied", "bound", "copied"]


def test_a_refusal_through_a_binding_is_still_the_callers_fault(tmp_path):
    with started(graphs.picky(), tmp_path) as worker:
        worker.run(x=np.array([5001]))
        failed = worker.run(x=np.array([5055]))
        assert (failed.kind, failed.message.startswith("Gather node: indices element out")) == ("rejected", True)
        np.testing.assert_array_equal(worker.run(x=np.array([5003]))["y"], graphs.TABLE[[3]])
    assert worker.paths == ["copied", "bound"]


def test_declared_reshapes_and_optional_inputs_are_bound(tmp_path):
    inputs = (DeclaredTensor("x", "INT64", (-1, 1), reshape=(-1,)),)
    outputs = (DeclaredTensor("y", "FP32", (-1, 2, 2), reshape=(-1, 4)),)
    with started(graphs.gather(), tmp_path, inputs=inputs, outputs=outputs) as worker:
        for index in (1, -1):
            np.testing.assert_array_equal(worker.run(x=np.array([[index]]))["y"], graphs.TABLE[index].reshape(1, 2, 2))
        assert worker.paths == ["copied", "bound"]
    with started(graphs.optional_shift(), tmp_path) as worker:
        for seed in range(2):
            x, shift = numbers(2, 4, seed=seed), numbers(4, seed=seed)
            np.testing.assert_array_equal(worker.run(x=x, shift=shift)["y"], x + shift)
            np.testing.assert_array_equal(worker.run(x=x)["y"], x + 1)
        assert worker.paths == ["copied", "copied", "bound", "bound"]


def test_an_output_that_is_an_input_is_never_left_unwritten(tmp_path):
    with started(build([], [value("x")], [value("x")]), tmp_path) as worker:
        for seed in range(3):
            np.testing.assert_array_equal(worker.run(x=numbers(2, 4, seed=seed))["x"], numbers(2, 4, seed=seed))


def test_a_shape_that_turns_out_to_depend_on_values_ends_binding_and_fails_nobody(tmp_path):
    with started(graphs.empty_detector(), tmp_path) as first:
        facts = first.report.facts
        assert "its Compress node" in first.report.fast_paths["binding"]
    # As if it were an operator that Edge takes to be harmless.
    with started(graphs.empty_detector(), tmp_path, facts=replace(facts, traits=GraphTraits())) as worker:
        for found in (1, 1, 2, 1):
            x = np.float32([[graphs.TRIGGER] * 4] * found + [[0] * 4] * (3 - found))
            np.testing.assert_array_equal(worker.run(x=x)["y"], x[:found])
    assert worker.paths == ["copied", "bound", "copied", "copied"]


def test_a_bad_index_is_refused_in_the_same_words_on_both_paths(tmp_path):
    refusal = Failed("rejected", "input 'x': idx=10 is outside its table, which takes -10 to 9")
    with started(graphs.gather(), tmp_path) as worker:
        for _ in range(2):
            assert worker.run(x=np.array([0, 10])) == refusal
            np.testing.assert_array_equal(worker.run(x=np.array([-10, 9]))["y"], graphs.TABLE[[0, 9]])


def traits_of(body, inputs="int64[n] x", functions=""):
    return read_traits(
        onnx.parser.parse_model(f"""
            <ir_version: 8, opset_import: ["" : 17, "own" : 1]>
            g ({inputs}) => (float[] y) <float[3, 2] t = {{1, 2, 3, 4, 5, 6}}, int64[1] one = {{1}}> {{ {body} }}
            {functions}
        """)
    )


BRANCHES = "<then_branch = a () => (float[] p) {{ p = {} }}, else_branch = b () => (float[] q) {{ q = Identity(t) }}>"


@pytest.mark.parametrize(
    ("body", "limits"),
    [
        ("y = Gather(t, x)", (-3, 2)),
        ("y = Gather<axis = -1>(t, x)", (-2, 1)),
        ("a = Unsqueeze(x, one) b = Cast<to = 6>(a) c = Cast<to = 10>(t) y = Gather(c, b)", (-3, 2)),
        ("c = Constant<value = float[5] {1, 2, 3, 4, 5}>() a = Concat<axis = 0>(one, x) y = Gather(c, a)", (-5, 4)),
        ("a = Gather(t, x) b = Gather<axis = 1>(t, x) y = MatMul(b, a)", (-2, 1)),
        # Changed on the way, only partly used, never used, looked up in what varies, or guarded by a branch.
        ("a = Mod(x, one) y = Gather(t, a)", None),
        ("a = Slice(x, one, one) y = Gather(t, a)", None),
        ("a = Gather(t, x) y = Identity(t)", None),
        ("y = Gather(x, x)", None),
        (f"c = Less(x, one) y = If(c) {BRANCHES.format('Gather(t, x)')}", None),
    ],
)
def test_an_input_is_bounded_only_where_every_value_of_it_is_looked_up(body, limits):
    assert traits_of(body).index_ranges.get("x") == limits


def test_a_table_that_a_request_may_replace_bounds_nothing():
    assert traits_of("y = Gather(t, x)", "int64[n] x, float[m, 2] t").index_ranges == {}


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("s = Shape(x) a = Concat<axis = 0>(s, one) y = Reshape(x, a)", ""),
        ("a = Add(x, one) y = Reshape(t, a)", "Reshape"),
        ("y = NonZero(x)", "NonZero"),
        ("y = NonZero(t)", ""),
        ("a = RandomUniformLike(t) y = NonZero(a)", "NonZero"),
        (f"s = Size(x) c = Less(s, one) y = If(c) {BRANCHES.format('Relu(x)')}", ""),
        (f"s = Size(x) c = Less(s, one) y = If(c) {BRANCHES.format('Unique(x)')}", "Unique"),
        (f"s = Size(x) c = Less(s, one) a = If(c) {BRANCHES.format('Relu(x)')} y = Expand(t, a)", "Expand"),
        ("y = own.Spread(x, one)", ""),
        ("y = own.Spread(one, x)", "Tile"),
        ("y = own.Unheard(x)", "Unheard"),
    ],
)
def test_a_shape_depends_on_values_only_where_they_reach_an_operand_that_shapes(body, kind):
    function = '<domain: "own", opset_import: ["" : 17]> Spread (a, b) => (c) { c = Tile(a, b) }'
    assert traits_of(body, functions=function).shaping_node == kind


@pytest.mark.parametrize("declared", [[1, 4], ["n", 4, 1]])
def test_a_wrongly_declared_output_is_never_held_against_a_caller(tmp_path, declared):
    with started(build([node("Relu", ["x"], ["y"])], [value("x")], [value("y", declared)]), tmp_path) as worker:
        for seed in range(3):
            np.testing.assert_array_equal(worker.run(x=(x := numbers(2, 4, seed=seed)))["y"], np.maximum(x, 0))


def test_nodes_out_of_order_are_read_like_any_others(tmp_path):
    model = graphs.text_encoder()
    in_order = read_graph(graphs.save(model, tmp_path / "model.onnx"))
    model.graph.node.reverse()
    assert read_graph(graphs.save(model, tmp_path / "model.onnx")) == in_order
    assert (in_order.traits.index_ranges, in_order.row_mixing) == ({"ids": (-10, 9)}, "")
