"""Puts one model's files and configs together into specifications."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from edge.core.errors import LoadError, quoted
from edge.core.spec import ModelSpec
from edge.repository import folders
from edge.repository.config.op_libraries import EXTENSIONS, library_paths, refuse_absolute
from edge.repository.config.settings import Layer, combine, ensemble_problem, unbatched_reason, with_state, yaml_layer
from edge.repository.sources import archive, stamps
from edge.repository.sources.tasks import task_of

if TYPE_CHECKING:
    from edge.repository.config.triton_config import TritonConfig

_ALMOST_CONFIG = re.compile(
    r"(model[-_ .]?config( ?\(\d+\))?\.(ya?ml|json)|config( ?\(\d+\))?\.pb(txt|text))(\.(txt|ya?ml|pbtxt))?",
    re.IGNORECASE,
)
_ALMOST_WARMUP = re.compile(r"warm[-_ .]?up( ?\(\d+\))?\.(jsonc?|ya?ml|txt)(\.(txt|json))?", re.IGNORECASE)
_WARMUP_FILE = "warmup.json"
# A handler does without these, and then answers differently.
_HANDLER_FILES = (
    "config.json", "preprocessor_config.json", "index_to_name.json", "tokenizer_config.json", "modules.json",
    "sentence_bert_config.json",
)  # fmt: skip


class SomeVersionsUnreadable(LoadError):
    """Says the first fault of a folder, and holds the versions that could be read all the same."""

    def __init__(self, specs: list[ModelSpec], problems: dict[str, str]) -> None:
        super().__init__(next(iter(problems.values())))
        self.specs, self.problems = specs, problems


def read_folder(
    name: str,
    root: Path,
    config_json: str | None,
    *,
    only: str = "",
    among: Collection[str] = (),
    saved_default: str = "",
) -> list[ModelSpec]:
    """The versions that the model's policy selects, or else `only` that one."""
    triton = _triton_config(name, root, config_json, is_implied=folders.holds_python_model(root))
    versions = folders.version_folders(root, triton_rules=(root / folders.TRITON_FILE).exists())
    versions = {version: folder for version, folder in versions.items() if version in among} or versions
    if only:
        versions = {only: root / only}
    selected = triton.select_versions(list(versions)) if triton and not only else list(versions)
    specs, problems = [], {}
    for version in selected:
        try:
            specs.append(_read_version(name, version, versions[version], root, triton))
        except LoadError as error:
            problems[version] = str(error)
        except OSError as error:
            problems[version] = cannot_read(error, versions[version])
    for spec in () if only or among or saved_default in selected else specs:
        # Or a slip of the pen would give all traffic to the newest.
        if spec.settings.default_version not in (None, *selected):
            policy = "; see version_policy" if spec.settings.default_version in versions else ""
            wanted = quoted(spec.settings.default_version)
            raise LoadError(f"defaultVersion is {wanted}, but the model serves only {', '.join(selected)}{policy}")
    if not problems:
        return specs
    has_default = saved_default in selected or any(spec.settings.default_version for spec in specs)
    keys = ("traffic", "shadow") if saved_default in selected else ("defaultVersion", "traffic", "shadow")
    if not specs or any(_may_steer_traffic(versions[version], root, has_default, keys) for version in problems):
        raise LoadError(next(iter(problems.values())))
    raise SomeVersionsUnreadable(specs, problems)


def _may_steer_traffic(folder: Path, root: Path, has_default: bool, keys: Collection[str]) -> bool:
    """Whether a version's own config may decide which version answers, so that none can without it."""
    try:
        layers = [] if folder == root else _yaml_layers([folder], root)
    except (LoadError, OSError):
        return not has_default
    return any(key in layer.values for layer in layers for key in keys)


def cannot_read(error: OSError, place: str | Path) -> str:
    return f"cannot read {quoted(Path(error.filename or place).name)}: {error.strerror}"


def _read_version(name: str, version: str, folder: Path, root: Path, triton: TritonConfig | None) -> ModelSpec:
    # Taken first, so that a file that changes while it is being read is read again.
    stamp = stamps.stamp_of(stamps.version_files(root, folder))
    if triton and triton.ensemble:
        graph, places = folder, list(dict.fromkeys([folder, root]))
    else:
        graph = _model_file(folder, root, triton)
        places = list(dict.fromkeys([graph.parent, folder, root]))
    spec = ModelSpec(name=name, version=version, path=str(graph), folders=tuple(map(str, places)), stamp=stamp)
    return _configure(spec, triton, _yaml_layers(places, root))


def read_graph(name: str, graph: Path, config_json: str | None, *, trusted: bool) -> ModelSpec:
    places = stamps.sidecar_folders(graph)
    stamp = stamps.stamp_of(file for file in stamps.companions(graph) if file.name not in folders.CONFIG_FILES)
    folders.check_graph(graph, quoted(graph.name))
    triton = _triton_config(name, places[-1], config_json) if trusted or config_json is not None else None
    spec = ModelSpec(name=name, version="1", path=str(graph), folders=tuple(map(str, places)), stamp=stamp)
    if triton and not trusted and set(triton.layer.values.get("customOps", ())) - {EXTENSIONS}:
        raise LoadError(f"{triton.layer.label}: a model from the hub may use no operator library but {EXTENSIONS}")
    return _configure(spec, triton, _yaml_layers(places, places[-1]) if trusted else [])


