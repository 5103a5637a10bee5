"""What `edge bench` found, and its parts as short text. `--json` prints a `Result`, so its names must not change."""

from typing import Any, Literal

from msgspec import Struct

from edge.tools.tune.load import Point
from edge.tools.tune.search import Trial
from edge.tools.tune.server import Changes

NoteKind = Literal[
    "target_missed",
    "errors",
    "generator_limited",
    "few_replies",
    "unsteady",
    "batching_off",
    "first_steps",
    "not_loaded",
    "out_of_time",
]


class Note(Struct, frozen=True):
    kind: NoteKind
    text: str


class Recommendation(Struct, frozen=True, kw_only=True):
    #: Empty when the model's own settings stay. None removes a key.
    changes: dict[str, Any]
    model_config_yaml: str
    #: Where that file belongs, if there is such a place.
    path: str | None
    meets_target: bool
    #: The highest of the fixed rates that met the target with no growing queue.
    held_per_s: float | None


class Result(Struct, frozen=True, kw_only=True):
    format: int = 1
    model: str
    version: str
    device: str
    cores: int
    inputs: list[str]
    target_p99_ms: float
    budget_s: float
    elapsed_s: float
    #: Both under the recommended settings.
    closed_loop: list[Point]
    fixed_rate: list[Point]
    #: In the order in which they ran. The first has the model's own settings.
    trials: list[Trial]
    recommendation: Recommendation
    notes: list[Note]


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
