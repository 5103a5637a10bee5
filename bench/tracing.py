"""What tracing costs the small MLP: off, sampled, and with a collector that hangs."""

import re
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import msgspec

from bench.collector import Collector
from bench.figures import RUN_COLUMNS, Run, Verdict, median_rate, run_cells, table, verdict_table, write_results
from bench.host import describe_run, say
from bench.options import in_turn, new_parser, noting_failure, run_command
from bench.process import Running, serving
from bench.samples import load_model
from bench.servers.base import Deployment
from bench.servers.edge import Edge
from bench.workloads import WORKLOADS
from bench.wrk import Load

MOST_LOSS = 0.10


def traced(name: str, label: str, collector: Collector, rate: int) -> Edge:
    keys = ["mode=opentelemetry", "level=TIMESTAMPS", f"rate={rate}", f"opentelemetry,url={collector.url}/v1/traces"]
    return Edge(name, label, [f"--trace-config={key}" for key in keys])


def fate_of_traces(running: Running) -> str:
    scrape = running.request("/metrics").content.decode()
    counts = re.findall(r'(?m)^edge_traces_total\{outcome="(\w+)"\} ([1-9]\d*)', scrape)
    return ", ".join(f"{int(count):,} {outcome}" for outcome, count in counts)


def verdicts(sides: list[Edge], runs: dict[str, list[Run]]) -> list[Verdict]:
    """Two servers with tracing off show the noise. Where that is as large as the goal, nothing is judged."""
    rates = {name: median_rate(each) for name, each in runs.items()}
    off = median_rate(runs["off"] + runs["again"])
    noise = median(abs(one.rate / other.rate - 1) for one, other in zip(runs["off"], runs["again"], strict=True))
    is_steady = noise < MOST_LOSS
    found = [Verdict("Noise: two servers that are alike", "", f"differ by {noise:.1%}", None)]
    for side in sides:
        if side.name == "other":
            loss = 1 - off / rates["other"]
            is_met = loss <= noise if is_steady else None
            found.append(Verdict("Off, against the other checkout", "within the noise", f"loses {loss:.1%}", is_met))
        elif side.name not in ("off", "again"):
            loss, is_judged = 1 - rates[side.name] / off, side.name != "all"
            goal, is_met = (
                (f"under {MOST_LOSS:.0%}", loss < MOST_LOSS if is_steady else None) if is_judged else ("", None)
            )
            found.append(Verdict(side.label, goal, f"loses {loss:.1%}", is_met))
    return found


def main() -> list[str]:
    parser = new_parser("bench.tracing", __doc__, rounds=5, seconds=2)
    parser.add_argument("--against", type=Path, metavar="DIR", help="a built checkout from before tracing")
    options, setup, failures = parser.parse_args(), describe_run("bench.tracing"), list[str]()
    # With a sampled `traceparent`, the caller would decide what is traced.
    workload = msgspec.structs.replace(WORKLOADS["small-64"], traced=False)
    deployment = Deployment("small", load_model(workload.model))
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
        if options.against:
            sides.append(Edge("other", "The other checkout", checkout=options.against.resolve()))
        servers = {side.name: stack.enter_context(serving(side, [deployment])) for side in sides}
        loads = {name: Load(running, deployment, workload) for name, running in servers.items()}
        runs: dict[str, list[Run]] = {name: [] for name in loads}
        for load in loads.values():
            load.warm_up()
        for round_index in range(options.rounds):
            for side in in_turn(sides, round_index):
                with noting_failure(failures, side.label):
                    runs[side.name].append(loads[side.name].measure(options.seconds))
                    say(f"{side.label}, round {round_index + 1}: {runs[side.name][-1].rate:,.0f} a second")
                # An exporter's backlog must not slow the next server.
                servers[side.name].settle()
        rows = [[side.label, *run_cells(runs[side.name]), fate_of_traces(servers[side.name])] for side in sides]
    sections = {} if failures else {"Targets": verdict_table(verdicts(sides, runs))}
    sections[workload.title] = table(("", *RUN_COLUMNS, "Traces"), rows)
    write_results(options.output / "tracing", sections, setup, failures, runs)
    return failures


if __name__ == "__main__":
    run_command(main)
