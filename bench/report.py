"""Turns the comparison's runs into tables, verdicts on the targets, and a chart."""

import json
from pathlib import Path

import msgspec

from bench.chart import Bar, draw
from bench.figures import RUN_COLUMNS, Run, Verdict, median_rate, run_cells, table, verdict_table, write_results
from bench.sweep import Trial
from bench.workloads import WORKLOADS

#: Workload, the server compared with, and the least ratio of Edge's median rate to its. The goals are set against
#: Triton's native backend; those against its slower Python backend are raised to match.
TARGETS = (
    ("small-1", "triton-native", 1.0),
    ("small-1", "triton-python", 2.0),
    ("small-64", "triton-native", 2.0),
    ("small-64", "triton-python", 4.4),
    ("small-64", "empty-asgi", 2.0),
    ("wide", "triton-native", 1.3),
    ("wide", "triton-python", 2.1),
    ("wide", "bare", 0.85),
    ("wide", "bare", 0.9),
    ("image-binary", "triton-native", 1.5),
    ("image-binary", "triton-python", 2.4),
    ("image-json", "triton-native", 1.5),
    ("image-json", "triton-python", 1.7),
    ("minilm", "triton-native", 1.4),
    ("minilm", "triton-python", 1.8),
)

METHOD = """Each figure is a median, with the lowest and the highest round. Every server has one worker on one thread,
and its answers were checked against ONNX Runtime first. Each run has a fresh server, but for TorchServe, which is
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
    """The targets are for Edge as it comes, and with padding where lengths are mixed."""
    found = {(series.workload, series.server): series for series in results}
    verdicts = []
    for workload, rival_name, goal in TARGETS:
        for name in ("edge", "edge-padding"):
            if (edge := found.get((workload, name))) and (rival := found.get((workload, rival_name))):
                ratio = median_rate(edge.runs) / median_rate(rival.runs)
                measured = f"{ratio:.2f}x"
                if name == "edge" and (plain := found.get((workload, "edge-no-express"))):
                    measured += f" (express lane off: {median_rate(plain.runs) / median_rate(rival.runs):.2f}x)"
                target = f"{WORKLOADS[workload].title}: {edge.label} against {rival.label}"
                verdicts.append(Verdict(target, f"{goal}x", measured, ratio >= goal))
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
