"""What an `hf://` address means: its parts, the graph that it picks, and the name that it is served under."""

import posixpath
import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath
from urllib.parse import unquote

from msgspec import Struct

from edge.core.errors import StartupError
from edge.repository.folders import GRAPH_FILES, candidate_graphs, is_graph, is_ort
from edge.repository.names import safe_name

SCHEME = "hf://"
MAIN_BRANCH = "main"
# The hub's own form has `@` before a revision, and KServe's has `:`. Any other slash in a revision is written %2F.
_ADDRESS = re.compile(
    r"hf://(\w[\w.-]*/\w[\w.-]*)(?:[@:](refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?(?:/(.*))?", re.ASCII
)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_REDUCED = re.compile(r"quant|int8|int4|fp16|bf16|bnb4|[_.-]q\d|_O\d", re.IGNORECASE)


class Address(Struct, frozen=True):
    #: As the user wrote it.
    text: str
    #: `owner/repo`.
    repo: str
    #: A branch, tag or commit.
    revision: str
    #: A file or folder in the repository; empty for its only model.
    wanted: str


def parse(text: str) -> Address:
    match = _ADDRESS.fullmatch(text)
    if not match or not _REVISION.fullmatch(revision := unquote(match[2] or MAIN_BRANCH)):
        raise StartupError(f"{text}: expected hf://owner/repo, then @revision or /file.onnx or both if you need them")
    return Address(text, match[1], revision, (match[3] or "").strip("/"))


def is_second_choice(graph: str) -> bool:
    """Whether another file of its repository would be served before this one."""
    return _is_reduced(graph) or is_ort(PurePosixPath(graph))


def _is_reduced(graph: str) -> bool:
    """Whether a graph's name says that it is quantised or optimised."""
    return bool(_REDUCED.search(posixpath.basename(graph)))


def choose_graph(address: str, files: Collection[str], wanted: str) -> str:
    """The file that was asked for, or else the full-precision model, in the folder that was asked for if any."""
    graphs = sorted(file for file in files if is_graph(PurePosixPath(file)))
    if not graphs:
        repo = parse(address).repo
        raise StartupError(
            f"{address}: the repository has no .onnx or .ort file; use an ONNX copy of it, or export it in another "
            f"environment and serve the folder: pip install 'optimum-onnx[onnxruntime]' sentence-transformers && "
            f"optimum-cli export onnx --model {repo} {repo.partition('/')[2]} "
            "(for a reranker, add --library transformers --task text-classification)"
        )
    prefix = f"{wanted}/" if wanted else ""
    for choice in (wanted, f"onnx/{wanted}"):
        if choice in graphs:
            return choice
    inside = [str(path) for path in candidate_graphs(PurePosixPath(each) for each in graphs if each.startswith(prefix))]
    for choice in (prefix + folder + name for name in GRAPH_FILES for folder in ("", "onnx/")):
        if choice in inside:
            return choice
    floats = [graph for graph in inside if not _is_reduced(graph)]
    if len(floats) == 1 or len(inside) == 1:
        return (floats or inside)[0]
    offered = inside or graphs
    listed = ", ".join(offered[:8]) + (", ..." if len(offered) > 8 else "")
    problem = "several models" if inside else "no such model file"
    raise StartupError(f"{address}: {problem}; name one as hf://owner/repo/FILE, from {listed}")


def model_name(address: Address, among: Sequence[Address]) -> str:
    """The repository's name, with whatever tells this address from others that would have that name too."""
    owner, _, name = address.repo.partition("/")
    namesakes = [each for each in among if each.repo.partition("/")[2] == name]
    siblings = [each for each in namesakes if each.repo == address.repo]
    parts = [owner, name] if len(siblings) < len(namesakes) else [name]
    if address.revision != MAIN_BRANCH and any(each.revision != address.revision for each in siblings):
        parts.append(address.revision[:7] if _COMMIT.fullmatch(address.revision) else address.revision)
    if address.wanted and any(each.wanted != address.wanted for each in siblings):
        steps = [step for step in address.wanted.removesuffix(".onnx").split("/") if step != "onnx"]
        parts += steps[:-1] if len(steps) > 1 and steps[-1] == "model" else steps
    return safe_name("-".join(parts))
