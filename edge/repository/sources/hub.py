"""Fetches ONNX models from Hugging Face into its usual cache: weights and data files, never code."""

import glob
import hashlib
import json
import logging
import mmap
import os
import posixpath
import subprocess
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from edge.core.errors import StartupError, quoted
from edge.host.logs import log
from edge.host.program import CHILD_ARGUMENT, PROGRAM
from edge.repository.folders import is_graph, is_ort
from edge.repository.sources.hub_address import SCHEME as SCHEME
from edge.repository.sources.hub_address import Address, choose_graph, is_second_choice
from edge.repository.sources.hub_companions import fetch_companions

_SIDECARS = (
    "config.json", "preprocessor_config.json", "index_to_name.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "sentence_bert_config.json", "modules.json", "1_Pooling/config.json",
)  # fmt: skip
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
