"""Finds the name of each class of a classifier."""

from msgspec import Struct

from edge.core.errors import LoadError
from edge.core.tensors import TensorSpec
from edge.runtime.tasks.sidecars import Sidecars

#: TorchServe's file may give a class several names, of which the last is shown.
_Table = dict[str, str | list[str]] | list[str]


class _Config(Struct, frozen=True):
    id2label: dict[str, str] | None = None
    label_names: _Table | None = None


def read_labels(files: Sidecars, output: TensorSpec, count: int) -> list[str] | None:
    """One label for each of `count` classes, or None if nothing names them. Raises LoadError if they do not fit."""
    source = "index_to_name.json"
    table: _Table | None = files.read_json(source, _Table)  # type: ignore[arg-type]
    if table is None:
        config = files.read_json("config.json", _Config) or _Config()
        source = f"{'label_names' if config.label_names else 'id2label'} of config.json"
        table = config.label_names or (None if config.id2label is None else dict(config.id2label))
    if table is None:
        return _declared_labels(output, count) if output.classes else None
    if isinstance(table, dict) and isinstance(names := table.get("object_type_names"), list):
        table = names
    if isinstance(table, list):
        table = {str(index): name for index, name in enumerate(table)}
    # Labels for 1000 classes on a model with a background class as well would all be off by one.
    missing = next((index for index in range(count) if not table.get(str(index))), None)
    if len(table) != count or missing is not None:
        gap = "" if missing is None else f" and none for class {missing}"
        raise LoadError(f"{source} has {len(table)} labels{gap}; expected one for each class from 0 to {count - 1}")
    entries = (table[str(index)] for index in range(count))
    return [entry if isinstance(entry, str) else entry[-1] for entry in entries]


def _declared_labels(output: TensorSpec, count: int) -> list[str]:
    """From `label_filename` or the graph. A blank line holds a class's place only where the count needs it to."""
    lines = [str(label).strip() for label in output.classes or ()]
    labels = [line for line in lines if line]
    if len(labels) == count:
        return labels
    if len(lines) < count or any(lines[count:]):
        raise LoadError(f"output {output.name!r} has {len(labels)} labels; expected one for each of {count} classes")
    return [line or str(index) for index, line in enumerate(lines[:count])]
