"""A server that does no work, which shows what the transport alone costs."""

import sys
from pathlib import Path

from bench.servers.base import Deployment, Launch, Ports, Server
from bench.workloads import Workload


class EmptyAsgi(Server):
    name = "empty-asgi"
    label = "Empty ASGI app on uvicorn"
    runs_model = False

    def takes(self, workload: Workload) -> bool:
        return workload.model == "small"

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        command = [sys.executable, "-m", "uvicorn", "bench.peers.empty_asgi:app", "--host=127.0.0.1"]
        command += [f"--port={ports.http}", "--http=httptools", "--loop=uvloop", "--lifespan=off", "--no-access-log"]
        return Launch([*command, "--no-proxy-headers", "--no-server-header", "--no-date-header"])
