"""Tells what a model with no `handler` does, from the files that transformers and its kin save beside it."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from edge.core.spec import ModelSpec
from edge.core.texts import CLASSIFIER, EMBEDDER, RERANKER
from edge.repository.folders import find_file

_MOST_CONFIG_BYTES = 4 << 20


class Files:
    """The files beside a model. One that cannot be read counts as empty here; the handler then says what is wrong."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders
        self.config = self._read("config.json")

    def has(self, *names: str) -> bool:
        return any(find_file(name, self._folders) for name in names)

    def is_a(self, *endings: str) -> bool:
        """Whether `config.json` names an architecture with one of these endings."""
        names = self.config.get("architectures")
        return isinstance(names, list) and any(str(name).endswith(endings) for name in names)

    @property
    def has_tokenizer(self) -> bool:
        return self.has("tokenizer.json", "vocab.txt", "tokenizer_config.json")

    def _read(self, name: str) -> dict[str, Any]:
        path = find_file(name, self._folders)
        try:
            is_small = path and Path(path).stat().st_size <= _MOST_CONFIG_BYTES
            content = json.loads(Path(path).read_bytes()) if path and is_small else None
        except (OSError, ValueError, RecursionError):
            return {}
        return content if isinstance(content, dict) else {}


def _scores_texts(files: Files) -> bool:
    return files.has_tokenizer and files.is_a("ForSequenceClassification")


def _gives_one_score(files: Files) -> bool:
    labels = files.config.get("id2label")
    return _scores_texts(files) and (len(labels) if isinstance(labels, dict) else files.config.get("num_labels")) == 1


def _embeds_texts(files: Files) -> bool:
    if files.has("modules.json", "1_Pooling/config.json"):
        return True
    has_head = files.config.get("architectures") and not files.is_a("Model", "ForMaskedLM")
    return files.has_tokenizer and not has_head and not files.is_a("HeadModel")


def _classifies_images(files: Files) -> bool:
    is_timms = "pretrained_cfg" in files.config and bool(files.config.get("num_classes"))
    return is_timms or files.is_a("ForImageClassification", "ForImageClassificationWithTeacher")


#: The first row that fits gives the task, by the name of the built-in handler that does it.
_TASKS: tuple[tuple[str, Callable[[Files], bool]], ...] = (
    ("object_detector", lambda files: files.is_a("ForObjectDetection")),
    ("image_classifier", _classifies_images),
    (RERANKER, _gives_one_score),
    (CLASSIFIER, _scores_texts),
    (EMBEDDER, _embeds_texts),
)


def task_of(spec: ModelSpec) -> str:
    """For `ModelSpec.task`. It reads files, so it blocks, and it never raises."""
    if handler := spec.settings.handler:
        return "" if handler.endswith(".py") else handler
    if spec.backend != "onnxruntime" or spec.sequencing or spec.settings.moved_axes or not spec.settings.detect_task:
        return ""
    files = Files(spec.folders)
    return next((name for name, fits in _TASKS if fits(files)), "")
