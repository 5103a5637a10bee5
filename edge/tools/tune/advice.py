"""What `edge bench` advises besides its figures: how far to trust them, and the config file to write."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from edge.repository import folders
from edge.repository.config.yaml_file import read_mapping
from edge.repository.sources import archive, hub
from edge.tools.tune.load import Point
from edge.tools.tune.result import Note, Recommendation
from edge.tools.tune.search import Trial, best_of, highest_held
from edge.tools.tune.server import Changes, Subject

_REPLIES_FOR_P99 = 100
_UNSTEADY = 1.3


def caveats(
    curve: Sequence[Point], scheduled: Sequence[Point], trials: Sequence[Trial], errors: Counter[str], target_ms: float
) -> Iterator[Note]:
    best = best_of(curve, target_ms)
    if not any(point.meets(target_ms) for point in (*curve, *scheduled)):
        nearest = best_of([*curve, *scheduled], target_ms)
        detail = "every level had errors" if nearest.errors else f"the nearest was {nearest.p99_ms:g} ms"
        how = " reliably" * any(trial.best.meets(target_ms) for trial in trials if trial.best)
        yield Note("target_missed", f"No setting was found to meet a p99 of {target_ms:g} ms{how}: {detail}.")
    elif not highest_held(curve, scheduled, target_ms):
        yield Note("target_missed", "The target was met in a closed loop, but held at none of the fixed rates.")
    if errors:
        counts = ", ".join(f"{count} x {status}" for status, count in errors.most_common())
        yield Note("errors", f"Some replies were errors ({counts}). A level with errors never meets the target.")
    if any(point.generator_limited for point in (*curve, *scheduled)):
        text = "The load generator was the limit at the levels marked so. There the server can do better than is shown"
        unseen = ", and better settings may have gone unnoticed" * best.generator_limited
        yield Note("generator_limited", f"{text}{unseen}.")
    if 0 < best.replies < _REPLIES_FOR_P99:
        text = f"The best level had only {best.replies} replies, so its p99 is the slowest one; raise --budget-secs."
        yield Note("few_replies", text)
    runs = [(trial.changes, trial.best.replies_per_s) for trial in trials if trial.best and trial.best.meets(target_ms)]
    ratio = max((one / other for changes, one in runs for same, other in runs if same == changes), default=1)
    if ratio > _UNSTEADY:
        yield Note("unsteady", f"Runs with the same settings differed by {ratio:.1f} times. Is the machine busy?")


def recommend(
    subject: Subject, changes: Changes, curve: Sequence[Point], scheduled: Sequence[Point], target_ms: float
) -> Recommendation:
    return Recommendation(
        changes=dict(changes),
        model_config_yaml=recommended_text(subject, changes),
        path=destination(subject),
        meets_target=any(point.meets(target_ms) for point in (*curve, *scheduled)),
        held_per_s=highest_held(curve, scheduled, target_ms),
    )


def recommended_text(subject: Subject, changes: Changes) -> str:
    """The values of the model's own `model-config.yaml`, with these changes. Empty if that leaves none."""
    values = read_mapping(file, file.name) if (file := _own_file(subject)) else {}
    wanted = {key: value for key, value in (values | dict(changes)).items() if key not in changes or value is not None}
    return yaml.safe_dump(wanted, sort_keys=False, allow_unicode=True) if wanted else ""


def destination(subject: Subject) -> str | None:
    """Where the file belongs. None for a model in an archive or on the hub, or with no folder of its own."""
    root = Path(subject.spec.folders[-1])
    if subject.path.startswith(hub.SCHEME) or root.is_relative_to(subject.scratch):
        return None
    if file := _own_file(subject):
        return str(file)
    # A config file there would also apply to its neighbours, or make one model of their repository.
    neighbours = [entry for entry in folders.entries(root) if folders.is_graph(entry)]
    shared = not folders.is_one_model(root) or (len(neighbours) > 1 and root / folders.GRAPH_FILE not in neighbours)
    return None if shared else str(root / folders.YAML_FILES[0])


def _own_file(subject: Subject) -> Path | None:
    """The one that wins: a version's before the model's."""
    if subject.path.startswith(hub.SCHEME):
        return None
    places = [Path(folder) for folder in subject.spec.folders]
    if (places[-1] / folders.MANIFEST_FILE).exists():
        if named := archive.read_manifest(places[-1]).config_file:
            return places[-1] / named
        places = places[-1:]
    return next((file for place in places for name in folders.YAML_FILES if (file := place / name).is_file()), None)
