"""Fetches the further data files that the built-in handlers read for a hub model, its base model's among them."""

import json
import posixpath
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from edge.host.logs import log

#: Beside an ONNX copy that lacks sentence-transformers' files, this folder holds those of the model that it copies.
BASE_MODEL_FOLDER = "edge_base_model"
_OWN_FILES = r"(vocab\.txt|added_tokens\.json|processor_config\.json)"
_SENTENCE_FILES = (
    r"(modules\.json|config_sentence_transformers\.json|sentence_[\w-]+_config\.json|tokenizer_config\.json"
    r"|[1-9]\d*_\w+/(config\.json|model\.safetensors))"
)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TIMEOUT_S = 15


def fetch_companions(repo: str, info: Any, graph: str) -> None:
    """`info` is the hub's `ModelInfo`, and `graph` the path of the model file in that repository."""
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
    named = (info.card_data and info.card_data.get("base_model")) or json.loads(config.read_bytes()).get(
        "_name_or_path"
    )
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
