"""The figures of one run, their summary over rounds, and how results are written down."""

import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec


class Run(msgspec.Struct, frozen=True, kw_only=True):
    #: Answers a second.
    rate: float
    p50_ms: float
    p99_ms: float
    #: User and system time of all the server's processes, for one request.
    cpu_us: float
    #: Of all the server's processes, as the load ends.
    pss_mb: float
    #: From starting the command to its first answer.
    ready_s: float | None = None


class Verdict(msgspec.Struct, frozen=True):
    target: str
    goal: str
    measured: str
    #: None where a figure is only reported, or is too uncertain to judge.
    met: bool | None


def number(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if abs(value) >= 0.001 else "0"


def spread(values: Sequence[float]) -> str:
    """The median, then the lowest and the highest."""
    middle = number(statistics.median(values))
    return middle if len(values) == 1 else f"{middle} ({number(min(values))} to {number(max(values))})"


def median_interval(values: list[float]) -> tuple[float, float] | None:
    """Holds the true median 95% of the time, whatever the distribution: the sign test, inverted."""
    ordered, count = sorted(values), len(values)
    interval, tail = None, 0.0
    for rank in range(count // 2):
        tail += math.comb(count, rank) / 2**count
        if 2 * tail > 0.05:
            break
        interval = ordered[rank], ordered[-1 - rank]
    return interval


def loss_verdict(target: str, losses: list[float], most: float | None = None) -> Verdict:
    """Of a loss in each round, against a goal if there is one. Nothing is judged while the interval holds the goal."""
    interval, middle = median_interval(losses), statistics.median(losses)
    measured = f"loses {middle:.1%}" + (f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else "")
    if most is None:
        return Verdict(target, "", measured, None)
    is_clear = interval is not None and not interval[0] <= most <= interval[1]
    return Verdict(target, f"under {most:.0%}", measured, middle < most if is_clear else None)


def median_rate(runs: Iterable[Run]) -> float:
    return statistics.median(run.rate for run in runs)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


RUN_COLUMNS = ("Requests/s", "p50, ms", "p99, ms", "CPU a request, µs", "PSS, MB", "Ready, s")


def run_cells(runs: Sequence[Run]) -> list[str]:
    columns = zip(*(msgspec.structs.astuple(run) for run in runs), strict=True)
    return ["" if None in column else spread(column) for column in columns]


def verdict_table(verdicts: Iterable[Verdict]) -> str:
    words = {True: "met", False: "**missed**", None: ""}
    return table(("Target", "Goal", "Measured", ""), ((v.target, v.goal, v.measured, words[v.met]) for v in verdicts))


def write_results(
    stem: Path, sections: dict[str, str], setup: dict[str, str], failures: list[str], figures: object
) -> None:
    """Writes STEM.json and STEM.md, and prints the latter."""
    if failures:
        sections = {"Invalid runs": "\n".join(f"- {line.splitlines()[0]}" for line in failures)} | sections
    sections = sections | {"Setup": table(("", ""), setup.items())}
    page = "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items()) + "\n"
    document = msgspec.json.encode({"format": 1, "setup": setup, "failures": failures, "figures": figures})
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".json").write_bytes(msgspec.json.format(document))
    stem.with_suffix(".md").write_text(page)
    print(f"{page}\nWritten to {stem}.*")
