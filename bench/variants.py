"""Compares Edge with a variant of itself, in alternation: another checkout, or other settings."""

import argparse
import json
import statistics
import time
from pathlib import Path

from msgspec.structs import replace

from bench.figures import Run, number, spread, table, write_results
from bench.h2load import load_for
from bench.host import BenchError, describe_run, say
from bench.options import add_filter, in_turn, new_parser, noting_failure, run_command
from bench.process import Running, serving
from bench.samples import load_model
from bench.servers.base import Deployment, Settings
from bench.servers.edge import Edge
from bench.workloads import WORKLOADS, Workload
from bench.wrk import Load

UNTRACED = "small-untraced"
CHOICES = WORKLOADS | {
    UNTRACED: Workload(UNTRACED, "small MLP, 64 connections; the other gets repeated headers", "small", "json", 64),
    "relu": Workload("relu", "Relu over 16 MiB, binary, 4 connections", "relu", "binary", 4),
    "resnet50": Workload("resnet50", "ResNet-50 with random weights, binary, 4 connections", "resnet50", "binary", 4),
}
MEMORY = "memory"

Side = tuple[Edge, Settings]


def parse_options() -> argparse.Namespace:
    parser = new_parser("bench.variants", __doc__, rounds=9, seconds=2)
    add_filter(parser, "--workloads", [*CHOICES, MEMORY])
    parser.add_argument("--against", type=Path, metavar="DIR", help="a checkout with its native modules built in place")
    parser.add_argument(
        "--settings", type=json.loads, default={}, metavar="JSON", help="for this checkout's side alone"
    )
    return parser.parse_args()


def compare(workload: Workload, sides: list[Side], options: argparse.Namespace) -> list[list[Run]]:
    model = load_model(workload.model)
    runs: list[list[Run]] = [[] for _ in sides]
    for round_index in range(options.rounds):
        for index in in_turn(range(len(sides)), round_index):
            server, settings = sides[index]
            deployment = Deployment(workload.model, model, settings)
            with serving(server, [deployment]) as running:
                _require_accelerator(running, settings)
                load = load_for(
                    running, deployment, replace(workload, traced=not (index and workload.name == UNTRACED))
                )
                load.warm_up()
                runs[index].append(load.measure(options.seconds))
            say(f"{workload.name}, {server.label}, round {round_index + 1}: {number(runs[index][-1].rate)} requests/s")
    return runs


def memory_row(server: Edge, settings: Settings) -> list[str]:
    """PSS with one worker and with four, each of which has run the model, whose weights are 128 MiB."""
    model, readings = load_model("heavy"), []
    for count in (1, 4):
        deployment = Deployment("heavy", model, settings | {"minWorkers": count})
        with serving(server, [deployment]) as running:
            while [worker["state"] for worker in _workers(running)] != ["ready"] * count:
                time.sleep(0.1)
            Load(running, deployment, Workload("heavy", "", "heavy", "binary", 16)).warm_up(2)
            readings.append((running.pss_mb(), running.pss_mb(with_front=False)))
    (whole_one, one), (whole_four, four) = readings
    return [server.label, number(one), number(four), f"{four / one:.2f}", f"{whole_four / whole_one:.2f}"]


def _workers(running: Running) -> list[Settings]:
    workers: list[Settings] = json.loads(running.request("/status").content)["models"][0]["workers"]
    return workers


def _require_accelerator(running: Running, settings: Settings) -> None:
    """One that has turned itself off would be measured against itself."""
    if (name := settings.get("cpuAccelerator")) and (state := _workers(running)[0]["fast_paths"][name]) != "on":
        raise BenchError(f"{name} is off: {state}")


def main() -> list[str]:
    options = parse_options()
    other = (
        Edge("other", "The other", checkout=options.against.resolve()) if options.against else Edge(label="Defaults")
    )
    sides: list[Side] = [(Edge(label="This"), options.settings), (other, {})]
    setup, failures, figures, rows, sections = describe_run("bench.variants"), list[str](), {}, [], {}
    for workload in (CHOICES[name] for name in options.workloads if name != MEMORY):
        with noting_failure(failures, workload.name):
            this, that = figures[workload.name] = compare(workload, sides, options)
            ratios = [ours.rate / theirs.rate for ours, theirs in zip(this, that, strict=True)]
            rates = [number(statistics.median(run.rate for run in runs)) for runs in (this, that)]
            rows.append([workload.title, *rates, spread(ratios)])
    if rows:
        sections["Requests a second"] = table(("Workload", "This", other.label, "Ratio within a round"), rows)
    if MEMORY in options.workloads:
        with noting_failure(failures, MEMORY):
            header = ("", "One worker, MB", "Four workers, MB", "Ratio", "Ratio with the front")
            sections["Memory (PSS)"] = table(header, [memory_row(*side) for side in sides])
    write_results(options.output / "variants", sections, setup, failures, figures)
    return failures


if __name__ == "__main__":
    run_command(main)
