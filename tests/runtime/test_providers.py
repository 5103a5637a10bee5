"""The choice of providers, and the guards against ending on the CPU unnoticed."""

import ctypes.util
import fcntl
import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from edge.core.errors import LoadError
from edge.core.spec import ModelSettings, PaddedInput, Padding, TensorRT
from edge.ipc.messages import LoadFailed
from edge.runtime.building import Build, create
from edge.runtime.cuda.tensorrt import derive_profile, engine_folder, engine_key, locate_calibration_table
from edge.runtime.limits import Limits
from edge.runtime.load.graph import read_graph
from edge.runtime.providers import (
    CPU,
    CUDA,
    PROFILE_OPTIONS,
    TENSORRT,
    backends_to_try,
    check_options,
    choose_providers,
    read_profiles,
)
from tests.support import graphs
from tests.support.worker import Worker, load_here, start_message

gpu_wheel_alone = pytest.mark.skipif(
    CUDA not in onnxruntime.get_available_providers() or bool(ctypes.util.find_library("cuda")),
    reason="needs the GPU build of ONNX Runtime on a machine without a driver",
)


def profile(*shapes):
    return TensorRT(options=dict(zip(PROFILE_OPTIONS, shapes, strict=True)))


@pytest.mark.parametrize(
    ("device", "tensorrt", "backends"),
    [
        ("cpu", TensorRT(), ("cpu",)),
        ("gpu", None, ("cuda",)),
        ("gpu", TensorRT(), ("tensorrt",)),
        ("auto", None, ("cuda", "cpu")),
        ("auto", TensorRT(), ("tensorrt", "cuda", "cpu")),
    ],
)
def test_only_auto_falls_back(device, tensorrt, backends):
    assert backends_to_try(ModelSettings(device_type=device, tensorrt=tensorrt)) == backends


def test_both_gpu_providers_get_the_device_and_their_options():
    options = {"trt_dla_enable": "1", "trt_engine_cache_path": "/elsewhere"}
    settings = ModelSettings(
        gpu_memory_limit_mb=512, cuda_options={"use_tf32": False}, tensorrt=TensorRT("fp16", options)
    )
    (first, tensorrt), (second, cuda), last = choose_providers("tensorrt", settings, 3, "/engines")
    assert (first, second, last) == (TENSORRT, CUDA, (CPU, {}))
    assert tensorrt["device_id"] == cuda["device_id"] == 3
    assert tensorrt["trt_fp16_enable"] is tensorrt["trt_dla_enable"] is True
    assert tensorrt["trt_engine_cache_path"] == "/engines"
    assert (cuda["gpu_mem_limit"], str(cuda["use_tf32"])) == (512 * 2**20, "0")
    assert "ignores trt_engine_cache_path" in check_options(settings)[0]
    assert [name for name, _ in choose_providers("cuda", settings, 0)] == [CUDA, CPU]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cuda_options": {"use_tf23": 0}}, "did you mean 'use_tf32'"),
        ({"cuda_options": {"user_compute_stream": 1}}, "'user_compute_stream' cannot be set"),
        ({"cuda_options": {"cudnn_conv_algo_search": "fastest"}}, "expected one of EXHAUSTIVE, HEURISTIC, DEFAULT"),
        ({"cuda_options": {"use_tf32": "flase"}}, "use_tf32: expected true or false, got 'flase'"),
        ({"tensorrt": TensorRT(options={"trt_dla_enable": "ture"})}, "expected true or false"),
        ({"tensorrt": TensorRT(options={"trt_max_workspace_size": "1GB"})}, "expected a whole number"),
        ({"tensorrt": TensorRT(options={"trt_builder_optimization_level": 6})}, "from 0 to 5"),
        ({"tensorrt": profile("x:1x4", "x:8x4", "x:32,4")}, "expected shapes such as"),
        ({"tensorrt": profile("x:1x4", "x:8x4", "y:32x4")}, "must name the same inputs"),
        ({"tensorrt": profile("x:1x4", "x:64x4", "x:32x4")}, "must rise"),
        ({"tensorrt": TensorRT(options={"trt_extra_plugin_lib_paths": "a.so"})}, "cannot be set"),
        ({"tensorrt": TensorRT(options={"trt_profile_min_shapes": "x:1x4"})}, "give all of"),
    ],
)
def test_wrong_options_fail_the_load_on_any_device(tmp_path, settings, message):
    with pytest.raises(LoadError, match=message):
        load_here(graphs.affine(), tmp_path, settings=settings)


