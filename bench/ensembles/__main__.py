"""Serves one repository of tokeniser, MiniLM and pooling on Edge and on Triton, and a chain of small MLPs on Edge."""

import argparse
import os
import shutil
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import msgspec

from bench.figures import Run, median_rate, number, spread, table, write_results
from bench.host import ROOT, describe_run, environment_folder, run_python, say
from bench.options import add_filter, in_turn, new_parser, noting_failure, run_command
from bench.process import serving
from bench.samples import Model
from bench.servers.base import Deployment, Launch, Ports, Server
from bench.servers.edge import Edge
from bench.servers.triton import HOME, Triton
from bench.workloads import Workload
from bench.wrk import Load

WORKLOADS = {
    each.name: each
    for each in (
        Workload("sentences", "Tokeniser, MiniLM and pooling, against Triton", "", "binary", 64, mixed=True),
        Workload("padded", "The same, with every text padded to 16 tokens", "", "binary", 64, mixed=True),
        Workload("chain", "Three small MLPs, against the last of them alone", "", "json", 64),
    )
}


class RepositoryEdge(Edge):
    """Serves the repository that a deployment's path names, as it is."""

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        (folder / "models").symlink_to(deployments[0].model.path)
        return super().configure(folder, ports, [])


class RepositoryTriton(Triton):
    """Likewise. The wheel has no ONNX backend, so a backend that is written in Python goes by that one's name."""

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        (folder / "models").symlink_to(deployments[0].model.path)
        self._backends = folder / "backends"
        (self._backends / "onnxruntime").mkdir(parents=True)
        # Models can import what is in their backend's folder. `tokenizers` is the one that Edge has.
        shutil.copytree(HOME / "backends" / "python", self._backends / "python")
        (self._backends / "onnxruntime" / "bench").symlink_to(ROOT / "bench")
        (self._backends / "python" / "tokenizers").symlink_to(str(distribution("tokenizers").locate_file("tokenizers")))
        (self._backends / "onnxruntime" / "model.py").symlink_to(ROOT / "bench" / "peers" / "triton_model.py")
        launch = super().configure(folder, ports, [])
        # Its embedded Python takes the packages of the first `python3` on the path.
        path = f"{environment_folder('triton') / 'bin'}:{os.environ['PATH']}"
        return Launch(launch.command, launch.environment | {"PATH": path})


def compare(workload: Workload, options: argparse.Namespace) -> list[list[Run]]:
    """Each side's answers are checked against ONNX Runtime's before it is loaded."""
    with tempfile.TemporaryDirectory(prefix="edge-bench-") as folder:
        run_python("-m", "bench.ensembles.repositories", workload.name, folder)
        models = msgspec.msgpack.decode(Path(folder, "samples.msgpack").read_bytes(), type=dict[str, Model])
        sides: list[tuple[Server, str]] = [(RepositoryEdge(), "ensemble")]
        sides.append((RepositoryEdge(), "last") if workload.name == "chain" else (RepositoryTriton(), "ensemble"))
        sides[1][0].install()
        runs: list[list[Run]] = [[], []]
        for round_index in range(options.rounds):
            for index in in_turn(range(2), round_index):
                server, name = sides[index]
                deployment = Deployment(name, models[name])
                with serving(server, [deployment]) as running:
                    load = Load(running, deployment, workload)
                    load.warm_up()
                    runs[index].append(load.measure(options.seconds))
                say(f"{workload.name}, {server.label}, {name}: {number(runs[index][-1].rate)} requests/s")
    return runs


def main() -> list[str]:
    parser = new_parser("bench.ensembles", __doc__, rounds=5, seconds=3)
    add_filter(parser, "--workloads", WORKLOADS)
    options = parser.parse_args()
    setup, failures, figures, rows = describe_run("bench.ensembles"), list[str](), {}, []
    for workload in (WORKLOADS[name] for name in options.workloads):
        with noting_failure(failures, workload.name):
            ours, theirs = figures[workload.name] = compare(workload, options)
            ratios = [one.rate / other.rate for one, other in zip(ours, theirs, strict=True)]
            rows.append([workload.title, number(median_rate(ours)), number(median_rate(theirs)), spread(ratios)])
    section = table(("64 connections", "The ensemble on Edge", "The other", "Ratio within a round"), rows)
    write_results(options.output / "ensembles", {"Requests a second": section}, setup, failures, figures)
    return failures


if __name__ == "__main__":
    run_command(main)
