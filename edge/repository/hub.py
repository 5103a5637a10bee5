"""Fetches an ONNX model from Hugging Face into its usual cache: weights and data files, never code."""

import mmap
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from edge.errors import StartupError
from edge.repository.folders import GRAPH_FILE
from edge.repository.hub_companions import fetch_companions

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)(?:/(.*))?", re.ASCII)
_SIDECARS = (
    "config.json", "preprocessor_config.json", "index_to_name.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "sentence_bert_config.json", "modules.json", "1_Pooling/config.json",
)  # fmt: skip
_NEVER_WEIGHTS = (".py", ".pyc", ".so", ".yaml", ".yml", ".pbtxt")
_REDUCED = re.compile(r"quant|int8|int4|fp16|bf16|bnb4|[_.-]q\d|_O\d", re.IGNORECASE)
# How a graph spells the entry {key: "location", value: <a file name>} of a tensor that is stored outside it.
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")
_TIMEOUT_S = 15


def download(address: str) -> tuple[str, Path]:
    """The repository's name and its model file. It falls back on the cache when the hub cannot be reached."""
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise StartupError(f"{address}: expected hf://owner/repo or hf://owner/repo/file.onnx")
    repo, wanted = match[1], (match[2] or "").strip("/")
    try:
        import huggingface_hub  # noqa: F401
    except ImportError:
        raise StartupError(f"{address} needs the hub extra: pip install 'edge-infer[hub]'") from None
    try:
        return repo.partition("/")[2], _from_hub(address, repo, wanted)
    except StartupError:
        raise
    except Exception as error:  # The client lets its HTTP library's errors through, and has changed that library.
        reason = _reason(error)
    try:
        return repo.partition("/")[2], _from_cache(address, repo, wanted)
    except (OSError, StartupError):
        raise StartupError(f"{address}: {reason}, and the model is not in the cache") from None


def choose_graph(address: str, files: Sequence[str], wanted: str) -> str:
    """The file that was asked for, or else the full-precision model, in the folder that was asked for if any."""
    graphs = sorted(file for file in files if file.endswith(".onnx"))
    if not graphs:
        raise StartupError(f"{address}: the repository has no .onnx file; export the model, or use an ONNX copy of it")
    prefix = f"{wanted}/" if wanted else ""
    for choice in (wanted, f"onnx/{wanted}", prefix + GRAPH_FILE, f"{prefix}onnx/{GRAPH_FILE}"):
        if choice in graphs:
            return choice
    inside = [graph for graph in graphs if graph.startswith(prefix)]
    floats = [graph for graph in inside if not _REDUCED.search(posixpath.basename(graph))]
    if len(floats) == 1 or len(inside) == 1:
        return (floats or inside)[0]
    offered = inside or graphs
    listed = ", ".join(offered[:8]) + (", ..." if len(offered) > 8 else "")
    problem = "several models" if inside else "no such .onnx file"
    raise StartupError(f"{address}: {problem}; name one as hf://owner/repo/FILE, from {listed}")


def _from_hub(address: str, repo: str, wanted: str) -> Path:
    from huggingface_hub import HfApi, hf_hub_download

    info = HfApi().model_info(repo, timeout=_TIMEOUT_S)
    files = [file.rfilename for file in info.siblings or ()]
    graph = choose_graph(address, files, wanted)
    fetch_companions(repo, info, graph)
    folder = posixpath.dirname(graph)
    sidecars = {posixpath.join(place, name) for name in _SIDECARS for place in (folder, folder.removesuffix("onnx"))}
    # These come first, so that a cached graph implies that they are cached too.
    for file in sorted(sidecars.intersection(files)):
        hf_hub_download(repo, file)
    path = Path(hf_hub_download(repo, graph))
    for location in _weight_files(path):
        file = posixpath.normpath(posixpath.join(folder, location))
        if file in files and PurePosixPath(file).suffix not in _NEVER_WEIGHTS:
            hf_hub_download(repo, file)
    return path.absolute()


def _from_cache(address: str, repo: str, wanted: str) -> Path:
    from huggingface_hub import constants

    cached = Path(constants.HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    snapshot = cached / "snapshots" / (cached / "refs/main").read_text().strip()
    files = [str(file.relative_to(snapshot)) for file in snapshot.rglob("*") if file.is_file()]
    graph = choose_graph(address, files, wanted)
    # The cache holds only what was fetched, so a quantised file alone there need not be the repository's model.
    if not wanted.endswith(".onnx") and _REDUCED.search(posixpath.basename(graph)):
        raise FileNotFoundError(graph)
    # A download that was cut short may have left the graph without its weights.
    if not all(snapshot.joinpath(graph).parent.joinpath(file).exists() for file in _weight_files(snapshot / graph)):
        raise FileNotFoundError(graph)
    return (snapshot / graph).absolute()


def _weight_files(graph: Path) -> list[str]:
    """Found by their bytes, because only workers parse graphs."""
    if not graph.stat().st_size:
        return []
    names = set()
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for match in _LOCATION.finditer(data):
            length = sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(match[1]))
            names.add(data[match.end() : match.end() + length].decode(errors="replace"))
    return sorted(names)


def _reason(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"no such repository, or it needs a token in HF_TOKEN (HTTP {status})"
    return f"the download failed ({(str(error).strip() or type(error).__name__).splitlines()[0][:160]})"
