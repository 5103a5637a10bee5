"""Edge, on its defaults but for one CPU thread."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.host import ROOT
from bench.servers.base import Deployment, Launch, Ports, Server, Settings, link_model
from bench.workloads import Workload


class Edge(Server):
    """With `checkout`, the Edge that is built there, on this environment's libraries."""

    speaks_grpc = True
    _settings: Settings | None = {"deviceType": "cpu", "intraOpThreads": 1}  # noqa: RUF012

    def __init__(
        self, name: str = "edge", label: str = "Edge", flags: Sequence[str] = (), checkout: Path = ROOT
    ) -> None:
        self.name, self.label, self._flags, self._checkout = name, label, flags, checkout

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        for deployment in deployments:
            model = link_model(deployment, folder / "models")
            if self._settings is not None:
                (model / "model-config.yaml").write_text(json.dumps(self._settings | deployment.settings))
        command = [sys.executable, "-m", "edge", "serve", str(folder / "models"), *self._flags]
        command += ["--http-port", str(ports.http), "--grpc-port", str(ports.grpc)]
        environment = {"XDG_STATE_HOME": str(folder / "state"), "PYTHONPATH": str(self._checkout)}
        return Launch([*command, "--metrics-port", str(ports.spare[0])], environment)


class UnconfiguredEdge(Edge):
    """With no config file, so its session may use every core."""

    _settings = None

    def __init__(self) -> None:
        super().__init__("edge-defaults", "Edge, no settings at all")


class PaddingEdge(Edge):
    def __init__(self) -> None:
        super().__init__("edge-padding", "Edge, opt-in padding")

    def takes(self, workload: Workload) -> bool:
        return workload.mixed

    def candidates(self, workload: Workload) -> list[Settings]:
        tensors: Settings = {
            "inputs": {"input_ids": {}, "attention_mask": {}, "token_type_ids": {}},
            "outputs": {"last_hidden_state": {}},
        }
        choices = ([8, 16], [8, 12, 16], [6, 8, 10, 12, 14, 16])
        return [{"padding": {"buckets": buckets} | tensors} for buckets in choices]
