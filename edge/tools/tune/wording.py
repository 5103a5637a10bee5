"""Settings and figures as short text."""

from edge.tools.tune.load import Point
from edge.tools.tune.server import Changes


def number(value: float | None) -> str:
    """About three digits, since no more can be trusted."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def describe_changes(changes: Changes) -> str:
    pairs = (f"no {key}" if value is None else f"{key}: {value}" for key, value in changes.items())
    return ", ".join(pairs) or "its own settings"


def describe_load(point: Point) -> str:
    if point.connections is None:
        return f"{number(point.offered_per_s)}/s offered"
    return f"{point.connections} connection{'s' * (point.connections > 1)}"


def describe_point(point: Point) -> str:
    errors = f", {sum(point.errors.values())} errors" if point.errors else ""
    return f"{describe_load(point)}: {number(point.replies_per_s)} replies/s, p99 {number(point.p99_ms)} ms{errors}"
