"""What tracing costs the small MLP: off, sampled, and with a collector that hangs."""

import re
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import msgspec

from bench.collector import Collector
from bench.figures import (
    RUN_COLUMNS,
    Run,
    Verdict,
    loss_verdict,
    median_interval,
    run_cells,
    table,
    verdict_table,
    write_results,
)
from bench.host import describe_run, say
from bench.options import add_filter, in_turn, new_parser, noting_failure, run_command
from bench.process import Running, serving
from bench.samples import load_model
from bench.servers.base import Deployment
from bench.servers.edge import Edge
from bench.workloads import WORKLOADS
from bench.wrk import Load

MOST_LOSS = 0.10
WORKLOAD = WORKLOADS["small-64"]
#: Runs of each server in a round. Two like processes can differ for as long as they live, so each round has new ones.
TURNS = 5


def traced(name: str, label: str, collector: Collector, rate: int) -> Edge:
    keys = ["mode=opentelemetry", "level=TIMESTAMPS", f"rate={rate}", f"opentelemetry,url={collector.url}/v1/traces"]
    return Edge(name, label, [f"--trace-config={key}" for key in keys])


def fate_of_traces(running: Running) -> str:
    scrape = running.request("/metrics").content.decode()
    counts = re.findall(r'(?m)^edge_traces_total\{outcome="(\w+)"\} ([1-9]\d*)', scrape)
    return ", ".join(f"{int(count):,} {outcome}" for outcome, count in counts)


def judge(side: Edge, runs: list[Run], off: list[Run]) -> Verdict:
    ours, mark = (off, runs) if side.name == "other" else (runs, off)
    by_turn = [1 - one.rate / other.rate for one, other in zip(ours, mark, strict=True)]
    losses = [median(by_turn[start : start + TURNS]) for start in range(0, len(by_turn), TURNS)]
    if side.name != "other":
        return loss_verdict(side.label, losses, None if side.name in ("again", "all") else MOST_LOSS)
    interval, verdict = median_interval(losses), loss_verdict("Off, against the other checkout", losses)
    return msgspec.structs.replace(verdict, goal="within the noise", met=interval and interval[0] <= 0)


def run_round(sides: list[Edge], seconds: int, runs: dict[str, list[Run]]) -> dict[str, str]:
    """Adds the runs of a fresh server for each side, and returns what became of its traces."""
    # With a sampled `traceparent`, the caller would decide what is traced.
    workload = msgspec.structs.replace(WORKLOAD, traced=False)
    deployment = Deployment("small", load_model(workload.model))
    with ExitStack() as stack:
        servers = {side.name: stack.enter_context(serving(side, [deployment])) for side in sides}
        loads = {name: Load(running, deployment, workload) for name, running in servers.items()}
        for load in loads.values():
            load.warm_up()
        for _ in range(TURNS):
            for side in in_turn(sides, len(runs["off"])):
                runs[side.name].append(loads[side.name].measure(seconds))
                # An exporter's backlog must not slow the next server.
                servers[side.name].settle()
        return {name: fate_of_traces(running) for name, running in servers.items()}


def main() -> list[str]:
    parser = new_parser("bench.tracing", __doc__, rounds=7, seconds=1)
    add_filter(parser, "--cases", ("again", "slow", "sampled", "stuck", "all"))
    parser.add_argument("--against", type=Path, metavar="DIR", help="a built checkout from before tracing")
    options, setup, failures = parser.parse_args(), describe_run("bench.tracing"), list[str]()
    with ExitStack() as stack:
        working, stuck = (stack.enter_context(Collector(keeps_bodies=False)) for _ in range(2))
        stuck.is_answering.clear()
        sides = [
            Edge("off", "Off"),
            Edge("again", "Off, another server"),
            Edge("slow", "`--slow-request-ms 1000`", ["--slow-request-ms=1000"]),
            traced("sampled", "1% sampled", working, 100),
            traced("stuck", "1% sampled, and the collector hangs", stuck, 100),
            traced("all", "Every request sampled", working, 1),
        ]
        sides = [side for side in sides if side.name in ("off", *options.cases)]
        if options.against:
            sides.append(Edge("other", "The other checkout", checkout=options.against.resolve()))
        runs: dict[str, list[Run]] = {side.name: [] for side in sides}
        fates: dict[str, str] = {}
        for round_index in range(options.rounds):
            say(f"Round {round_index + 1} of {options.rounds}")
            with noting_failure(failures, f"round {round_index + 1}"):
                fates = run_round(sides, options.seconds, runs)
    verdicts = (judge(side, runs[side.name], runs["off"]) for side in sides[1:])
    sections = {} if failures else {"Targets": verdict_table(verdicts)}
    rows = [[side.label, *run_cells(runs[side.name]), fates[side.name]] for side in sides if fates]
    sections[WORKLOAD.title] = table(("", *RUN_COLUMNS, "Traces of the last round"), rows)
    write_results(options.output / "tracing", sections, setup, failures, runs)
    return failures


if __name__ == "__main__":
    run_command(main)
