"""The files that a Triton configuration names: label files, and those whose checksums it gives."""

import hashlib
import math
from pathlib import Path
from typing import Any

from edge.core.errors import LoadError, quoted
from edge.core.spec import Checksum
from edge.core.tensors import Shape
from edge.repository.names import stays_inside
from edge.repository.text_file import read_text

_LABELS_ADVICE = "give each class one line, from class 0 on, and leave it blank if the class has no name"
_AGENT = "checksum"
_ALGORITHMS = ("md5", "sha1", "sha256", "sha512")


def check_file_name(field: str, file_name: str) -> None:
    if not stays_inside(file_name):
        raise LoadError(f"{field}: expected a file inside the model's folder, got {quoted(file_name)}")


def read_labels(root: Path, file_name: str, dims: Shape) -> tuple[str, ...]:
    """One label a line, for an output of these dims.

    A blank line is either spacing or a class with no name. The wrong reading would shift every later label, so the
    number of classes decides.
    """
    check_file_name("label_filename", file_name)
    subject = f"label_filename {quoted(file_name)}"
    lines = [line.strip() for line in read_text(root / file_name, subject).removesuffix("\n").split("\n")]
    length = max((number for number, line in enumerate(lines, 1) if line), default=0)
    named = [line for line in lines if line]
    # Classes run along the last axis, or over a whole row such as [1000, 1, 1].
    classes = math.prod(size for size in dims if size != -1) if dims[-1:] != (-1,) else None
    counts = {classes, *dims[-1:]}
    if len(named) in counts:
        return tuple(named)
    if length in counts or len(lines) in counts:
        return tuple(lines[:length])
    if len(named) < length:
        raise LoadError(
            f"{subject}, line {lines.index('') + 1}: a blank line, and neither the {len(named)} labels nor the "
            f"{length} lines fit the dims {list(dims)}; remove the line, or name its class"
        )
    if classes is not None:
        raise LoadError(f"{subject} has {length} labels for the dims {list(dims)}; {_LABELS_ADVICE}")
    return tuple(named)


def read_checksums(message: Any, root: Path) -> tuple[Checksum, ...]:
    """The parameters of Triton's checksum agent, which map `MD5:1/model.onnx` to a digest."""
    checksums = []
    for agent in message.model_repository_agents.agents:
        if agent.name != _AGENT:
            raise LoadError(
                f"model_repository_agents: {quoted(agent.name)} is not supported, and the model might answer "
                f"differently without it; Edge has only '{_AGENT}'"
            )
        for key, digest in sorted(agent.parameters.items()):
            algorithm, _, file_name = (part.strip() for part in key.partition(":"))
            if algorithm.lower() not in _ALGORITHMS or not file_name:
                known = ", ".join(_ALGORITHMS).upper()
                raise LoadError(f"{_subject(key)}: expected a key such as 'MD5:1/model.onnx', with one of {known}")
            check_file_name(_subject(key), file_name)
            checksums.append(Checksum(key, algorithm.lower(), str(root / file_name), digest.strip().lower()))
    return tuple(checksums)


def verify(checksum: Checksum, path: Path) -> None:
    """`path` is the file that it names, or a copy of that. Raises LoadError."""
    subject, expected = _subject(checksum.key), checksum.digest
    if not path.is_file():
        raise LoadError(f"{subject}: the file is missing")
    with path.open("rb") as file:
        # Without the flag, a system in FIPS mode refuses MD5.
        found = hashlib.file_digest(file, lambda: hashlib.new(checksum.algorithm, usedforsecurity=False)).hexdigest()
    if found != expected:
        raise LoadError(f"{subject} does not match: expected {quoted(expected, 128)}, but the file has '{found}'")


def _subject(key: str) -> str:
    return f"the checksum {quoted(key, 200)}"