@pytest.mark.parametrize(("given", "meant"), [("1", True), ("on", True), (1, True), ("False", False), ("0", False)])
def test_each_provider_gets_a_switch_in_the_spelling_that_it_takes(given, meant):
    switches = dict.fromkeys(["trt_layer_norm_fp32_fallback", "trt_engine_hw_compatible", "trt_sparsity_enable"], given)
    settings = ModelSettings(cuda_options={"prefer_nhwc": given}, tensorrt=TensorRT(options=switches))
    (_, tensorrt), (_, cuda), _ = choose_providers("tensorrt", settings, 0)
    assert {str(tensorrt[name]) for name in switches} == {str(meant)}
    assert str(cuda["prefer_nhwc"]) == str(int(meant))


def test_tuning_that_cannot_change_an_answer_is_only_warned_of():
    settings = ModelSettings(
        cuda_options={"enable_cuda_graph": 1}, tensorrt=TensorRT(options={"trt_cuda_graph_enable": "0"})
    )
    (warning,) = check_options(settings)
    assert warning.endswith("cudaGraphs, and ignores enable_cuda_graph, trt_cuda_graph_enable")
    assert not any("cuda_graph" in name for _, options in choose_providers("tensorrt", settings, 0) for name in options)


def derived(model, folder, **settings):
    path = graphs.save(model, folder / "model.onnx")
    return derive_profile(start_message(path, settings=settings).spec, read_graph(path).signature)


def test_a_profile_is_derived_from_the_signature_the_batch_size_and_the_buckets(tmp_path):
    assert list(derived(graphs.affine(), tmp_path).values()) == ["x:1x4", "x:32x4", "x:32x4"]
    assert derived(graphs.fixed_batch(), tmp_path) == {}
    padding = Padding((8, 16, 64), {"ids": PaddedInput(), "mask": PaddedInput()})
    options = derived(graphs.text_encoder(), tmp_path, batch_size=16, padding=padding)
    assert list(options.values()) == ["ids:1x1,mask:1x1", "ids:16x16,mask:16x16", "ids:16x64,mask:16x64"]
    with pytest.raises(ValueError, match="nothing bounds axis 1 of input 'ids'"):
        derived(graphs.text_encoder(), tmp_path)


def test_a_shape_outside_every_profile_is_the_callers_fault(tmp_path):
    session = load_here(graphs.identity(), tmp_path).session
    session.limits = Limits(profiles=read_profiles(profile("x:1x4,x:1x64", "x:2x4,x:1x64", "x:8x8,x:2x64").options))
    for shape in [(8, 8), (2, 64)]:
        assert session.run({"x": np.ones(shape, np.float32)})["y"].shape == shape
    for shape in [(9, 4), (3, 64), (1, 3)]:
        failure = session.attempt({"x": np.ones(shape, np.float32)})
        assert failure.kind == "rejected"
        assert f"has shape {list(shape)}, but the TensorRT engine is built for [1, 4] to [8, 8]" in failure.message


def test_engines_are_keyed_on_weights_options_and_platform():
    plain, half = ModelSettings(tensorrt=TensorRT()), ModelSettings(tensorrt=TensorRT("fp16"))
    cases = [("a", plain, "all", "L4"), ("b", plain, "all", "L4"), ("a", half, "all", "L4"), ("a", plain, "all", "T4")]
    assert len({engine_key(*case) for case in cases}) == len(cases)
    assert engine_key("a", ModelSettings(tensorrt=TensorRT(), min_workers=4), "all", "L4") == engine_key(*cases[0])


