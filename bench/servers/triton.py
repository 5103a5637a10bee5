"""Triton's server from the nvidia-pytriton wheel, with its Python backend or with a native one that the user has."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from bench.host import ROOT, BenchError, environment_folder, install_environment
from bench.samples import Tensor
from bench.servers.base import Deployment, Launch, Ports, Server, Settings, link_model
from bench.workloads import BATCH_SIZE, Workload

VERSION = "0.7.0"
PYTHON = sysconfig.get_python_version()
PACKAGES = environment_folder("triton") / "lib" / f"python{PYTHON}" / "site-packages"
HOME = PACKAGES / "pytriton" / "tritonserver"

# The stub embeds the base interpreter, which knows nothing of the virtual environment.
MODEL_PY = f"""import sys
sys.path[:0] = [{str(PACKAGES)!r}, {str(ROOT)!r}]
from bench.peers.triton_model import TritonPythonModel
"""


class Triton(Server):
    name = "triton-python"
    label = "Triton, Python backend"
    speaks_grpc = True
    _backends = HOME / "backends"
    _backend = 'backend: "python"'
    _input_options = ""

    def install(self) -> dict[str, str]:
        install_environment("triton", [f"nvidia-pytriton=={VERSION}"])
        stub = HOME / "python_backend_stubs" / PYTHON / "triton_python_backend_stub"
        if not stub.exists():
            raise BenchError(f"nvidia-pytriton {VERSION} has no backend for Python {PYTHON}")
        if not (HOME / "backends" / "python" / stub.name).exists():
            shutil.copy(stub, HOME / "backends" / "python")
        return {"nvidia-pytriton": VERSION}

    def candidates(self, workload: Workload) -> list[Settings]:
        """The contents of `dynamic_batching`; None leaves it out."""
        if workload.connections == 1:
            return [{"dynamic_batching": None}, {"dynamic_batching": ""}]
        in_flight = workload.connections * max(1, workload.calls) * workload.messages
        size = min(BATCH_SIZE, in_flight // 2)
        waiting = [f"preferred_batch_size: {size} max_queue_delay_microseconds: {us}" for us in (200, 2000)]
        unbatched = [None] if in_flight < BATCH_SIZE or workload.mixed else []
        return [{"dynamic_batching": choice} for choice in ("", *waiting, *unbatched)]

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        for deployment in deployments:
            model = link_model(deployment, folder / "models")
            (model / "1" / "model.py").write_text(MODEL_PY)
            (model / "config.pbtxt").write_text(self._config(deployment))
        command = [str(HOME / "bin" / "tritonserver"), f"--model-repository={folder / 'models'}"]
        command += [f"--backend-directory={self._backends}", "--disable-auto-complete-config", "--allow-metrics=false"]
        command += ["--http-address=127.0.0.1", f"--http-port={ports.http}", "--exit-timeout-secs=5"]
        command += ["--grpc-address=127.0.0.1", f"--grpc-port={ports.grpc}"]
        libraries = [PACKAGES / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
        libraries += [self._backends / "onnxruntime", os.environ.get("LD_LIBRARY_PATH")]
        search_path = ":".join(str(each) for each in libraries if each)
        return Launch(command, {"LD_LIBRARY_PATH": search_path, "PYTHONHOME": sys.base_prefix})

    def _config(self, deployment: Deployment) -> str:
        samples = deployment.model.samples
        lines = [self._backend, f"max_batch_size: {BATCH_SIZE}", "instance_group { count: 1 kind: KIND_CPU }"]
        for tensors in zip(*(sample.inputs for sample in samples), strict=True):
            lines.append(f"input {{ {_declare(tensors)} {self._input_options} }}")
        lines.append(f"output {{ {_declare(tuple(sample.output for sample in samples))} }}")
        if (batching := deployment.settings["dynamic_batching"]) is not None:
            lines.append(f"dynamic_batching {{ {batching} }}")
        return "\n".join(lines)


class RaggedTriton(Triton):
    """Hands mixed lengths to model.py, which sorts them by length.

    A row of its own because the native backend cannot do this for an unchanged model, and the plain row stands in
    for that backend in the targets.
    """

    name = "triton-python-ragged"
    label = "Triton, Python backend, ragged batches"
    _input_options = "allow_ragged_batch: true"

    def takes(self, workload: Workload) -> bool:
        return workload.mixed


class NativeTriton(Triton):
    name = "triton-native"
    label = "Triton, native ONNX backend"
    _backend = """backend: "onnxruntime"
parameters { key: "intra_op_thread_count" value { string_value: "1" } }
parameters { key: "inter_op_thread_count" value { string_value: "1" } }"""

    def __init__(self, backends: Path) -> None:
        self._backends = backends.resolve()

    def install(self) -> dict[str, str]:
        folder = self._backends / "onnxruntime"
        if not (folder / "libtriton_onnxruntime.so").exists():
            raise BenchError(f"--triton-backends: {folder} holds no libtriton_onnxruntime.so")
        libraries = ", ".join(sorted(path.name for path in folder.glob("libonnxruntime.so*")))
        return super().install() | {"native backend's own ONNX Runtime": libraries or "from the library path"}


def _declare(tensors: tuple[Tensor, ...]) -> str:
    """One tensor's declaration, from its samples: an axis on which they differ is dynamic."""
    axes = zip(*(tensor.shape[1:] for tensor in tensors), strict=True)
    dims = [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in axes]
    return f'name: "{tensors[0].name}" data_type: TYPE_{tensors[0].datatype} dims: {dims}'
