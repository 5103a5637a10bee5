"""What workers cost: the time and memory of 48 tiny model versions, and the time from a kill to the next answer."""

import argparse
import json
import os
import signal
import tempfile
import time
from pathlib import Path

import msgspec

from bench.figures import spread, table, write_results
from bench.host import BenchError, describe_run, run_python, say
from bench.options import in_turn, new_parser, noting_failure, run_command
from bench.process import Running
from bench.samples import Body
from bench.servers.base import Deployment, Launch, Ports
from bench.servers.edge import Edge
from bench.tiny_models import MODELS, VERSIONS, WIDTH

KILLS = 10


class Costs(msgspec.Struct, frozen=True):
    #: From starting the command until it says that it is ready.
    ready_s: float
    #: Of all the server's processes, once every version has answered.
    pss_mib: float
    #: The median, from SIGKILL to the next answer of that worker's model.
    recovery_ms: float


class TinyModels(Edge):
    """Serves a repository as it is, with no settings of Edge's."""

    def __init__(self, side: Edge, repository: Path) -> None:
        self.label, self._side, self._repository = side.label, side, repository

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        (folder / "models").symlink_to(self._repository)
        return self._side.configure(folder, ports, [])


def parse_options() -> argparse.Namespace:
    parser = new_parser("bench.workers", __doc__, rounds=5)
    parser.add_argument("--against", type=Path, metavar="DIR", help="a checkout with its native modules built in place")
    return parser.parse_args()


def measure(server: TinyModels) -> Costs:
    with tempfile.TemporaryDirectory(prefix="edge-bench-") as folder:
        running = Running(server, Path(folder), [])
        try:
            running.wait_until_ready([])
            for name in MODELS:
                for version in VERSIONS:
                    _check_answer(running, name, version)
            pss_mib = running.pss_mb() * 1e6 / 2**20
            # Each is a different worker, since a second death in a row is restarted after a delay.
            recoveries = sorted(_recovery_ms(running, name) for name in list(MODELS)[:KILLS])
        finally:
            running.stop()
    return Costs(running.ready_s, pss_mib, recoveries[KILLS // 2])


def _recovery_ms(running: Running, name: str) -> float:
    pid = _worker_pid(running, name)
    began = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    _check_answer(running, name, VERSIONS[0])
    taken_s = time.perf_counter() - began
    if _worker_pid(running, name) == pid:
        raise BenchError(f"{name} answered from the worker that was killed")
    return taken_s * 1000


def _worker_pid(running: Running, name: str) -> int:
    models = json.loads(running.request("/status").content)["models"]
    ((worker,),) = (each["workers"] for each in models if (each["name"], each["version"]) == (name, VERSIONS[0]))
    if worker["pid"] <= 0:
        raise BenchError(f"{name} has no worker")
    return int(worker["pid"])


def _check_answer(running: Running, name: str, version: str) -> None:
    datatype, is_batched = MODELS[name]
    shape = [1, WIDTH] if is_batched else [WIDTH]
    inputs = [
        {"name": f"INPUT{index}", "datatype": datatype, "shape": shape, "data": [value] * WIDTH}
        for index, value in enumerate((5, 3))
    ]
    reply = running.request(
        f"/v2/models/{name}/versions/{version}/infer", Body(msgspec.json.encode({"inputs": inputs}))
    )
    answers = [output["data"] for output in json.loads(reply.content)["outputs"]]
    if answers != [[value] * WIDTH for value in ((8, 2) if version == VERSIONS[0] else (2, 8))]:
        raise BenchError(f"wrong answer from {name}/{version}: {answers}")


def main() -> list[str]:
    options = parse_options()
    sides = [Edge(label="This")]
    if options.against:
        sides.append(Edge("other", "The other", checkout=options.against.resolve()))
    setup, failures = describe_run("bench.workers"), list[str]()
    figures: dict[str, list[Costs]] = {side.label: [] for side in sides}
    with tempfile.TemporaryDirectory(prefix="edge-bench-") as repository:
        run_python("-m", "bench.tiny_models", repository)
        for round_index in range(options.rounds):
            for side in in_turn(sides, round_index):
                with noting_failure(failures, side.label):
                    figures[side.label].append(measure(TinyModels(side, Path(repository))))
                    say(f"{side.label}, round {round_index + 1}: {figures[side.label][-1]}")
    rows = [
        [label, *map(spread, zip(*map(msgspec.structs.astuple, rounds), strict=True))]
        for label, rounds in figures.items()
        if rounds
    ]
    header = ("", "Ready, s", "PSS, MiB", "From a kill to the next answer, ms")
    sections = {f"{len(MODELS) * len(VERSIONS)} tiny model versions": table(header, rows)}
    write_results(options.output / "workers", sections, setup, failures, figures)
    return failures


if __name__ == "__main__":
    run_command(main, tools=())
