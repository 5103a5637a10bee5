"""Draws requests a second as an SVG of bars, one panel for each workload."""

import io
from typing import Any

import msgspec

from bench.figures import number

COLOURS = {"edge": "#1f6feb", "peer": "#8c959f", "limit": "#d8dee4"}


class Bar(msgspec.Struct, frozen=True):
    label: str
    #: A key of `COLOURS`.
    kind: str
    median: float
    low: float
    high: float


def draw(panels: dict[str, list[Bar]], footnote: str) -> str:
    # Here, so that a run that draws nothing does not wait for it.
    from matplotlib import pyplot

    rows = [len(bars) + 1 for bars in panels.values()]
    # Text stays text, and the same figures give the same file.
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "edge", "font.size": 9}):
        figure = pyplot.Figure(figsize=(9, 1 + 0.24 * sum(rows)), layout="constrained")
        figure.suptitle("Requests a second: median, with the lowest and highest round")
        figure.supxlabel(f"{footnote}. A hatched bar runs off the scale.", size=8, wrap=True)
        grid = figure.subplots(len(rows), squeeze=False, height_ratios=rows)
        for axes, (title, bars) in zip(grid.flat, panels.items(), strict=True):
            _draw_panel(axes, title, bars)
        figure.savefig(svg := io.StringIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


def _draw_panel(axes: Any, title: str, bars: list[Bar]) -> None:
    # A bare loop can be a hundred times faster than any server, and would flatten them all.
    served = max((bar.high for bar in bars if bar.kind != "limit"), default=float("inf"))
    full_scale = min(max(bar.high for bar in bars), 1.5 * served)
    for row, bar in enumerate(bars):
        median, low, high = (min(rate, full_scale) for rate in (bar.median, bar.low, bar.high))
        axes.barh(row, median, color=COLOURS[bar.kind], hatch="//" * (bar.median > full_scale), edgecolor="white")
        axes.hlines(row, low, high, color="black", linewidth=1)
        axes.annotate(number(bar.median), (high, row), (4, 0), textcoords="offset points", va="center")
    axes.set_title(title, loc="left", size=9, weight="bold")
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
    axes.set(xlim=(0, 1.12 * full_scale), xticks=[], ylim=(len(bars) - 0.5, -0.5), frame_on=False)
