"""TorchServe, with a handler that calls ONNX Runtime, and with its logs, metrics and tokens off."""

import json
import os
import subprocess
from pathlib import Path

from bench.host import environment_folder, install_environment, require_tool
from bench.servers.base import Deployment, Launch, Ports, Server, Settings, timed_batches
from bench.workloads import Workload

VERSION = "0.12.0"

QUIET_LOG = """<Configuration>
  <Appenders><Console name="out"/></Appenders>
  <Loggers><Root level="warn"><AppenderRef ref="out"/></Root></Loggers>
</Configuration>
"""


class TorchServe(Server):
    name = "torchserve"
    label = "TorchServe"
    health_path = "/ping"
    # Java compiles its hot paths while under load.
    warmup_s = 8.0
    stays_up = True

    def install(self) -> dict[str, str]:
        require_tool("java")
        # The worker imports torch and yaml whatever the handler is, and the package declares neither.
        install_environment("torchserve", [f"torchserve=={VERSION}", "torch==2.13.0", "pyyaml", "msgspec"])
        java = subprocess.run(["java", "--version"], capture_output=True, text=True).stdout.partition("\n")[0]
        return {"torchserve": VERSION, "java": java}

    def candidates(self, workload: Workload) -> list[Settings]:
        return [{"batchSize": size, "maxBatchDelay": delay_ms} for size, delay_ms in timed_batches(workload)]

    def infer_path(self, deployment: str) -> str:
        return f"/predictions/{deployment}"

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        for deployment in deployments:
            _write_archive(deployment, folder / "models" / deployment.name)
        properties = {
            "inference_address": f"http://127.0.0.1:{ports.http}",
            "management_address": f"http://127.0.0.1:{ports.spare[0]}",
            "metrics_address": f"http://127.0.0.1:{ports.spare[1]}",
            "grpc_inference_address": "127.0.0.1",
            "grpc_inference_port": ports.grpc,
            "grpc_management_address": "127.0.0.1",
            "grpc_management_port": ports.spare[2],
            "load_models": ",".join(f"{each.name}={each.name}" for each in deployments),
            "job_queue_size": 1024,
            "number_of_gpu": 0,
            "enable_metrics_api": "false",
            "disable_system_metrics": "true",
        }
        (folder / "config.properties").write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        (folder / "log4j2.xml").write_text(QUIET_LOG)
        programs = environment_folder("torchserve") / "bin"
        command = [str(programs / "torchserve"), "--start", "--foreground", "--ncs", "--disable-token-auth"]
        command += ["--model-store", str(folder / "models"), "--ts-config", str(folder / "config.properties")]
        command += ["--log-config", str(folder / "log4j2.xml")]
        # Its pid file and sockets have fixed names under the temporary folder.
        return Launch(command, {"PATH": f"{programs}:{os.environ['PATH']}", "TEMP": str(folder), "TMPDIR": str(folder)})


def _write_archive(deployment: Deployment, folder: Path) -> None:
    model = {
        "modelName": deployment.name,
        "modelVersion": "1",
        "handler": "bench.peers.torchserve_handler",
        "configFile": "model-config.yaml",
    }
    settings = {"minWorkers": 1, "maxWorkers": 1, "onnxPath": deployment.model.path} | deployment.settings
    (folder / "MAR-INF").mkdir(parents=True)
    (folder / "MAR-INF" / "MANIFEST.json").write_text(json.dumps({"runtime": "python", "model": model}))
    (folder / "model-config.yaml").write_text(json.dumps(settings))