def read_archived(name: str, root: Path, config_json: str | None) -> ModelSpec:
    stamp = stamps.stamp_of([root])
    manifest = archive.read_manifest(root)
    if manifest.serialized_file and not folders.is_graph(Path(manifest.serialized_file)):
        raise LoadError(folders.export_advice(quoted(manifest.serialized_file)))
    graph = folders.find_graph(root, root, manifest.serialized_file or "")
    places = list(dict.fromkeys([graph.parent, root]))
    layers = [_manifest_layer(manifest, root)]
    if manifest.config_file:
        layers.append(yaml_layer(root / manifest.config_file, quoted(manifest.config_file), archived=True))
    else:
        layers += _yaml_layers([root], root, archived=True)
    spec = ModelSpec(
        name=name, version=manifest.model_version, path=str(graph), folders=tuple(map(str, places)), stamp=stamp
    )
    triton = _triton_config(name, root, config_json)
    for layer in [*layers, triton.layer] if triton else layers:
        if isinstance(names := layer.values.get("customOps"), list):
            refuse_absolute(names, f"{layer.label}: an archive")
    return _configure(spec, triton, layers)


def _model_file(folder: Path, root: Path, triton: TritonConfig | None) -> Path:
    if triton and triton.is_python:
        return folders.find_python_file(folder, root, triton.file_name)
    return folders.find_graph(folder, root, triton.file_name if triton else "")


def _manifest_layer(manifest: archive.Manifest, root: Path) -> Layer:
    # The archiver takes `file.py:function` and a module's bare name too.
    handler = (manifest.handler or "").partition(":")[0]
    if (root / f"{handler}.py").is_file():
        handler += ".py"
    warnings = []
    if manifest.requirements_file:
        warnings.append(f"{quoted(manifest.requirements_file)} is not installed; install what the handler needs")
    values = {} if handler in ("", "base_handler") else {"handler": handler}
    return Layer(folders.MANIFEST_FILE, values, tuple(warnings))


def _yaml_layers(places: Sequence[Path], root: Path, *, archived: bool = False) -> list[Layer]:
    """The model's settings and then the version's own, which win."""
    layers = []
    for place in reversed(places):
        files = [entry for entry in folders.entries(place) if entry.name in folders.YAML_FILES]
        if len(files) > 1:
            raise LoadError(f"there are both {' and '.join(str(file.relative_to(root)) for file in files)}; keep one")
        layers += [yaml_layer(file, str(file.relative_to(root)), archived=archived) for file in files]
    return layers


def _misnamed(places: Sequence[Path], root: Path) -> Iterator[str]:
    """Warnings about files that were surely meant to be read, but whose names keep them from it."""
    for entry in (entry for place in places for entry in folders.entries(place)):
        unread = f"{quoted(entry.relative_to(root))} is not read"
        plain_name = entry.name.lower().removesuffix(".txt").replace(".json.json", ".json")
        is_config = entry.name in folders.YAML_FILES or entry == root / folders.TRITON_FILE
        if entry.name == _WARMUP_FILE:
            if not entry.is_file():
                raise LoadError(f"{quoted(entry.relative_to(root))} is not a file, or is a broken link")
        elif _ALMOST_WARMUP.fullmatch(entry.name):
            yield f"{unread}, so any known answers in it go unchecked; name it {_WARMUP_FILE}"
        elif plain_name in _HANDLER_FILES and plain_name != entry.name:
            yield f"{unread}; name it {plain_name}"
        elif _ALMOST_CONFIG.fullmatch(entry.name) and not is_config:
            yield f"{unread}; settings belong in the model's {folders.YAML_FILES[0]} or {folders.TRITON_FILE}"


def _triton_config(name: str, root: Path, config_json: str | None, *, is_implied: bool = False) -> TritonConfig | None:
    file = root / folders.TRITON_FILE
    if config_json is None and not (file.exists() or file.is_symlink() or is_implied):
        return None
    # protobuf and tritonclient are slow to import.
    from edge.repository.config import triton_config

    return triton_config.read(name, root, config_json)


def _size_bytes(graph: Path) -> int:
    """Only a worker can read which weight files a graph names, but exporters call them after it."""
    size_bytes = 0
    for suffix in ("", ".data", "_data"):
        with contextlib.suppress(OSError):
            size_bytes += graph.with_name(graph.name + suffix).stat().st_size
    return size_bytes


def _configure(spec: ModelSpec, triton: TritonConfig | None, layers: list[Layer]) -> ModelSpec:
    if triton and triton.is_python and folders.is_graph(Path(spec.path)):
        raise LoadError(
            f"{triton.layer.label}: a Python model is served from its folder, and not from a graph or archive"
        )
    if triton and triton.is_override and any(key in layer.values for layer in layers for key in ("state", "batchAxis")):
        triton = triton.leaving_batching_open()
    if triton:
        layers = [*layers, triton.layer] if triton.is_override else [triton.layer, *layers]
    for layer in layers if triton and triton.ensemble else ():
        if problem := ensemble_problem(layer.values):
            raise LoadError(f"{layer.label}: {problem}")
    settings = combine(layers, spec.folders)
    places = [Path(folder) for folder in spec.folders]
    warnings = (*(text for layer in layers for text in layer.warnings), *_misnamed(places, places[-1]))
    spec = structs.replace(spec, settings=settings, warnings=warnings, unbatched_reason=unbatched_reason(layers))
    spec = structs.replace(spec, size_bytes=_size_bytes(Path(spec.path)))
    if libraries := library_paths(settings.custom_ops, spec.folders):
        # They may lie outside all that the stamp covers.
        spec = structs.replace(spec, op_libraries=libraries, stamp=spec.stamp + stamps.stamp_of(map(Path, libraries)))
    spec = with_state(triton.describe(spec) if triton else spec)
    return structs.replace(spec, task=task_of(spec))
