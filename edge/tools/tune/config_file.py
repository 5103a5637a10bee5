"""Writes out the model's own `model-config.yaml` with the recommended changes in it."""

import re
from pathlib import Path

import yaml

from edge.core.errors import LoadError
from edge.repository import folders
from edge.repository.config.yaml_file import read_mapping, read_yaml_text
from edge.repository.sources import archive, hub
from edge.tools.tune.server import Changes, Subject


def recommended_text(subject: Subject, changes: Changes) -> str:
    """Comments and order are kept, unless the file is laid out so that single lines cannot be replaced."""
    file = _own_file(subject)
    text, values = (read_yaml_text(file, file.name), read_mapping(file, file.name)) if file else ("", {})
    wanted = {key: value for key, value in (values | dict(changes)).items() if key not in changes or value is not None}
    text += "\n" if text and not text.endswith("\n") else ""
    for key, value in changes.items():
        if value is None:
            text = re.sub(rf"(?m)^{key} *:.*\n(?:[ \t-].*\n)*", "", text)
        else:
            text, found = re.subn(rf"(?m)^{key} *:[ \t]*[^\s#]+", f"{key}: {value}", text)
            text += "" if found else f"{key}: {value}\n"
    edited = Path(subject.scratch, "edited.yaml")
    edited.write_text(text, encoding="utf-8")
    try:
        if read_mapping(edited, edited.name) == wanted:
            return text
    except LoadError:
        pass
    return yaml.safe_dump(wanted, sort_keys=False, allow_unicode=True)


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
