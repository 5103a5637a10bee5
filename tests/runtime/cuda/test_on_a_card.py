"""The first checks to make on a real GPU. Run with `-s` to see the figures that some of them print."""

import os
import time

import numpy as np
import pytest

from edge.core.errors import LoadError
from edge.core.spec import TensorRT
from edge.ipc.messages import Failed, Loaded, LoadFailed
from edge.runtime.comparison import GPU_TOLERANCES, difference
from edge.runtime.cuda.libraries import open_gpu
from tests.support import graphs
from tests.support.graphs import build, node, value
from tests.support.worker import Worker, load_here, start_message

pytestmark = pytest.mark.gpu


def need(backend):
    try:
        open_gpu(backend, 0)
    except LoadError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def _cuda():
    need("cuda")


def on_gpu(model, folder, env=None, **settings):
    path = graphs.save(model, folder / "model.onnx")
    return Worker(start_message(path, settings={"device_type": "gpu", **settings}), env)


def images(rows, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, 3, 64, 64)).astype(np.float32)


def test_changing_input_and_batch_sizes_get_the_cpus_answers(tmp_path):
    reference = load_here(graphs.cnn(), tmp_path, settings={"device_type": "cpu"}).model
    with on_gpu(graphs.cnn(), tmp_path) as worker:
        assert (worker.report.device, worker.report.facts.batching.size) == ("cuda:0", 32)
        for seed, rows in enumerate([10, 10, 2, 10, 32, 1]):
            x = images(rows, seed)
            np.testing.assert_allclose(worker.run(x=x)["y"], reference.run({"x": x})["y"], rtol=1e-2)


def in_flight_two_at_a_time(worker, batches):
    worker.submit(x=batches[0])
    for following in batches[1:]:
        worker.submit(x=following)
        yield worker.collect()
    yield worker.collect()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("overlaps", "graphs_on"), [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_no_fast_path_loses_a_race_in_hundreds_of_batches(tmp_path, kind, overlaps, graphs_on, precision):
    """The rows are large, so that a copy takes about as long as a run."""
    model = graphs.cnn(("n", 3, 128, 128)) if kind == "cnn" else graphs.mlp((4096, 256, 4096))
    reference = load_here(model, tmp_path, settings={"device_type": "cpu"}).model
    random = np.random.default_rng(0)
    rows = random.standard_normal((48, *reference.signature.inputs[0].shape[1:])).astype(np.float32)
    # Each row has a scale of its own, or pooling would give them all one answer.
    rows = (rows.T * np.linspace(0.2, 4, len(rows), dtype=np.float32)).T.copy()
    expected = reference.run({"x": rows})["y"]
    picks = [random.choice(len(rows), random.choice([1, 5, 16, 32])) for _ in range(200)]
    with on_gpu(model, tmp_path, overlap_copies=overlaps, cuda_graphs=graphs_on, precision=precision) as worker:
        assert set(worker.report.fast_paths.values()) == {""}, worker.report
        for pick, answer in zip(picks, in_flight_two_at_a_time(worker, [rows[pick] for pick in picks]), strict=True):
            assert difference(expected[pick], answer["y"], GPU_TOLERANCES[precision]) == ""
    assert worker.paths.count("graph" if graphs_on else "overlapped" if overlaps else "bound") >= 190


def test_negative_indices_are_answered_and_wild_ones_refused(tmp_path):
    with on_gpu(graphs.gather(), tmp_path) as worker:
        for indices in ([-10, 9], [3, -1]):
            np.testing.assert_array_equal(worker.run(x=np.array(indices))["y"], graphs.TABLE[indices])
        assert worker.run(x=np.array([0, 10])).kind == "rejected"


@pytest.mark.parametrize("sizes", [(), (8,)])
def test_alternating_batch_sizes_with_and_without_filling(tmp_path, sizes):
    x = images(8)
    with on_gpu(graphs.cnn(), tmp_path, pad_batch_to=sizes) as worker:
        expected = worker.run(x=x)["y"]
        began = time.perf_counter()
        answers = [worker.run(x=x[: 1 + step % 8])["y"] for step in range(200)]
        print(f"padBatchTo {list(sizes)}: {(time.perf_counter() - began) * 5:.2f} ms a batch")
    for answer in answers:
        np.testing.assert_allclose(answer, expected[: len(answer)], rtol=1e-2)


def test_a_convolution_without_cudnn_fails_at_load_not_under_traffic(tmp_path):
    with on_gpu(graphs.cnn(), tmp_path, cuda_options={"enable_cudnn": 0}) as worker:
        assert isinstance(worker.report, LoadFailed) or not isinstance(worker.run(x=images(1)), Failed)


def test_a_largest_batch_that_does_not_fit_fails_the_load(tmp_path):
    with on_gpu(graphs.cnn(("n", 3, 512, 512)), tmp_path, batch_size=512, gpu_memory_limit_mb=256) as worker:
        assert "a batch of 512 rows fails" in worker.report.message


def test_running_out_of_memory_is_recognised_and_survived(tmp_path):
    model = build([node("Relu", ["x"], ["y"])], [value("x", ["n", "m"])], [value("y", ["n", "m"])])
    with on_gpu(model, tmp_path, gpu_memory_limit_mb=64) as worker:
        assert worker.run(x=np.ones((32, 1 << 20), np.float32)).kind == "out_of_memory"
        assert worker.run(x=np.ones((1, 2), np.float32))["y"].tolist() == [[1, 1]]


def test_after_a_wild_index_the_worker_either_answers_correctly_or_is_gone(tmp_path):
    nodes = [node("GatherElements", ["x", "index"], ["y"], axis=1)]
    model = build(nodes, [value("x"), value("index", datatype="INT64")], [value("y")])
    x = np.array([[1, 2, 3, 4]], np.float32)
    with on_gpu(model, tmp_path) as worker:
        result = worker.run(x=x, index=np.full((1, 4), 2**30))
        print(result)
        if isinstance(result, Failed) and result.kind == "fatal":
            assert worker.process.wait() == 1
        else:
            assert worker.run(x=x, index=np.array([[3, 2, 1, 0]]))["y"].tolist() == [[4, 3, 2, 1]]


def test_ending_a_worker_gives_its_gpu_memory_back(tmp_path):
    import pynvml

    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    with on_gpu(graphs.mlp(), tmp_path, env=os.environ | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}):
        used = pynvml.nvmlDeviceGetMemoryInfo(device).used
    freed = used - pynvml.nvmlDeviceGetMemoryInfo(device).used
    print(f"{freed >> 20} MiB a worker")
    assert freed > 0


def test_new_weights_under_the_same_name_never_get_the_old_engine(tmp_path):
    need("tensorrt")
    for scale in (2, 5):
        with on_gpu(graphs.affine(scale), tmp_path, tensorrt=TensorRT()) as worker:
            assert isinstance(worker.report, Loaded)
            assert (worker.report.device, worker.report.fast_paths["tensorrtProfile"]) == ("tensorrt:0", "")
            assert worker.run(x=np.ones((33, 4), np.float32)).kind == "rejected"
            assert worker.run(x=np.ones((1, 4), np.float32))["y"].tolist() == [[scale + 1] * 4]
    assert len(list((tmp_path / "cache" / "tensorrt").iterdir())) == 2
