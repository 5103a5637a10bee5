"""What pip would install on machines other than this one."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("machine", "kernel", "package", "gets_cuda"),
    [
        ("x86_64", "5.15.0-119-generic", "onnxruntime-gpu", True),
        ("aarch64", "6.8.0-1013-nvidia-64k", "onnxruntime-gpu", True),
        ("aarch64", "6.8.12-tegra", "onnxruntime-gpu", True),
        ("aarch64", "5.15.148-tegra", "onnxruntime-gpu", False),
        ("riscv64", "6.8.0", "onnxruntime", False),
    ],
)
def test_the_cuda_extra_never_brings_a_second_onnx_runtime(machine, kernel, package, gets_cuda):
    box = {"sys_platform": "linux", "platform_machine": machine, "platform_release": kernel}
    wanted = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["cuda"])
    builds = [each for each in wanted if each.name.startswith("onnxruntime") and each.marker.evaluate(box)]
    assert {each.name for each in builds} == {package}
    assert any(each.extras for each in builds) == gets_cuda


def test_the_cuda_libraries_are_pinned():
    pinned = {line.partition("==")[0] for line in (ROOT / "constraints.txt").read_text().splitlines()}
    assert pinned >= {"nvidia-cublas", "nvidia-cuda-runtime", "nvidia-cudnn-cu13", "nvidia-curand"}


def test_no_rich_click_whose_help_lists_no_commands_is_allowed():
    (wanted,) = (each for each in map(Requirement, PROJECT["dependencies"]) if each.name == "rich-click")
    assert list(wanted.specifier.filter(["1.8.9", "1.9.0", "1.9.1", "1.9.2", "1.9.3"])) == ["1.9.3"]
