"""What a folder holds: whether it is a model, its versions, and each one's graph, an `.onnx` or `.ort` file."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import TypeVar

from edge.core.errors import LoadError, quoted

_P = TypeVar("_P", bound=PurePath)

GRAPH_FILE = "model.onnx"
#: The names that make a graph its folder's model, whatever lies beside it. The first wins.
GRAPH_FILES = (GRAPH_FILE, "model.ort")
PYTHON_FILE = "model.py"
MANIFEST_FILE = "MAR-INF/MANIFEST.json"
TRITON_FILE = "config.pbtxt"
YAML_FILES = ("model-config.yaml", "model-config.yml")
CONFIG_FILES = (TRITON_FILE, *YAML_FILES)
#: Beside an ONNX copy that lacks sentence-transformers' files, this folder holds those of the model that it copies.
BASE_MODEL_FOLDER = "edge_base_model"

# Files that belong to one model, and so show that the folder around them is not a repository.
_SIDECARS = (*CONFIG_FILES, "warmup.json", "config.json", "tokenizer.json", "index_to_name.json")
_CLUTTER = re.compile(
    r"[.#].*|~\$.*|.*(~|\.(pyc|swp|tmp|log|part|crdownload)|:Zone\.Identifier)"
    r"|.*\.(?i:old|bak|orig|backup)([-_.]?[0-9][-_.0-9]*)?"
    r"|__pycache__|__MACOSX|@eaDir|lost\+found|node_modules|venv|nohup\.out|Thumbs\.db|desktop\.ini",
    re.DOTALL,
)
_VERSION = re.compile(r"(0|[1-9][0-9]{0,17})(\.[0-9]{1,9}){0,3}")
_RUNTIME_OPTIMISED = ".with_runtime_opt"
_OTHER_FORMATS = (".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".pt2", ".plan", ".h5", ".keras", ".savedmodel")


def entries(folder: Path) -> list[Path]:
    """What a folder holds, by name, without hidden files, backups and the leavings of editors and tools."""
    return [folder / name for name in sorted(os.listdir(folder)) if not _CLUTTER.fullmatch(name)]


def visible_entries(folder: Path) -> list[Path]:
    """As `entries`, for a guess: what cannot be listed holds nothing."""
    try:
        return entries(folder)
    except OSError:
        return []


def find_file(name: str, folders: Iterable[str]) -> str | None:
    """Its path in the first of a version's folders that has it."""
    return next((path for folder in folders if os.path.isfile(path := os.path.join(folder, name))), None)


def is_graph(path: PurePath) -> bool:
    return path.suffix.lower() == ".onnx" or is_ort(path)


def is_ort(path: PurePath) -> bool:
    return path.suffix.lower() == ".ort"


def distinct_graphs(paths: Iterable[_P]) -> list[_P]:
    """The graphs among `paths`, without the other forms of one that ONNX Runtime's converter writes beside it."""
    graphs = [path for path in paths if is_graph(path)]
    present = set(graphs)

    def is_copy(path: _P) -> bool:
        stem = path.stem.removesuffix(_RUNTIME_OPTIMISED)
        return is_ort(path) and any(path.with_name(stem + end) in present - {path} for end in (".onnx", ".ort"))

    return [path for path in graphs if not is_copy(path)]


def candidate_graphs(paths: Iterable[_P]) -> list[_P]:
    """Those that could be one model's graph. `.ort` files count only where there is no `.onnx` file."""
    graphs = distinct_graphs(paths)
    return [path for path in graphs if not is_ort(path)] or graphs


def holds_graph(folder: Path) -> bool:
    return any(map(is_graph, visible_entries(folder)))


def holds_python_model(root: Path) -> bool:
    """Whether a model's version folders hold `model.py`, and no model file of another kind, which would come first."""
    files = [file for entry in visible_entries(root) if is_version(entry) for file in visible_entries(entry)]
    files += [file for file in visible_entries(root) if is_graph(file)]
    has_other = any(is_graph(file) or (file.stem == "model" and file.suffix in _OTHER_FORMATS) for file in files)
    return not has_other and any(file.name == PYTHON_FILE for file in files)


def is_version(path: Path) -> bool:
    return bool(_VERSION.fullmatch(path.name)) and os.path.isdir(path)


def is_meant_as_model(folder: Path) -> bool:
    """Whether a repository's subfolder is a model, sound or not, rather than a stray folder."""
    if not os.path.isdir(folder):
        return False
    if not os.access(folder, os.R_OK | os.X_OK) or os.path.exists(folder / MANIFEST_FILE):
        return True
    return any(
        is_graph(entry)
        or entry.name in CONFIG_FILES
        or holds_graph(entry)
        or (is_version(entry) and any(file.stem == "model" for file in visible_entries(entry)))
        for entry in visible_entries(folder)
    )


