"""Binding, page-locking, overlap, graphs and FP16, through ONNX Runtime's real CUDA provider on the test rig."""

import numpy as np
import onnxruntime
import pytest

from edge.core.spec import PaddedInput, PaddedOutput, Padding
from edge.ipc.messages import Failed
from edge.runtime.load.path_checks import MOST_LOCKED_BYTES
from tests.support import graphs
from tests.support.cuda_rig import Rig, needs_rig
from tests.support.graphs import build, node, value
from tests.support.server import wait_until
from tests.support.worker import Worker, start_message

pytestmark = needs_rig

MODES = {
    "bound": {},
    "overlapped": {"overlap_copies": True},
    "graph": {"cuda_graphs": True},
    "graph with overlap": {"cuda_graphs": True, "overlap_copies": True},
}
COPIES = ("copy_in", "copy_out")


def on_rig(rig, folder, model=None, **settings):
    path = graphs.save(model or graphs.mlp(), folder / "model.onnx")
    worker = Worker(start_message(path, settings=settings), rig.env)
    assert getattr(worker.report, "device", None) == "cuda:0", worker.report
    return worker


def rows(count, seed):
    return np.random.default_rng(seed).standard_normal((count, 16)).astype(np.float32)


def assert_right(outputs, x, model=None, atol=5e-3):
    session = onnxruntime.InferenceSession(
        (model or graphs.mlp()).SerializeToString(), providers=["CPUExecutionProvider"]
    )
    np.testing.assert_allclose(outputs["y"], session.run(None, {"x": x})[0], atol=atol, strict=True)


def warm(worker, count):
    """Shows both lanes a shape."""
    for _ in range(2):
        worker.submit(x=rows(count, 0))
    for _ in range(2):
        worker.collect()


@pytest.mark.parametrize("mode", MODES)
def test_two_batches_at_a_time_of_changing_sizes_each_get_their_own_answer(tmp_path, mode):
    with on_rig(Rig(tmp_path), tmp_path, **MODES[mode]) as worker:
        assert set(worker.report.fast_paths.values()) == {""}
        batches = [rows(count, seed) for seed, count in enumerate([10, 10, 10, 10, 2, 3, 2, 3, 32, 1, 32, 1, 10, 10])]
        worker.submit(x=batches[0])
        for x, following in zip(batches, [*batches[1:], None], strict=True):
            if following is not None:
                worker.submit(x=following)
            assert_right(worker.collect(), x)
        # Without a graph, a lane's first batch of a shape is a plain run.
        assert worker.paths.count(mode.split()[0]) == (14 if "graph" in mode else 8)


def test_by_default_the_card_copies_straight_between_locked_slots_and_itself(tmp_path):
    rig = Rig(tmp_path)
    with on_rig(rig, tmp_path) as worker:
        assert worker.report.fast_paths == {"binding": "", "pageLocking": ""}
        assert len(rig.calls("lock")) == 4
        warm(worker, 8)
        rig.calls()
        assert_right(worker.run(x=rows(8, 1)), rows(8, 1))
        copies = [(each["call"], each["bytes"], each["locked"]) for each in rig.calls(*COPIES, "graph")]
        assert copies == [("copy_in", 8 * 16 * 4, 1), ("copy_out", 8 * 4 * 4, 1)]


