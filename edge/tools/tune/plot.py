"""Draws p99 latency against throughput, in characters and as SVG."""

import math
from html import escape

from edge.tools.tune.load import Point
from edge.tools.tune.result import Result, describe_changes, describe_point, number

_COLUMNS, _ROWS = 60, 14
_WIDTH, _HEIGHT = 760, 470
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 724, 92, 410
_CLOSED_COLOUR, _FIXED_COLOUR, _TARGET_COLOUR = "#1f6fb5", "#d9730d", "#b3261e"


class _Axes:
    """Throughput is linear from 0, and latency logarithmic. Positions run from 0 to 1."""

    def __init__(self, result: Result) -> None:
        points = _drawable([*result.closed_loop, *result.fixed_rate])
        times_ms = [result.target_p99_ms, *(point.p99_ms or 0 for point in points)]
        low, high = min(times_ms), max(times_ms)
        ladder = _round_numbers(low / 10, high * 10)
        self._low, self._high = max(each for each in ladder if each < low), min(each for each in ladder if each > high)
        ticks = [each for each in ladder if self._low <= each <= self._high]
        self.y_ticks = ticks if len(ticks) <= 10 else [each for each in ticks if f"{each:e}".startswith("1")]
        fastest = max((point.replies_per_s for point in points), default=0) or 1
        step = min(each for each in _round_numbers(fastest / 100, fastest) if each * 6 >= fastest)
        self.x_ticks = [index * step for index in range(math.ceil(fastest / step) + 1)]

    def x(self, rate: float) -> float:
        return rate / self.x_ticks[-1]

    def y(self, time_ms: float | None) -> float:
        return math.log((time_ms or self._low) / self._low) / math.log(self._high / self._low)


def _round_numbers(low: float, high: float) -> list[float]:
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    return [float(f"{digit}e{exponent}") for exponent in exponents for digit in (1, 2, 5)]


def _drawable(points: list[Point]) -> list[Point]:
    return [point for point in points if point.p99_ms]


def as_text(result: Result) -> str:
    axes = _Axes(result)

    def row_of(time_ms: float | None) -> int:
        return round((1 - axes.y(time_ms)) * (_ROWS - 1))

    grid = [[" "] * (_COLUMNS + 1) for _ in range(_ROWS)]
    grid[row_of(result.target_p99_ms)] = ["."] * (_COLUMNS + 1)
    for mark, points in (("o", result.closed_loop), ("x", result.fixed_rate)):
        for point in _drawable(points):
            row, column = grid[row_of(point.p99_ms)], round(axes.x(point.replies_per_s) * _COLUMNS)
            row[column] = mark if row[column] in (" ", ".", mark) else "#"
    labels = {row_of(tick): number(tick) for tick in (*axes.y_ticks, result.target_p99_ms)}
    lines = [f"{'p99, ms':>9}   o closed loop   x fixed rate   # both   ... target"]
    lines += [f"{labels.get(index, ''):>9} |{''.join(row)}".rstrip() for index, row in enumerate(grid)]
    ruler, scale = ["-"] * (_COLUMNS + 1), ""
    for tick in axes.x_ticks:
        ruler[column := round(axes.x(tick) * _COLUMNS)] = "+"
        scale = scale.ljust(11 + column - len(number(tick)) // 2) + number(tick)
    return "\n".join([*lines, f"{'':>10} {''.join(ruler)}", scale, f"{'replies/s':>{11 + _COLUMNS // 2 + 5}}"])


def as_svg(result: Result) -> str:
    axes = _Axes(result)

    def x(rate: float) -> float:
        return round(_LEFT + axes.x(rate) * (_RIGHT - _LEFT), 1)

    def y(time_ms: float | None) -> float:
        return round(_BOTTOM - axes.y(time_ms) * (_BOTTOM - _TOP), 1)

    title = f"{result.model}: p99 latency against throughput"
    settings = describe_changes(result.recommendation.changes)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" '
        f'height="{_HEIGHT}" font-family="sans-serif" font-size="12" fill="#333" role="img">',
        f'<title>{escape(title)}</title><rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>',
        _text(_LEFT, 26, title, 'font-size="16" font-weight="bold"'),
        _text(_LEFT, 46, f"On {result.device} with {result.cores} cores; {settings}", 'fill="#666"'),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 16, "Replies per second", 'text-anchor="middle"'),
        _text(-(_TOP + _BOTTOM) / 2, 20, "p99, ms (log scale)", 'text-anchor="middle" transform="rotate(-90)"'),
    ]
    for tick in axes.x_ticks:
        parts.append(f'<path d="M{x(tick)} {_TOP}V{_BOTTOM}" stroke="#e4e4e4"/>')
        parts.append(_text(x(tick), _BOTTOM + 18, number(tick), 'text-anchor="middle"'))
    for tick in axes.y_ticks:
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#e4e4e4"/>')
        parts.append(_text(_LEFT - 8, y(tick) + 4, number(tick), 'text-anchor="end"'))
    level = y(result.target_p99_ms)
    parts.append(f'<path d="M{_LEFT} {level}H{_RIGHT}" stroke="{_TARGET_COLOUR}" stroke-dasharray="6 4"/>')
    parts.append(_text(_LEFT + 6, level - 6, f"target, {result.target_p99_ms:g} ms", f'fill="{_TARGET_COLOUR}"'))
    for left, name, colour, dashes, points in (
        (_LEFT, "Closed loop, by connections", _CLOSED_COLOUR, "none", result.closed_loop),
        (_LEFT + 220, "Fixed rate", _FIXED_COLOUR, "2 3", result.fixed_rate),
    ):
        stroke = f'stroke="{colour}" stroke-width="2"'
        line = f'fill="none" {stroke} stroke-dasharray="{dashes}"'
        corners = " ".join(f"{x(point.replies_per_s)},{y(point.p99_ms)}" for point in _drawable(points))
        parts += [f'<path d="M{left} 70h22" {line}/>', _text(left + 28, 74, name)]
        parts.append(f'<polyline points="{corners}" {line}/>')
        for point in _drawable(points):
            across, down = x(point.replies_per_s), y(point.p99_ms)
            fill = "#fff" if point.errors or point.generator_limited else colour
            parts.append(f'<circle cx="{across}" cy="{down}" r="4" fill="{fill}" {stroke}>')
            parts.append(f"<title>{escape(describe_point(point))}</title></circle>")
            if point.connections:
                parts.append(_text(across + 6, down + 14, str(point.connections), f'fill="{colour}" font-size="11"'))
    parts.append(f'<circle cx="{_LEFT + 350}" cy="70" r="4" fill="#fff" stroke="#666" stroke-width="2"/>')
    parts.append(_text(_LEFT + 362, 74, "Errors, or the load generator was the limit"))
    return "\n".join([*parts, "</svg>", ""])


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}</text>'
