"""Turns the comparison's runs into tables, verdicts on the targets, and a chart."""

import json
import statistics
from pathlib import Path

import msgspec

from bench.chart import Bar, draw
from bench.figures import RUN_COLUMNS, Run, Verdict, median_rate, run_cells, spread, table, verdict_table, write_results
from bench.sweep import Trial
from bench.workloads import WORKLOADS

#: By workload, the least ratio of Edge's median rate to that of Triton's native backend. The second figure is the
#: same goal as a ratio to commit 04d8568, for `--against`, from one run of that commit beside the native backend.
GOALS = {
    "small-1": (1.1, 1.65),
    "small-64": (2.0, 2.2),
    "wide": (1.3, 1.05),
    "image-binary": (1.6, 1.85),
    "image-json": (2.0, 1.25),
    "minilm": (2.2, 1.1),
    "grpc-small": (2.0, 10.0),
    "grpc-image": (1.5, 3.7),
}

METHOD = """Each figure is a median, with the lowest and the highest round. Every server has one worker on one thread,
but for the row with no settings, and its answers were checked against ONNX Runtime first.
Each run has a fresh server, but for TorchServe, which is
started once a workload so that Java stays warm. CPU and PSS cover all of a server's processes. Ready is the time from
its command to its first answer. The bare loop's latencies are those of a whole batch. TorchServe and mosec get the same
bodies as the others and decode them with msgspec; their handlers run mixed lengths one length at a time, unpadded."""


class Series(msgspec.Struct, frozen=True):
    workload: str
    server: str
    label: str
    #: The first is the one that was used.
    trials: list[Trial] = []
    runs: list[Run] = []


def judge(results: list[Series]) -> list[Verdict]:
    """Edge against each other server: the median, lowest and highest of the ratios within a round."""
    ours = {series.workload: series for series in results if series.server == "edge"}
    verdicts = []
    for rival in results:
        if (edge := ours.get(rival.workload)) and not rival.server.startswith("edge"):
            ratios = [this.rate / that.rate for this, that in zip(edge.runs, rival.runs, strict=True)]
            goal = dict(zip(("triton-native", "other"), GOALS.get(rival.workload, ()), strict=False)).get(rival.server)
            target = f"{WORKLOADS[rival.workload].title}: against {rival.label}"
            met = None if goal is None else statistics.median(ratios) >= goal
            verdicts.append(Verdict(target, f"{goal}x" if goal else "", spread(ratios), met))
    return verdicts


def write_comparison(stem: Path, results: list[Series], setup: dict[str, str], failures: list[str]) -> None:
    verdicts = judge(results)
    sections = {"Targets": verdict_table(verdicts)} if verdicts else {}
    panels = {}
    for workload in WORKLOADS.values():
        if rows := [series for series in results if series.workload == workload.name]:
            cells = ([series.label, *run_cells(series.runs)] for series in rows)
            sections[workload.title] = table(("Server", *RUN_COLUMNS), cells)
            panels[workload.title] = [_bar(series) for series in rows]
    chosen = [
        (series.workload, series.label, f"`{json.dumps(series.trials[0].settings)}`", str(len(series.trials)))
        for series in results
        if series.trials and series.trials[0].settings
    ]
    if chosen:
        sections["Batching settings"] = table(("Workload", "Server", "Used", "Fastest of"), chosen)
    write_results(stem, sections | {"Method": METHOD}, setup, failures, {"targets": verdicts, "series": results})
    stem.with_suffix(".svg").write_text(draw(panels, f"{setup['processor']}; cores: {setup['cores']}"))


def _bar(series: Series) -> Bar:
    rates = [run.rate for run in series.runs]
    kind = (
        "limit" if series.server in ("bare", "empty-asgi") else "edge" if series.server.startswith("edge") else "peer"
    )
    return Bar(series.label, kind, median_rate(series.runs), min(rates), max(rates))
