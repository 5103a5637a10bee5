"""Measures what payload processors cost: a stuck one, one that samples 1%, and one that captures everything."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median

import msgspec
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from bench.figures import (
    RUN_COLUMNS,
    Run,
    Verdict,
    median_interval,
    number,
    run_cells,
    table,
    verdict_table,
    write_results,
)
from bench.host import BenchError, describe_run, say
from bench.options import add_filter, in_turn, new_parser, noting_failure, run_command
from bench.process import Running, serving
from bench.samples import load_model
from bench.servers.base import Deployment, Launch, Ports
from bench.servers.edge import Edge
from bench.workloads import WORKLOADS, Workload
from bench.wrk import Load

#: Several of the server's delivery intervals, so that the processor does its work while it is being timed.
BURST_S = 2
DELIVERY_TIMEOUT_S = 30
SOAK_RUNS = 10
#: Memory counts as flat while it grows by less than this share, from the first run with a full buffer to the last.
FLAT = 0.05

METHOD = """Each round starts a fresh server for each case and loads them in turn, in two-second bursts. A cost is the
median over rounds of the loss against that round's server with no processor. Its 95% interval needs six rounds or more,
and a target is judged only when the whole interval is on one side of it. "No processor, again" costs nothing, and so
shows the noise. CPU and PSS include the processor's process, which shares the cores."""


class WatchedEdge(Edge):
    # A stuck processor would use the whole shutdown deadline.
    stop_s = 0.5
    warmup_s = 0.5

    def __init__(self, name: str, label: str, uri: str = "", goal: float | None = None) -> None:
        super().__init__(name, label)
        self.uri, self.goal = uri, goal

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        launch = super().configure(folder, ports, deployments)
        flags = ["--payload-processor", self.uri.format(folder=folder)] if self.uri else []
        return Launch([*launch.command, *flags], launch.environment)


PLAIN = WatchedEdge("none", "No processor")
STUCK = WatchedEdge("stuck", "A stuck processor", "python:bench.stuck_processor:Stuck", goal=0.1)
CASES = {
    case.name: case
    for case in (
        WatchedEdge("control", "No processor, again"),
        STUCK,
        WatchedEdge("sampled", "1% to files", "file://{folder}/captured?sample=0.01", goal=0.03),
        WatchedEdge("everything", "Everything to files", "file://{folder}/captured?max_bytes=268435456"),
    )
}


class Turn(msgspec.Struct, frozen=True):
    run: Run
    delivered_calls: float
    dropped_calls: float


def run_round(
    cases: Sequence[WatchedEdge], deployment: Deployment, workload: Workload, seconds: int
) -> dict[str, Turn]:
    """The machine's speed drifts by more than the costs in question, so the servers take turns in short bursts."""
    with ExitStack() as stack:
        servers = {case: stack.enter_context(serving(case, [deployment])) for case in cases}
        loads = {case: Load(running, deployment, workload) for case, running in servers.items()}
        for load in loads.values():
            load.warm_up()
        before = {case: _count_calls(running) for case, running in servers.items()}
        bursts: dict[WatchedEdge, list[Run]] = {case: [] for case in cases}
        for index in range(math.ceil(seconds / BURST_S)):
            for case in in_turn(cases, index):
                bursts[case].append(loads[case].measure(BURST_S))
                if case.uri and case is not STUCK:
                    _await_delivery(servers[case])
                servers[case].settle()
        return {case.name: _turn(case, bursts[case], before[case], _count_calls(servers[case])) for case in cases}


def _turn(case: WatchedEdge, bursts: list[Run], before: tuple[float, float], after: tuple[float, float]) -> Turn:
    fields = ("rate", "p50_ms", "p99_ms", "cpu_us", "pss_mb")
    run = replace(bursts[0], **{field: mean(getattr(burst, field) for burst in bursts) for field in fields})
    delivered, dropped = after[0] - before[0], after[1] - before[1]
    if case is STUCK and delivered:
        raise BenchError(f"the stuck processor took {delivered:.0f} calls")
    if case is STUCK and not dropped:
        raise BenchError("the stuck processor's buffer never filled; raise --seconds")
    if case.uri and case is not STUCK and not delivered:
        raise BenchError("the processor got no call; raise --seconds")
    return Turn(run, delivered, dropped)


def _await_delivery(running: Running) -> None:
    """Or the next server would pay for what this one has left in its buffer."""
    deadline = time.monotonic() + DELIVERY_TIMEOUT_S
    while _metrics(running)["edge_payload_buffered_calls"]:
        if time.monotonic() > deadline:
            raise BenchError(f"the processor did not empty its buffer in {DELIVERY_TIMEOUT_S} s")
        time.sleep(0.05)


