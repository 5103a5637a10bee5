"""`cpuAccelerator: openvino`, with the real plug-in. It takes only Intel's CPUs, so elsewhere QEMU plays one."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.support import graphs
from tests.support.worker import Worker, load_here, start_message

IS_INTEL = "GenuineIntel" in Path("/proc/cpuinfo").read_text()
SETTINGS = {"device_type": "cpu", "cpu_accelerator": "openvino"}

needs_plugin = pytest.mark.skipif(not find_spec("onnxruntime_ep_openvino"), reason="needs the extra [openvino]")


def playing(cpu):
    if not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-x86_64, to play another maker's CPU")
    return ["qemu-x86_64", "-cpu", cpu]


def started(folder, **options):
    return Worker(start_message(graphs.save(graphs.mlp(), folder / "model.onnx"), settings=SETTINGS), **options)


@needs_plugin
def test_it_gives_the_default_providers_answers_through_bound_buffers(tmp_path):
    reference = load_here(graphs.mlp(), tmp_path / "reference", settings={"device_type": "cpu"}).model
    with started(tmp_path, emulator=[] if IS_INTEL else playing("Haswell")) as worker:
        assert worker.report.fast_paths == {"binding": "", "openvino": ""}
        assert (worker.report.device, worker.report.facts.batching.size) == ("cpu", 32)
        assert "libopenvino_intel_cpu_plugin" in Path(f"/proc/{worker.process.pid}/maps").read_text()
        for seed, rows in enumerate([3, 3, 1, 3]):
            x = np.random.default_rng(seed).standard_normal((rows, 16)).astype(np.float32)
            np.testing.assert_allclose(worker.run(x=x)["y"], reference.run({"x": x})["y"], atol=1e-5)
    assert worker.paths == ["copied", "bound", "copied", "bound"]


@needs_plugin
def test_on_another_makers_cpu_it_is_off_and_says_why(tmp_path):
    with started(tmp_path, emulator=playing("EPYC") if IS_INTEL else []) as worker:
        assert worker.report.warnings == (
            "openvino is off: its plug-in offers no device here; it takes only Intel's CPUs",
        )


def test_without_its_package_the_load_names_the_extra(tmp_path):
    (tmp_path / "onnxruntime_ep_openvino.py").write_text("raise ModuleNotFoundError")
    with started(tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as worker:
        assert worker.report.message.endswith("pip install 'edge-infer[openvino]'")
