"""mosec, with one stage that decodes, infers and encodes."""

import json
from pathlib import Path

from bench.host import environment_folder, install_environment
from bench.servers.base import Deployment, Launch, Ports, Server, Settings, timed_batches
from bench.workloads import Workload

VERSION = "0.9.8"


class Mosec(Server):
    name = "mosec"
    label = "mosec"
    health_path = "/"
    # It would wait out its whole timeout for the requests that wrk abandons.
    stop_s = 0.2

    def install(self) -> dict[str, str]:
        install_environment("mosec", [f"mosec=={VERSION}", "msgspec"])
        return {"mosec": VERSION}

    def candidates(self, workload: Workload) -> list[Settings]:
        return [{"max_batch_size": size, "max_wait_time": delay_ms} for size, delay_ms in timed_batches(workload)]

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        routes = {self.infer_path(each.name): (each.model.path, each.settings) for each in deployments}
        command = [str(environment_folder("mosec") / "bin" / "python"), "-m", "bench.peers.mosec_server"]
        command += ["--address=127.0.0.1", f"--port={ports.http}", f"--path={folder / 'sockets'}"]
        return Launch([*command, "--timeout=60000", "--log-level=warning"], {"BENCH_ROUTES": json.dumps(routes)})