def _count_calls(running: Running) -> tuple[float, float]:
    totals = _metrics(running)
    return totals["edge_payload_delivered_calls_total"], totals["edge_payload_dropped_calls_total"]


def _metrics(running: Running) -> dict[str, float]:
    """Each summed over its labels. One that the server lacks reads as 0."""
    totals: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(running.request("/metrics").content.decode()):
        for sample in family.samples:
            totals[sample.name] += sample.value
    return totals


def soak(deployment: Deployment, workload: Workload, seconds: int) -> list[float]:
    """RSS after each of several runs against one server, from when its stuck processor's buffer is full."""
    with serving(STUCK, [deployment]) as running:
        load = Load(running, deployment, workload)
        load.warm_up(seconds)
        if not _count_calls(running)[1]:
            raise BenchError("the stuck processor's buffer never filled; raise --seconds")
        sizes_mb = []
        for _ in range(SOAK_RUNS):
            load.measure(seconds)
            sizes_mb.append(running.rss_mb())
        return sizes_mb


def judge(title: str, case: WatchedEdge, turns: list[Turn], plain: list[Turn]) -> Verdict:
    pairs = [(turn.run, base.run) for turn, base in zip(turns, plain, strict=True)]
    losses = [1 - run.rate / base.rate for run, base in pairs]
    interval = median_interval(losses)
    measured = f"{median(losses):.1%}" + (f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else "")
    measured += f"; CPU a request {median(run.cpu_us / base.cpu_us for run, base in pairs) - 1:+.1%}"
    target = f"{title}: throughput lost ({case.label.lower()})"
    if case.goal is None:
        return Verdict(target, "", measured, None)
    if interval is None or interval[0] < case.goal <= interval[1]:
        return Verdict(target, f"under {case.goal:.0%}", f"{measured}; undecided, raise --rounds", None)
    return Verdict(target, f"under {case.goal:.0%}", measured, interval[1] < case.goal)


def _dropped_share(turns: list[Turn]) -> str:
    chosen = sum(turn.delivered_calls + turn.dropped_calls for turn in turns)
    return f"{sum(turn.dropped_calls for turn in turns) / chosen:.1%}" if chosen else ""


def main() -> list[str]:
    parser = new_parser("bench.payloads", __doc__, rounds=24, seconds=4)
    add_filter(parser, "--cases", CASES)
    add_filter(parser, "--workloads", WORKLOADS)
    # The cheapest request is where a fixed cost a call shows most.
    parser.set_defaults(workloads=["small-64"])
    options = parser.parse_args()
    setup = describe_run("bench.payloads") | {"runs": f"{options.rounds} of {options.seconds} s each"}
    cases = [CASES[name] for name in options.cases]
    # In the middle, it is as near as can be to each case that is compared with it.
    cases.insert(len(cases) // 2, PLAIN)
    failures: list[str] = []
    verdicts: list[Verdict] = []
    sections: dict[str, str] = {}
    figures: dict[str, object] = {"targets": verdicts}
    for workload in (WORKLOADS[name] for name in options.workloads):
        deployment = Deployment(workload.model, load_model(workload.model))
        rounds: list[dict[str, Turn]] = []
        for index in range(options.rounds):
            with noting_failure(failures, f"{workload.name}, round {index + 1}"):
                turns = run_round(in_turn(cases, index), deployment, workload, options.seconds)
                rounds.append(turns)
                rates = ", ".join(f"{name} {number(turn.run.rate)}/s" for name, turn in turns.items())
                say(f"{workload.name}, round {index + 1}: {rates}")
        if not rounds:
            continue
        by_case = {case: [turns[case.name] for turns in rounds] for case in cases}
        verdicts += [judge(workload.title, c, by_case[c], by_case[PLAIN]) for c in cases if c is not PLAIN]
        rows = ([c.label, *run_cells([turn.run for turn in each]), _dropped_share(each)] for c, each in by_case.items())
        sections[workload.title] = table(("Case", *RUN_COLUMNS, "Calls dropped"), rows)
        figures[workload.name] = rounds
        if STUCK in cases:
            with noting_failure(failures, f"{workload.name}, soak"):
                figures[f"{workload.name} soak, MB"] = rss_mb = soak(deployment, workload, options.seconds)
                growth = rss_mb[-1] / rss_mb[0] - 1
                target = f"{workload.title}: growth of RSS in {SOAK_RUNS * options.seconds} s with a stuck processor"
                measured = f"{growth:+.1%} ({rss_mb[0]:.0f} to {rss_mb[-1]:.0f} MB)"
                verdicts.append(Verdict(target, f"under {FLAT:.0%}", measured, growth < FLAT))
    sections = {"Targets": verdict_table(verdicts)} | sections | {"Method": METHOD}
    write_results(options.output / "payloads", sections, setup, failures, figures)
    return failures


if __name__ == "__main__":
    run_command(main)