def is_one_model(folder: Path) -> bool:
    """Tells one model's folder from a repository."""
    if os.path.exists(folder / MANIFEST_FILE):
        return True
    inside = entries(folder)
    names = {entry.name for entry in inside}
    own = [entry for entry in inside if _is_part_of_model(entry)]
    other_models = any(entry.suffix == ".mar" or is_meant_as_model(entry) for entry in inside if entry not in own)
    if TRITON_FILE in names and any(map(is_version, inside)):
        return True
    if own:
        return not other_models or not names.isdisjoint(_SIDECARS)
    if any(map(is_graph, inside)):
        return not other_models and not names.isdisjoint(_SIDECARS)
    return not other_models and not names.isdisjoint(CONFIG_FILES)


def _is_part_of_model(entry: Path) -> bool:
    if entry.name in GRAPH_FILES:
        return True
    if entry.name != "onnx" and not is_version(entry):
        return False
    # A repository may have a model with such a name too, but that one has versions of its own.
    is_model = is_meant_as_model(entry) or (entry.name != "onnx" and os.path.isfile(entry / PYTHON_FILE))
    return is_model and not any(map(is_version, visible_entries(entry)))


def version_folders(folder: Path, *, triton_rules: bool) -> dict[str, Path]:
    """Each version's folder. A model file outside any version folder is version 1."""
    inside = entries(folder)
    versions = {entry.name: entry for entry in inside if is_version(entry)}
    if triton_rules:
        versions = {name: path for name, path in versions.items() if name.isdigit()}
    if not versions:
        return {"1": folder}
    if not triton_rules:
        if "1" in versions and folder / GRAPH_FILE in inside:
            raise LoadError(f"both {GRAPH_FILE} and the folder 1/ would be version 1; remove one of them")
        graphs = candidate_graphs(inside)
        if len(graphs) == 1 or any(graph.name in GRAPH_FILES for graph in graphs) or holds_graph(folder / "onnx"):
            versions.setdefault("1", folder)
    return versions


def find_graph(folder: Path, root: Path, file_name: str = "") -> Path:
    """The graph of the version in `folder`. Errors name files relative to `root`, the model's folder."""
    if file_name not in ("", GRAPH_FILE):
        found = folder / file_name
    else:
        found_in = candidate_graphs([*entries(folder), *visible_entries(folder / "onnx")])
        graphs = [graph for graph in found_in if graph.parent == folder] or found_in
        if not graphs:
            raise LoadError(_no_graph(folder, root))
        found = next((graph for graph in graphs if graph.name in GRAPH_FILES), graphs[0])
        if len(graphs) > 1 and found.name not in GRAPH_FILES:
            listed = ", ".join(quoted(graph.relative_to(root)) for graph in graphs[:6])
            name = GRAPH_FILES[is_ort(found)]
            raise LoadError(f"several model files ({listed}); name one of them {name}, or serve it by its path")
    if found.is_dir():
        return find_graph(found, root)
    check_graph(found, quoted(found.relative_to(root)))
    return found


def find_python_file(folder: Path, root: Path, file_name: str) -> Path:
    """As `find_graph`, for a Python model."""
    found = folder / file_name
    if not found.is_file():
        raise LoadError(f"{quoted(found.relative_to(root))} is {'a broken link' if found.is_symlink() else 'missing'}")
    return found


def check_graph(file: Path, label: str) -> None:
    """Names the usual reasons for which a model file is not one, which ONNX Runtime would call a protobuf error."""
    if not file.is_file():
        raise LoadError(f"{label} is {'a broken link' if file.is_symlink() else 'missing'}")
    with file.open("rb") as opened:
        start = opened.read(64)
    if not start:
        raise LoadError(f"{label} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise LoadError(f"{label} is a Git LFS pointer, not the model; run 'git lfs pull'")
    if start.startswith(b"PK\x03\x04"):
        raise LoadError(export_advice(label))


def export_advice(label: str) -> str:
    return (
        f"{label} is not an ONNX model, and Edge runs nothing else; export a PyTorch model with "
        "torch.onnx.export(model, example_inputs, 'model.onnx'), giving it a dynamic batch axis"
    )


def _no_graph(folder: Path, root: Path) -> str:
    for entry in entries(folder):
        label = quoted(entry.relative_to(root))
        if holds_graph(entry):
            return f"{label} holds a model but is not a version folder; name it with a number, such as 1"
        if entry.suffix in _OTHER_FORMATS:
            return export_advice(label)
    return f"no .onnx or .ort file in {'the model folder' if folder == root else quoted(folder.relative_to(root))}"
