"""Draws requests a second as an SVG of bars, one panel for each workload."""

from html import escape

import msgspec

from bench.figures import number

COLOURS = {"edge": "#1f6feb", "peer": "#8c959f", "limit": "#d8dee4"}
WIDTH, LEFT, BARS_WIDTH, ROW = 820, 290, 440, 20


class Bar(msgspec.Struct, frozen=True):
    label: str
    #: A key of `COLOURS`.
    kind: str
    median: float
    low: float
    high: float


def draw(panels: dict[str, list[Bar]], footnote: str) -> str:
    shapes = [_text(16, 26, "Requests a second: median, with the lowest and highest round", 'font-size="16"')]
    y = 36
    for title, bars in panels.items():
        y += 26
        shapes.append(_text(16, y, title, 'font-weight="bold"'))
        # A bare loop can be a hundred times faster than any server, and would flatten them all.
        served = max((bar.high for bar in bars if bar.kind != "limit"), default=float("inf"))
        full_scale = min(max(bar.high for bar in bars), 1.5 * served)
        for bar in bars:
            y += ROW
            shapes += _row(bar, y, BARS_WIDTH / full_scale)
    y += 32
    shapes.append(_text(16, y, f"{footnote}. A broken bar runs off the scale.", 'fill="#57606a" font-size="11"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 14}" width="{WIDTH}" height="{y + 14}" '
        'font-family="sans-serif" font-size="12" fill="#1f2328">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def _row(bar: Bar, y: int, scale: float) -> list[str]:
    median, low, high = (LEFT + min(rate * scale, BARS_WIDTH) for rate in (bar.median, bar.low, bar.high))
    shapes = [
        _text(LEFT - 8, y, bar.label, 'text-anchor="end"'),
        f'<rect x="{LEFT}" y="{y - 12}" width="{median - LEFT:.1f}" height="15" fill="{COLOURS[bar.kind]}"/>',
        f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="#1f2328"/>',
        _text(high + 6, y, number(bar.median)),
    ]
    if bar.median * scale > BARS_WIDTH + 0.5:
        shapes.append(f'<path d="M{median - 24:.1f} {y + 4}l6 -17" stroke="white" stroke-width="5"/>')
    return shapes


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'
