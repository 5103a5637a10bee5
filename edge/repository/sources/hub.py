"""Fetches ONNX models from Hugging Face into its usual cache: weights and data files, never code."""

import glob
import hashlib
import json
import logging
import mmap
import os
import posixpath
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from edge.core.errors import StartupError, quoted
from edge.host.logs import log
from edge.host.program import CHILD_ARGUMENT, PROGRAM
from edge.repository.folders import BASE_MODEL_FOLDER, is_graph, is_ort
from edge.repository.sources.hub_address import SCHEME as SCHEME
from edge.repository.sources.hub_address import Address, choose_graph, is_second_choice

_SIDECARS = (
    "config.json", "preprocessor_config.json", "index_to_name.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "sentence_bert_config.json", "modules.json", "1_Pooling/config.json",
)  # fmt: skip
_OWN_FILES = r"(vocab\.txt|added_tokens\.json|processor_config\.json)"
_SENTENCE_FILES = (
    r"(modules\.json|config_sentence_transformers\.json|sentence_[\w-]+_config\.json|tokenizer_config\.json"
    r"|[1-9]\d*_\w+/(config\.json|model\.safetensors))"
)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_NEVER_WEIGHTS = (".py", ".pyc", ".so", ".yaml", ".yml", ".pbtxt")
_TIMEOUT_S = 15


def download(addresses: Sequence[Address]) -> list[Path]:
    """The graph of each address. They share a repository and a revision, and all files come from one commit.

    If that cannot be fetched whole, the last snapshot that was is used. It blocks, and raises StartupError.
    """
    first = addresses[0]
    try:
        from huggingface_hub import constants
        from huggingface_hub.utils.tqdm import disable_progress_bars
    except ImportError:
        raise StartupError(f"{first.text} needs the hub extra: pip install 'edge-infer[hub]'") from None
    if not sys.stderr.isatty():
        disable_progress_bars()
    refs = [_whole_ref(address) for address in addresses]
    try:
        return _from_hub(addresses)
    except StartupError as error:
        problem = fatal = str(error)
    except Exception as error:  # The client lets its HTTP library's errors through, and has changed that library.
        problem = f"{first.text}: {_reason(error)}"
        fatal = f"{problem}, and the model is not in the cache"
        # Another program may have filled the cache. That is trusted only while the hub cannot say what is in it.
        refs.append(first.revision)
    for ref in refs:
        with suppress(OSError, ValueError, StartupError):
            snapshot = _cached_snapshot(first.repo, ref)
            graphs = [_cached_graph(address, snapshot) for address in addresses]
            level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
            log.log(level, "%s; serving the cached copy, of commit %s", problem, snapshot.name[:12])
            return graphs
    raise StartupError(fatal)


def _from_hub(addresses: Sequence[Address]) -> list[Path]:
    from huggingface_hub import HfApi

    repo = addresses[0].repo
    info = HfApi().model_info(repo, revision=addresses[0].revision, timeout=_TIMEOUT_S)
    commit, files = str(info.sha), {file.rfilename for file in info.siblings or ()}
    graphs = [choose_graph(address.text, files, address.wanted) for address in addresses]
    # These come first, so that a cached graph implies that they are cached too.
    if sidecars := files.intersection(name for graph in graphs for name in _sidecars(graph)):
        _fetch(repo, commit, sidecars)
    for graph in graphs:
        fetch_companions(repo, info, graph)
    snapshot = _fetch(repo, commit, graphs)
    for address, graph in zip(addresses, graphs, strict=True):
        weights = _weight_files(snapshot, graph)
        for name in weights:
            if name not in files or PurePosixPath(name).suffix in _NEVER_WEIGHTS:
                raise StartupError(f"{address.text}: {graph} needs {quoted(name)}, which is no weight file there")
        if weights:
            _fetch(repo, commit, weights)
    for ref in {addresses[0].revision, *map(_whole_ref, addresses)} - {commit}:
        _point(ref, snapshot)
    return [snapshot / graph for graph in graphs]


def _sidecars(graph: str) -> set[str]:
    folder = posixpath.dirname(graph)
    return {posixpath.join(place, name) for name in _SIDECARS for place in (folder, folder.removesuffix("onnx"))}


def _fetch(repo: str, commit: str, files: Collection[str]) -> Path:
    """Gives the commit's snapshot folder, with these files in it. A download by commit moves no branch in the cache."""
    from huggingface_hub import snapshot_download

    snapshot = Path(snapshot_download(repo, revision=commit, allow_patterns=[glob.escape(name) for name in files]))
    # The client answers some failures with whatever it has cached.
    for name in files:
        if not (snapshot / name).is_file():
            raise FileNotFoundError(f"{name} did not arrive")
    return snapshot.absolute()