@pytest.mark.parametrize("mode", ["bound", "overlapped"])
def test_locked_memory_is_bounded_and_a_larger_batch_goes_around_it(tmp_path, mode):
    rig = Rig(tmp_path)
    relu = build([node("Relu", ["x"], ["y"])], [value("x", ["n", "m"])], [value("y", ["n", "m"])])
    with on_rig(rig, tmp_path, relu, **MODES[mode]) as worker:
        (locked_bytes,) = {each["bytes"] for each in rig.calls("lock")}
        x = np.tile(np.float32([[-1, 1]]), (1, locked_bytes // 8 + 1))
        for sign in (1, -1):
            np.testing.assert_array_equal(worker.run(x=sign * x)["y"], np.maximum(sign * x, 0))
        assert worker.paths == ["copied", "bound"]
        assert {each["locked"] for each in rig.calls(*COPIES, "lock")} == {0}
    rig = Rig(tmp_path, blank=True)
    with on_rig(rig, tmp_path, graphs.affine(shape=("n", 1 << 20)), batch_size=40):
        assert [each["bytes"] for each in rig.calls("lock")] == [MOST_LOCKED_BYTES] * 4


def test_with_overlap_the_second_batch_is_queued_on_other_streams_before_the_first_is_done(tmp_path):
    rig = Rig(tmp_path)
    with on_rig(rig, tmp_path, overlap_copies=True) as worker:
        warm(worker, 8)
        rig.calls()
        rig.hold.touch()
        calls = []
        for seed in (1, 2):
            worker.submit(x=rows(8, seed))
        wait_until(lambda: calls.extend(rig.calls()) or [each["call"] for each in calls].count("copy_out") == 2)
        rig.hold.unlink()
        for seed in (1, 2):
            assert_right(worker.collect(), rows(8, seed))
    one = ["copy_in", "wait", "multiply", "kernel", "multiply", "wait", "copy_out"]
    assert [each["call"] for each in calls] == one * 2
    copy_in, first_wait, *computing, second_wait, copy_out = calls[: len(one)]
    (compute,) = {each["stream"] for each in computing}
    assert len({copy_in["stream"], compute, copy_out["stream"]}) == 3
    assert (first_wait["stream"], first_wait["for"]) == (compute, copy_in["stream"])
    assert (second_wait["stream"], second_wait["for"]) == (copy_out["stream"], compute)
    assert copy_in["locked"] == copy_out["locked"] == 1


def test_with_overlap_a_run_is_waited_for_now_and_then_so_that_staged_arguments_are_freed(tmp_path):
    rig = Rig(tmp_path)
    with on_rig(rig, tmp_path, overlap_copies=True) as worker:
        warm(worker, 2)
        rig.calls()
        for seed in range(256):
            outputs = worker.run(x=rows(2, seed))
        assert_right(outputs, rows(2, 255))
        assert 1 <= len(rig.calls("synchronize")) <= 2


def test_graphs_are_captured_at_load_and_a_batch_between_sizes_is_filled_on_the_card(tmp_path):
    rig = Rig(tmp_path)
    with on_rig(rig, tmp_path, cuda_graphs=True) as worker:
        assert len(rig.calls("capture")) == len([1, 2, 4, 8, 16, 32])
        assert_right(worker.run(x=rows(5, 1)), rows(5, 1))
        calls = [(each["call"], each.get("bytes")) for each in rig.calls()]
        copies = [("copy_in", 5 * 64), ("copy_on_device", 3 * 64), ("graph", None), ("copy_out", 5 * 16)]
        assert calls == [*copies, ("event_reached", None)]
        # More rows than any graph has.
        for seed in (2, 3):
            assert_right(worker.run(x=rows(33, seed)), rows(33, seed))
        assert worker.paths == ["graph", "copied", "bound"]
        assert rig.calls("capture", "graph") == []


def test_graphs_follow_pad_batch_to_and_the_padding_buckets(tmp_path):
    rig = Rig(tmp_path)
    relu = build([node("Relu", ["x"], ["y"])], [value("x", ["n", "m"])], [value("y", ["n", "m"])])
    padding = Padding((8, 16), {"x": PaddedInput()}, {"y": PaddedOutput()})
    with on_rig(rig, tmp_path, relu, cuda_graphs=True, pad_batch_to=(1, 6), padding=padding) as worker:
        assert len(rig.calls("capture")) == 4
        for x in (rows(2, 1), rows(6, 2)[:, :8], rows(1, 3), rows(2, 4)[:, :5]):
            np.testing.assert_array_equal(worker.run(x=x)["y"], np.maximum(x, 0))
        assert worker.paths == ["graph", "graph", "graph", "copied"]


def test_a_model_that_is_not_batched_is_never_filled(tmp_path):
    with on_rig(Rig(tmp_path), tmp_path, cuda_graphs=True, batch_size=0) as worker:
        for count in (1, 3):
            assert_right(worker.run(x=rows(count, count)), rows(count, count))
        assert worker.paths == ["graph", "copied"]


@pytest.mark.parametrize(
    ("fault", "off", "reason", "path"),
    [
        ("drop_waits", {"overlapCopies"}, "output 'y' moves by", "graph"),
        ("drop_graphs", {"cudaGraphs"}, "output 'y' moves by", "overlapped"),
        ("refuse_capture", {"cudaGraphs"}, "stream is capturing", "overlapped"),
        ("refuse_locking", {"pageLocking", "overlapCopies", "cudaGraphs"}, "operation not supported", "bound"),
    ],
)
def test_a_path_that_fails_its_check_turns_itself_off_and_says_why(tmp_path, fault, off, reason, path):
    with on_rig(Rig(tmp_path, **{fault: True}), tmp_path, **MODES["graph with overlap"]) as worker:
        reasons = {name: why for name, why in worker.report.fast_paths.items() if why}
        assert reasons.keys() == off
        assert all(reason in why for why in reasons.values())
        assert {f"{name} is off: {reasons[name]}" for name in off - {"pageLocking"}} == set(worker.report.warnings)
        for seed in range(3):
            assert_right(worker.run(x=rows(4, seed)), rows(4, seed))
        assert worker.paths[-1] == path


def test_graphs_are_off_for_a_model_with_work_on_the_cpu_or_shapes_that_depend_on_values(tmp_path):
    mixed = graphs.mlp()
    mixed.graph.node[1].CopyFrom(node("Binarizer", ["m0"], ["r0"], domain="ai.onnx.ml"))
    mixed.opset_import.add(domain="ai.onnx.ml", version=1)
    with on_rig(Rig(tmp_path), tmp_path, mixed, cuda_graphs=True) as worker:
        assert "ONNX Runtime cannot load" in worker.report.fast_paths["cudaGraphs"]
        assert worker.report.placement == "1 of its 3 nodes have no GPU kernel (1 Binarizer)"
    nodes = [node("TopK", ["x", "k"], ["y", "where"])]
    top = build(nodes, [value("x"), value("k", [1], "INT64")], [value("y", ["n", "k"])])
    with on_rig(Rig(tmp_path), tmp_path, top, cuda_graphs=True) as worker:
        assert "its TopK node can make a shape depend on the values" in worker.report.fast_paths["cudaGraphs"]


@pytest.mark.parametrize("mode", MODES)
def test_an_error_that_shows_only_at_the_wait_ends_the_worker(tmp_path, mode):
    with on_rig(Rig(tmp_path), tmp_path, **MODES[mode]) as worker:
        warm(worker, 1)
        failed = worker.run(x=np.full((1, 16), graphs.TRIGGER, np.float32))
        assert (failed.kind, "illegal memory access" in failed.message) == ("fatal", True)
        assert worker.process.wait() == 1


@pytest.mark.parametrize("mode", MODES)
def test_an_index_outside_its_table_never_reaches_the_card_and_its_neighbour_is_answered(tmp_path, mode):
    rig = Rig(tmp_path, blank=True)
    with on_rig(rig, tmp_path, graphs.gather(), batch_size=4, **MODES[mode]) as worker:
        for _ in range(2):
            worker.submit(x=np.array([9, -10]))
            worker.submit(x=np.array([0, 1]))
            assert [worker.collect()["y"].shape for _ in range(2)] == [(2, 4)] * 2
        assert worker.paths[-1] == mode.split()[0]
        for wild in (10, -11):
            rig.calls()
            worker.submit(x=np.array([0, 1]))
            worker.submit(x=np.array([0, wild]))
            assert worker.collect()["y"].shape == (2, 4)
            assert worker.collect() == Failed(
                "rejected", f"input 'x': idx={wild} is outside its table, which takes -10 to 9"
            )
            assert len(rig.calls("copy_in")) == 1


def test_fp16_computes_in_halves_behind_fp32_inputs_and_outputs(tmp_path):
    rig = Rig(tmp_path)
    with on_rig(rig, tmp_path, precision="fp16", cuda_graphs=True) as worker:
        assert (worker.report.fast_paths["fp16"], worker.report.facts.batching.size) == ("", 32)
        rig.calls()
        for count in (4, 40):
            assert_right(worker.run(x=rows(count, 1)), rows(count, 1), atol=2e-2)
        assert worker.paths == ["graph", "copied"]
        assert {each["bits"] for each in rig.calls("multiply")} == {16}


def test_fp16_turns_itself_off_for_a_model_whose_numbers_it_cannot_hold(tmp_path):
    rig = Rig(tmp_path)
    nodes = [node("MatMul", ["x", "up"], ["large"]), node("MatMul", ["large", "down"], ["y"])]
    weights = {"up": np.full((16, 16), 6e4, np.float32), "down": np.eye(16, dtype=np.float32) / 4096}
    model = build(nodes, [value("x", ["n", 16])], [value("y", ["n", 16])], **weights)
    with on_rig(rig, tmp_path, model, precision="fp16") as worker:
        assert worker.report.warnings == (f"fp16 is off: {worker.report.fast_paths['fp16']}",)
        assert "output 'y' moves by" in worker.report.fast_paths["fp16"]
        rig.calls()
        assert_right(worker.run(x=rows(2, 1)), rows(2, 1), model, atol=0.2)
        assert {each["bits"] for each in rig.calls("multiply")} == {32}


def test_on_the_cpu_each_gpu_path_says_that_it_is_off(tmp_path):
    path = graphs.save(graphs.mlp(), tmp_path / "model.onnx")
    settings = {"precision": "fp16", **MODES["graph with overlap"]}
    with Worker(start_message(path, settings=settings), Rig(tmp_path, gpus=0).env) as worker:
        reason = "is off: it needs CUDA, and the model runs on the CPU"
        assert worker.report.warnings == tuple(f"{name} {reason}" for name in ("overlapCopies", "cudaGraphs", "fp16"))
        assert_right(worker.run(x=rows(2, 1)), rows(2, 1), atol=1e-6)


def test_fp16_takes_a_model_with_external_weights(tmp_path):
    path = graphs.save(graphs.mlp(), tmp_path / "model.onnx", external=True)
    with Worker(start_message(path, settings={"precision": "fp16"}), Rig(tmp_path).env) as worker:
        assert worker.report.fast_paths["fp16"] == ""
        assert_right(worker.run(x=rows(2, 1)), rows(2, 1), atol=2e-2)
