"""What `edge bench` found. `--json` prints this, so its names are offered for ever."""

from typing import Any, Literal

from msgspec import Struct

from edge.tools.tune.load import Point
from edge.tools.tune.search import Trial

NoteKind = Literal[
    "target_missed",
    "errors",
    "generator_limited",
    "few_replies",
    "unsteady",
    "batching_off",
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
