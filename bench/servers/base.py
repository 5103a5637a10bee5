"""What the harness needs to know of a server."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import msgspec

from bench.samples import Model
from bench.workloads import BATCH_SIZE, Workload

#: A model's settings, under the server's own keys.
Settings = dict[str, Any]


class Deployment(msgspec.Struct, frozen=True):
    name: str
    model: Model
    settings: Settings = {}


class Launch(msgspec.Struct, frozen=True):
    command: list[str]
    environment: dict[str, str] = {}


class Ports(msgspec.Struct, frozen=True):
    http: int
    grpc: int
    #: For whatever else a server insists on listening for.
    spare: tuple[int, ...]


class Server(ABC):
    name: str
    label: str
    #: Answers 200 when it is worth sending a request.
    health_path = "/v2/health/ready"
    speaks_grpc = False
    runs_model = True
    warmup_s = 0.5
    #: Started and warmed once for all the rounds of a workload, and idle between its turns.
    stays_up = False
    #: From SIGTERM to SIGKILL.
    stop_s = 10.0

    def install(self) -> dict[str, str]:
        """Gets what the server needs, and returns the versions of it."""
        return {}

    def takes(self, workload: Workload) -> bool:
        return True

    def candidates(self, workload: Workload) -> list[Settings]:
        """Settings among which a short sweep picks the fastest."""
        return [{}]

    def infer_path(self, deployment: str) -> str:
        return f"/v2/models/{deployment}/infer"

    @abstractmethod
    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        """Writes into an empty folder what it takes to serve each deployment with one worker on one thread."""


def timed_batches(workload: Workload) -> list[tuple[int, int]]:
    """Sizes and delays (ms) for a server that waits out its delay, of 1 ms at least, unless the batch fills."""
    if workload.connections == 1:
        return [(1, 1)]
    if workload.connections < BATCH_SIZE:
        return [(1, 1), (workload.connections // 4, 1), (workload.connections // 2, 1), (workload.connections, 2)]
    return [(BATCH_SIZE // 2, 1), (BATCH_SIZE, 1), (BATCH_SIZE, 10)]


def link_model(deployment: Deployment, repository: Path) -> Path:
    """Lays out `<name>/1/model.onnx`, and returns the model's folder."""
    version = repository / deployment.name / "1"
    version.mkdir(parents=True)
    (version / "model.onnx").symlink_to(deployment.model.path)
    return version.parent
