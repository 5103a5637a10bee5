"""The servers that embed all-MiniLM-L6-v2, each on its defaults."""

import os
import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from bench.host import environment_folder, install_environment
from bench.models import MINILM
from bench.servers.base import Deployment, Launch, Ports, Server
from bench.texts.callers import MODEL_NAME

INFINITY_VERSION = "0.0.78"


def onnx_copy() -> Path:
    return Path(snapshot_download(MINILM, allow_patterns=["*.json", "vocab.txt", "onnx/model.onnx"]))


class EdgeFromHub(Server):
    name, label, health_path = "edge", "Edge", "/health"

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        command = [sys.executable, "-m", "edge", "serve", f"hf://{MINILM}", "--http-port", str(ports.http)]
        command += ["--grpc-port", str(ports.grpc), "--metrics-port", str(ports.spare[0])]
        return Launch(command, {"XDG_STATE_HOME": str(folder / "state")})


class Infinity(Server):
    """With the engine `optimum` it runs the same ONNX file as Edge, and with `torch` the original weights."""

    name, health_path, stop_s = "infinity", "/health", 2.0

    def __init__(self, engine: str) -> None:
        self._engine, self.label = engine, f"infinity-emb {INFINITY_VERSION}, {engine}"

    def install(self) -> dict[str, str]:
        install_environment("infinity", ["torch==2.13.0", f"infinity-emb[server,optimum,torch]=={INFINITY_VERSION}"])
        return {"infinity-emb": INFINITY_VERSION}

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        if self._engine == "optimum":
            # It finds a local graph only at the top of its working folder.
            shutil.copytree(onnx_copy(), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*quantized*"))
            (folder / "onnx/model.onnx").rename(folder / "model.onnx")
            model = "."
        else:
            files = ["*.json", "vocab.txt", "model.safetensors"]
            model = snapshot_download(f"sentence-transformers/{MODEL_NAME}", allow_patterns=files)
        command = [str(environment_folder("infinity") / "bin" / "infinity_emb"), "v2", "--model-id", model]
        command += ["--served-model-name", MODEL_NAME, "--engine", self._engine, "--device", "cpu"]
        command += ["--dtype", "float32", "--onnx-do-not-prefer-quantized", "--no-bettertransformer"]
        command += ["--no-model-warmup", "--log-level", "warning", "--url-prefix", "/v1", "--pooling-method", "mean"]
        # Otherwise it reports its use to its makers.
        quiet = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}
        cores = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
        caches = dict.fromkeys(("INFINITY_HOME", "HF_HOME", "HF_HUB_CACHE"), str(folder / "cache"))
        return Launch([*command, "--host", "127.0.0.1", "--port", str(ports.http)], quiet | cores | caches)
