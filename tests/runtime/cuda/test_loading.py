"""Which device a model ends on, and what it takes there, through the real CUDA provider on the test rig."""

import ctypes.util
from importlib.metadata import distributions

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from edge.core.spec import TensorRT
from edge.ipc.messages import LoadFailed
from tests.support import graphs
from tests.support.cuda_rig import Rig, needs_rig
from tests.support.graphs import build, node, value
from tests.support.server import run_edge
from tests.support.worker import Worker, start_message, write_warmup

pytestmark = needs_rig


def on_rig(rig, folder, model, **settings):
    return Worker(start_message(graphs.save(model, folder / "model.onnx"), settings=settings), rig.env)


def report_of(rig, folder, model, **settings):
    with on_rig(rig, folder, model, **settings) as worker:
        return worker.report


def is_installed(library, package):
    return bool(ctypes.util.find_library(library)) or any(distributions(name=package))


def edge(rig, *arguments):
    return run_edge(*arguments, env=rig.env)


@pytest.fixture
def product():
    """A 256x10 MatMul, some rows, and the CPU's answers."""
    random = np.random.default_rng(0)
    weights, x = (random.standard_normal(shape).astype(np.float32) for shape in [(256, 10), (8, 256)])
    model = build([node("MatMul", ["x", "w"], ["y"])], [value("x", ["n", 256])], [value("y", ["n", 10])], w=weights)
    return model, x, x @ weights


def test_known_answers_from_a_cpu_hold_under_tf32(tmp_path, product):
    model, x, y = product
    write_warmup(tmp_path, {"x": x}, {"y": y})
    with on_rig(Rig(tmp_path), tmp_path, model) as worker:
        assert (worker.report.device, worker.report.known_answers_held) == ("cuda:0", True)
        assert np.abs(worker.run(x=x)["y"] - y).max() > 1e-3


@pytest.mark.parametrize(("error", "more"), [(1, {}), (0, {"tolerance": 1e-4})])
def test_a_missed_answer_fails_the_check_and_does_not_fall_back(tmp_path, product, error, more):
    model, x, y = product
    graphs.save(model, tmp_path / "m" / "model.onnx")
    write_warmup(tmp_path / "m", {"x": x}, {"y": y + np.float32(error)}, **more)
    result = edge(Rig(tmp_path), "check", tmp_path / "m")
    assert result.returncode == 1
    assert "is expected within" in result.stdout and "on cuda:0" in result.stdout


def test_traffic_takes_no_more_memory_than_the_load_did(tmp_path):
    rig = Rig(tmp_path, blank=True)
    with on_rig(rig, tmp_path, graphs.cnn(("n", 3, 128, 128), classes=32), batch_size=32) as worker:
        assert rig.calls("allocate")[-1]["used"] > 32 * 32 * 126 * 126 * 4
        for count in [*range(1, 33)] * 3:
            assert worker.run(x=np.zeros((count, 3, 128, 128), np.float32))["y"].shape == (count, 32)
        calls = rig.calls("allocate", "convolution")
        assert [each["call"] for each in calls] == ["convolution"] * 96


def test_a_default_batch_that_does_not_fit_shrinks_and_a_configured_one_fails(tmp_path):
    wide = graphs.mlp((4, 1 << 18, 4))
    batching = report_of(Rig(tmp_path, memory_mib=44), tmp_path, wide).facts.batching
    assert batching.size in (8, 16)
    assert batching.reason.endswith(f"only {batching.size} fit in the GPU's memory")
    report = report_of(Rig(tmp_path, memory_mib=44), tmp_path, wide, batch_size=32, device_type="gpu")
    assert "a batch of 32 rows fails" in report.message


@pytest.mark.parametrize("device_type", ["auto", "gpu"])
def test_a_model_with_no_node_on_the_gpu_is_reported_on_the_cpu(tmp_path, device_type):
    report = report_of(Rig(tmp_path), tmp_path, graphs.sklearn_classifier()[0], device_type=device_type)
    assert report.device == "cpu"
    assert "LinearClassifier" in report.fallback_reason


@pytest.mark.hub
def test_a_quantised_transformer_goes_to_the_cpu_unless_the_gpu_is_demanded(tmp_path):
    (tmp_path / "model.onnx").symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    reports = []
    for device_type in ("auto", "gpu"):
        start = start_message(tmp_path / "model.onnx", settings={"device_type": device_type})
        with Worker(start, Rig(tmp_path, blank=True).env) as worker:
            reports.append(worker.report)
    assert [report.device for report in reports] == ["cpu", "cuda:0"]
    assert reports[0].fallback_reason == reports[1].placement
    assert "(36 MatMulInteger, 24 DynamicQuantizeLinear)" in reports[1].placement


def test_options_as_people_type_them_reach_the_provider(tmp_path):
    rig = Rig(tmp_path)
    options = {"cudnn_conv_algo_search": "exhaustive", "use_tf32": "off", "arena_extend_strategy": 1}
    assert report_of(rig, tmp_path, graphs.mlp(), cuda_options=options).device == "cuda:0"
    assert {each["tf32"] for each in rig.calls("multiply")} == {0}


def test_a_card_that_the_wheel_has_no_code_for_is_named_with_the_install_command(tmp_path):
    rig = Rig(tmp_path, capability=70)
    wanted = ("has no code for the Test rig 7.0", "pip install 'onnxruntime-gpu[cuda,cudnn]<1.27'")
    message = report_of(rig, tmp_path, graphs.mlp(), device_type="gpu").message
    (warning,) = report_of(rig, tmp_path, graphs.mlp()).warnings
    doctor = edge(rig, "doctor")
    assert doctor.returncode == 1
    for text in (message, warning, " ".join(doctor.stdout.split())):
        assert all(part in text for part in wanted), text
    assert "has no code" not in edge(Rig(tmp_path, capability=87), "doctor").stdout


@pytest.mark.skipif(is_installed("cudnn", "nvidia-cudnn-cu13"), reason="the rig cannot take a real cuDNN away")
def test_cudnn_is_blamed_only_for_what_needs_it(tmp_path):
    rig = Rig(tmp_path, cudnn=False, memory_mib=44)
    unrelated = report_of(rig, tmp_path, graphs.mlp((4, 1 << 18, 4)), batch_size=32, device_type="gpu")
    assert isinstance(unrelated, LoadFailed)
    assert "cudnn" not in unrelated.message.lower()
    assert "libcudnn.so.9 cannot be loaded" in report_of(rig, tmp_path, graphs.cnn(), device_type="gpu").message


@pytest.mark.skipif(is_installed("nvinfer", "tensorrt-cu13-libs"), reason="the rig cannot take a real TensorRT away")
def test_without_tensorrt_the_warning_has_a_command_for_the_version_that_is_linked(tmp_path):
    report = report_of(Rig(tmp_path), tmp_path, graphs.mlp(), tensorrt=TensorRT())
    assert report.device == "cuda:0"
    assert report.warnings[0].endswith("pip install 'tensorrt-cu13-libs>=10,<11'")