def fetch_companions(repo: str, info: Any, graph: str) -> None:
    """Fetches the further data files that the built-in handlers read, the base model's among them.

    `info` is the hub's `ModelInfo`, and `graph` the path of the model file in that repository.
    """
    from huggingface_hub import hf_hub_download

    root = posixpath.dirname(graph).removesuffix("onnx")
    files = [file.rfilename for file in info.siblings or ()]
    for file in files:
        if re.fullmatch(f"{re.escape(posixpath.join(root, ''))}({_OWN_FILES}|{_SENTENCE_FILES})", file):
            hf_hub_download(repo, file, revision=info.sha)

    def has(*names: str) -> bool:
        return any(posixpath.join(root, name) in files for name in names)

    is_described = has("modules.json", "1_Pooling/config.json") and has("sentence_bert_config.json")
    if has("tokenizer.json", "vocab.txt") and has("config.json") and not is_described:
        config = Path(hf_hub_download(repo, posixpath.join(root, "config.json"), revision=info.sha))
        try:
            if not (config.parent / BASE_MODEL_FOLDER).is_dir() and (base := _base_model(repo, info, config)):
                _copy_sentence_files(base, config.parent / BASE_MODEL_FOLDER)
        except Exception as error:  # The tensors are served without them, and text_embedder asks for what it lacks.
            log.info("%s: its base model's files were not fetched (%s)", repo, type(error).__name__)


def _base_model(repo: str, info: Any, config: Path) -> str | None:
    """The one repository that the model's card names, or else the one that it was exported from."""
    on_card = info.card_data and info.card_data.get("base_model")
    named = on_card or json.loads(config.read_bytes()).get("_name_or_path")
    names = named if isinstance(named, list) else [named]
    if len(names) == 1 and isinstance(names[0], str) and _REPOSITORY.fullmatch(names[0]) and names[0] != repo:
        return names[0]
    return None


def _copy_sentence_files(repo: str, target: Path) -> None:
    from huggingface_hub import HfApi, hf_hub_download

    info = HfApi().model_info(repo, timeout=_TIMEOUT_S)
    files = [file.rfilename for file in info.siblings or () if re.fullmatch(_SENTENCE_FILES, file.rfilename)]
    if "modules.json" not in files:
        return
    # The folder appears whole or not at all, since a part of it would describe another model.
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
        staged = Path(scratch, target.name)
        for file in files:
            (staged / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(hf_hub_download(repo, file, revision=info.sha), staged / file)
        staged.rename(target)


def _whole_ref(address: Address) -> str:
    """The name of a ref in the cache that points at the last commit fetched whole for this address.

    The branch's own ref cannot serve: any program moves that as soon as it has one file of a newer commit.
    """
    return "edge-" + hashlib.sha256(os.fsencode(f"{address.revision}\0{address.wanted}")).hexdigest()[:16]


def _point(name: str, snapshot: Path) -> None:
    """Sets a ref in the cache, which the client does only before a download and not after it."""
    ref = snapshot.parent.with_name("refs") / name
    partial = snapshot.parent.with_name(f".{ref.name}-{os.getpid()}")
    # A cache that is read-only and complete can still be served from.
    with suppress(OSError):
        ref.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(snapshot.name)
        partial.replace(ref)


def _cached_snapshot(repo: str, ref: str, files: Collection[str] = ()) -> Path:
    """Raises OSError if the cache has no such snapshot, or knows that the commit has one of `files` and lacks it."""
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(name) for name in files]
    return Path(snapshot_download(repo, revision=ref, allow_patterns=patterns, local_files_only=True)).absolute()


def _cached_graph(address: Address, snapshot: Path) -> Path:
    """Raises OSError or StartupError unless the snapshot has all that the address needs."""
    files = {str(file.relative_to(snapshot)) for file in snapshot.rglob("*") if file.is_file()}
    graph = choose_graph(address.text, files, address.wanted)
    # The cache holds only what was fetched, so a quantised or .ort file alone there need not be the repository's model.
    is_doubtful = is_second_choice(graph) and not is_graph(PurePosixPath(address.wanted))
    if is_doubtful and _cached_snapshot(address.repo, _whole_ref(address)) != snapshot:
        raise FileNotFoundError(graph)
    _cached_snapshot(address.repo, snapshot.name, _sidecars(graph))
    if not files.issuperset(_weight_files(snapshot, graph)):
        raise FileNotFoundError(graph)
    return snapshot / graph


def _weight_files(snapshot: Path, graph: str) -> list[str]:
    """Their paths in the repository. A child process finds them, because the front parses no graph."""
    path = snapshot / graph
    if is_ort(path) or not path.stat().st_size:
        return []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        # Every external tensor has this key, so most graphs need no child.
        if content.find(b"location") < 0:
            return []
    child = subprocess.run([*PROGRAM, CHILD_ARGUMENT, "weight-files", path], capture_output=True, check=False)
    if child.returncode:
        raise OSError(f"reading {graph} ended with code {child.returncode}")
    return [posixpath.normpath(posixpath.join(posixpath.dirname(graph), name)) for name in json.loads(child.stdout)]


def _reason(error: Exception) -> str:
    from huggingface_hub.errors import OfflineModeIsEnabled, RevisionNotFoundError

    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, RevisionNotFoundError):
        return "the repository has no such branch, tag or commit"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"no such repository, or it needs a token in HF_TOKEN (HTTP {status})"
    return f"the download failed ({(str(error).strip() or type(error).__name__).splitlines()[0][:160]})"
