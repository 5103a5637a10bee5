"""Compares Edge with other servers, in alternation, on the same models, cores and thread counts."""

import argparse
from collections.abc import Generator
from pathlib import Path

import msgspec

from bench.figures import Run, number
from bench.h2load import load_for
from bench.host import BenchError, describe_run, run_python, say
from bench.options import add_filter, in_turn, new_parser, noting_failure, run_command
from bench.process import serving
from bench.report import Series, write_comparison
from bench.samples import load_model
from bench.servers.base import Deployment, Server
from bench.servers.edge import Edge, PaddingEdge, UnconfiguredEdge
from bench.servers.empty import EmptyAsgi
from bench.servers.mosec import Mosec
from bench.servers.torchserve import TorchServe
from bench.servers.triton import NativeTriton, RaggedTriton, Triton
from bench.sweep import sweep
from bench.workloads import BATCH_SIZE, WORKLOADS, Workload

Runs = Generator[Run, None, None]

BARE = "bare"
SERVERS: tuple[Server, ...] = (
    Edge(),
    UnconfiguredEdge(),
    PaddingEdge(),
    Edge("edge-no-express", "Edge, express lane off", ["--no-express"]),
    Triton(),
    RaggedTriton(),
    TorchServe(),
    Mosec(),
    EmptyAsgi(),
)


def parse_options() -> argparse.Namespace:
    parser = new_parser("bench", __doc__, rounds=5, seconds=2)
    add_filter(parser, "--servers", [*(server.name for server in SERVERS), BARE])
    add_filter(parser, "--workloads", WORKLOADS)
    parser.add_argument(
        "--triton-backends", type=Path, metavar="DIR", help="also run Triton with DIR/onnxruntime, its native backend"
    )
    parser.add_argument("--against", type=Path, metavar="DIR", help="also run the Edge that is built in place in DIR")
    parser.add_argument("--sweep-again", action="store_true", help="forget the batching settings found before")
    return parser.parse_args()


def measure_server(server: Server, workload: Workload, deployment: Deployment, seconds: int) -> Runs:
    """One run for each `next`. The server has this model alone, so its memory and time to ready are this model's."""
    while True:
        with serving(server, [deployment]) as running:
            load = load_for(running, deployment, workload)
            load.warm_up()
            while server.stays_up:
                run = load.measure(seconds)
                running.settle()
                yield run
            run = load.measure(seconds)
        yield run


def measure_bare(workload: Workload, seconds: int) -> Runs:
    while True:
        yield msgspec.json.decode(run_python("-m", "bench.peers.bare_loop", workload.model, str(seconds)), type=Run)


def compare(
    workload: Workload, servers: list[Server], options: argparse.Namespace, failures: list[str]
) -> list[Series]:
    model = load_model(workload.model)
    entrants: list[tuple[Series, Runs]] = []
    for server in servers:
        if server.takes(workload) and (server.speaks_grpc or not workload.is_grpc):
            with noting_failure(failures, f"{workload.name}, {server.name}, sweep"):
                trials = sweep(server, workload, model, again=options.sweep_again)
                deployment = Deployment(workload.model, model, trials[0].settings)
                runs = measure_server(server, workload, deployment, options.seconds)
                entrants.append((Series(workload.name, server.name, server.label, trials), runs))
    if BARE in options.servers and workload.connections > 1 and not workload.is_grpc:
        series = Series(workload.name, BARE, f"Bare ONNX Runtime loop, batch {BATCH_SIZE}")
        entrants.append((series, measure_bare(workload, options.seconds)))
    try:
        for round_index in range(options.rounds):
            for series, runs in in_turn(entrants, round_index):
                turn = f"{workload.name}, {series.server}, round {round_index + 1}"
                with noting_failure(failures, turn):
                    # After an invalid run the generator is spent, and its server sits out this workload.
                    if run := next(runs, None):
                        series.runs.append(run)
                        say(f"{turn}: {number(run.rate)} requests/s, {number(run.cpu_us)} µs of CPU each")
    finally:
        for _, runs in entrants:
            runs.close()
    return [series for series, _ in entrants if len(series.runs) == options.rounds]


def main() -> list[str]:
    options = parse_options()
    workloads = [WORKLOADS[name] for name in options.workloads]
    servers = [server for server in SERVERS if server.name in options.servers and any(map(server.takes, workloads))]
    if options.against:
        servers.insert(1, Edge("other", "The other Edge", checkout=options.against.resolve()))
    if options.triton_backends:
        servers.append(NativeTriton(options.triton_backends))
    versions = {name: version for server in servers for name, version in server.install().items()}
    setup = describe_run("bench") | versions | {"runs": f"{options.rounds} of {options.seconds} s each"}
    failures: list[str] = []
    results: list[Series] = []
    for workload in workloads:
        with noting_failure(failures, workload.name):
            results += compare(workload, servers, options, failures)
    if not results and not failures:
        raise BenchError("None of these servers runs any of these workloads")
    write_comparison(options.output / "comparison", results, setup, failures)
    return failures


if __name__ == "__main__":
    run_command(main)