def test_a_calibration_table_is_found_beside_the_model_and_hashed(tmp_path):
    tensorrt = TensorRT("int8", {"trt_int8_calibration_table_name": "table"})
    spec = start_message(tmp_path / "model.onnx", settings={"tensorrt": tensorrt}).spec
    with pytest.raises(LoadError, match="'table' is missing"):
        locate_calibration_table(spec)
    (tmp_path / "table").write_text("old")
    settings, old_hash = locate_calibration_table(spec)
    assert list(settings.tensorrt.options.values()) == [str(tmp_path / "table")]
    (tmp_path / "table").write_text("new")
    assert locate_calibration_table(spec)[1] != old_hash


def test_one_process_builds_at_a_time_and_an_unfinished_engine_is_dropped(tmp_path):
    with pytest.raises(LoadError), engine_folder(str(tmp_path), "key") as folder:
        engine = Path(folder, "model.engine")
        engine.write_text("half")
        with Path(folder, "lock").open() as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        raise LoadError
    with engine_folder(str(tmp_path), "key"):
        assert not engine.exists()
        engine.write_text("whole")
    with engine_folder(str(tmp_path), "key"):
        assert engine.read_text() == "whole"
    with engine_folder(str(engine), "key") as unwritable:
        assert unwritable is None


@gpu_wheel_alone
def test_without_a_driver_gpu_fails_and_auto_says_why(tmp_path):
    with pytest.raises(LoadError, match=r"libcuda\.so\.1"):
        load_here(graphs.affine(), tmp_path, settings={"device_type": "gpu"})
    report = load_here(graphs.affine(), tmp_path).report
    assert report.device == "cpu"
    assert "libcuda.so.1" in report.fallback_reason
    assert load_here(graphs.affine(), tmp_path, settings={"device_type": "cpu"}).report.fallback_reason == ""


@gpu_wheel_alone
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_onnx_runtimes_own_fallback_is_caught(tmp_path, backend):
    path = graphs.save(graphs.affine(), tmp_path / "model.onnx")
    providers = choose_providers(backend, ModelSettings(tensorrt=TensorRT()), 0)
    with pytest.raises(LoadError, match=r"CUDAExecutionProvider|TensorRT"):
        create(start_message(path), Build(providers))


DRIVER = """
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int id) { *device = id; return 0; }
int cuDeviceGetName(char *name, int size, int device) { name[0] = 0; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 8; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
"""


@pytest.fixture(scope="module")
def with_stub_driver(tmp_path_factory):
    """An environment with a driver that reports one GPU, and no other NVIDIA library."""
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


@gpu_wheel_alone
@pytest.mark.parametrize(("tensorrt", "library"), [(None, "libcublas.so"), (TensorRT(), "libnvinfer.so")])
def test_with_only_a_driver_gpu_names_the_missing_library(tmp_path, with_stub_driver, tensorrt, library):
    path = graphs.save(graphs.affine(), tmp_path / "model.onnx")
    with Worker(start_message(path, settings={"device_type": "gpu", "tensorrt": tensorrt}), with_stub_driver) as worker:
        assert isinstance(worker.report, LoadFailed)
        assert library in worker.report.message


@gpu_wheel_alone
def test_with_only_a_driver_auto_ends_on_the_cpu_and_says_why(tmp_path, with_stub_driver):
    path = graphs.save(graphs.affine(), tmp_path / "model.onnx")
    with Worker(start_message(path, settings={"tensorrt": TensorRT()}), with_stub_driver) as worker:
        assert worker.report.device == "cpu"
        assert "libcublas.so" in worker.report.fallback_reason
