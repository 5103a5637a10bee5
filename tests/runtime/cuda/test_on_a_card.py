"""The first checks to make on a real GPU. Run with `-s` to see the figures that some of them print."""

import os
import time

import numpy as np
import pytest

from edge.errors import LoadError
from edge.ipc.messages import Failed, Loaded, LoadFailed
from edge.repository.spec import TensorRT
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
            assert worker.report.device == "tensorrt:0"
            assert worker.run(x=np.ones((1, 4), np.float32))["y"].tolist() == [[scale + 1] * 4]
    assert len(list((tmp_path / "cache" / "tensorrt").iterdir())) == 2
