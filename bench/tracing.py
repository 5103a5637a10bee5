"""What tracing costs the small MLP: off, sampled, and with a collector that hangs."""

import re
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import msgspec

from bench.collector import Collector
from bench.figures import RUN_COLUMNS, Run, Verdict, median_interval, run_cells, table, verdict_table, write_results
from bench.host import describe_run, say
from bench.options import add_filter, in_turn, new_parser, noting_failure, run_command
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


def judge(side: Edge, runs: list[Run], off: list[Run]) -> Verdict:
    """By the loss within each round. Nothing is judged while its interval holds the goal."""
    ours, mark = (off, runs) if side.name == "other" else (runs, off)
    losses = [1 - one.rate / other.rate for one, other in zip(ours, mark, strict=True)]
    interval = median_interval(losses)
    measured = f"loses {median(losses):.1%}" + (f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else "")
    if side.name == "other":
        return Verdict("Off, against the other checkout", "within the noise", measured, interval and interval[0] <= 0)
    if side.name in ("again", "all"):
        return Verdict(side.label, "", measured, None)
    is_clear = interval is not None and not interval[0] <= MOST_LOSS <= interval[1]
    return Verdict(side.label, f"under {MOST_LOSS:.0%}", measured, median(losses) < MOST_LOSS if is_clear else None)


def main() -> list[str]:
    parser = new_parser("bench.tracing", __doc__, rounds=15, seconds=1)
    add_filter(parser, "--cases", ("again", "slow", "sampled", "stuck", "all"))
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
        sides = [side for side in sides if side.name in ("off", *options.cases)]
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
    verdicts = (judge(side, runs[side.name], runs["off"]) for side in sides[1:])
    sections = {} if failures else {"Targets": verdict_table(verdicts)}
    sections[workload.title] = table(("", *RUN_COLUMNS, "Traces"), rows)
    write_results(options.output / "tracing", sections, setup, failures, runs)
    return failures


if __name__ == "__main__":
    run_command(main)
