"""Reads what sentence-transformers saved beside a model: its modules, length, prompt and pooling."""

from pathlib import PurePosixPath
from typing import Annotated, Any

from msgspec import Meta, Struct

from edge.core.errors import LoadError, quoted
from edge.repository.folders import BASE_MODEL_FOLDER
from edge.runtime.tasks.sentence_layers import POOLINGS, Layer, Module, load_layer, widths
from edge.runtime.tasks.sidecars import Sidecars, cannot_apply, converted
from edge.runtime.tasks.tokenization import NO_LIMIT, TokenizerConfig

_MODEL_FILE = "config_sentence_transformers.json"
#: Early releases named the Transformer module's file after the architecture.
_TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
#: Keys of that file that shaped the exported graph, or that apply only to a call that names a task.
_INERT_KEYS = (
    "model_args", "model_kwargs", "config_args", "config_kwargs", "backend", "unpad_inputs", "query_length",
    "document_length", "query_expansion",
)  # fmt: skip
_REQUIRED_VALUES = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
#: The older switches for `pooling_mode`, in the order in which their vectors are joined.
_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls", "pooling_mode_max_tokens": "max", "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}  # fmt: skip
_POOLING_KEYS = ("pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension")
_USUAL_POOLING = Module("sentence_transformers.models.Pooling", "1_Pooling")


class _TransformerConfig(Struct, frozen=True):
    max_seq_length: Annotated[int, Meta(ge=1)] | None = None
    do_lower_case: bool | None = None
    tokenizer_args: dict[str, Any] | None = None
    processor_kwargs: dict[str, Any] | None = None


class _ModelConfig(Struct, frozen=True):
    model_type: str | None = None
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    similarity_fn_name: str | None = None
    truncate_dim: Annotated[int, Meta(ge=1)] | None = None


class SentenceConfig:
    """A model's sentence-transformers files. A hub model that lacks them has its base model's. Raises LoadError."""

    def __init__(self, own: Sidecars) -> None:
        base = own.under(BASE_MODEL_FOLDER)
        has_own = own.find("modules.json") or own.find(_USUAL_POOLING.file("config.json"))
        self._files = own if has_own else base
        modules = self._files.read_json("modules.json", list[Module]) or []
        for module in modules:
            if (path := PurePosixPath(module.path)).is_absolute() or ".." in path.parts:
                raise LoadError(f"modules.json: the path {quoted(module.path)} leaves the model's folder")
        if modules and modules[0].kind != "Transformer":
            raise cannot_apply("modules.json", "type", modules[0].type)
        inner = modules[0].path if modules else ""
        #: Where the tokenizer and `config.json` are.
        self.transformer_files = Sidecars((*own.folders, *own.under(inner).folders)) if inner else own

        rest = [module for module in modules[1:] if module.kind != "Dropout"]
        self._pooling = rest.pop(0) if rest and rest[0].kind == "Pooling" else None
        # `normalize` stands for a last Normalize module.
        ends_normalized = bool(rest) and rest[-1].kind == "Normalize"
        self._layers = rest[:-1] if ends_normalized else rest

        transformer = _transformer_config(self.transformer_files)
        self.lower_case = bool(transformer and transformer.do_lower_case)
        self.tokenizer_overrides = (transformer.tokenizer_args or transformer.processor_kwargs) if transformer else None
        length = transformer and transformer.max_seq_length
        if transformer is None and (inherited := _transformer_config(base)):
            self.lower_case = bool(inherited.do_lower_case)
            saved = base.read_json("tokenizer_config.json", TokenizerConfig) or TokenizerConfig()
            length = inherited.max_seq_length or saved.limit
        self.max_tokens = length if length and length < NO_LIMIT else None

        model = own.read_json(_MODEL_FILE, _ModelConfig) or base.read_json(_MODEL_FILE, _ModelConfig) or _ModelConfig()
        if model.model_type not in (None, "SentenceTransformer"):
            raise cannot_apply(_MODEL_FILE, "model_type", model.model_type)
        prompts = model.prompts or {}
        if model.default_prompt_name and model.default_prompt_name not in prompts:
            raise LoadError(f"{_MODEL_FILE}: default_prompt_name {quoted(model.default_prompt_name)} is not in prompts")
        #: By name, what may go before a text. The one under None does unless another is asked for.
        self.prompts: dict[str | None, str] = {name: prompt or "" for name, prompt in prompts.items()}
        self.prompts[None] = prompts.get(model.default_prompt_name or "") or ""
        self.kept_width = model.truncate_dim
        #: The model is compared by a measure that the length of its vectors is part of.
        self.length_matters = not ends_normalized and model.similarity_fn_name not in (None, "cosine")

    @property
    def pools_prompt(self) -> bool:
        return bool((self._pooling_config()[1] or {}).get("include_prompt", True))

    def poolings(self) -> tuple[str, ...]:
        """Keys of `POOLINGS`, whose vectors are joined; empty if no file says."""
        if self._pooling is None and self._layers:
            raise cannot_apply("modules.json", "type", self._layers[0].type)
        name, saved = self._pooling_config()
        if saved is None:
            return ()
        for key, value in saved.items():
            if value and key not in (*_POOLING_KEYS, *_POOLING_SWITCHES):
                raise cannot_apply(name, key, value)
        given = saved.get("pooling_mode") or [mode for key, mode in _POOLING_SWITCHES.items() if saved.get(key)]
        modes = converted([given] if isinstance(given, str) else given, tuple[str, ...], name)
        if not POOLINGS.keys() >= set(modes):
            raise cannot_apply(name, "pooling_mode", given)
        return modes or ("mean",)

    def layers(self, width: int) -> list[Layer]:
        """What follows the pooling, for pooled vectors of this size."""
        layers = []
        for module in self._layers:
            layers.append(load_layer(self._files, module))
            takes, gives = widths(self._files, module) or (width, width)
            if takes != width:
                raise LoadError(f"modules.json: {quoted(module.path)} takes {takes} values, but is given {width}")
            width = gives
        return layers

    def missing_layers(self, output: str, width: int) -> list[Layer]:
        """What remains to be applied to an output that the graph has pooled itself."""
        sizes = [pair for module in self._layers if (pair := widths(self._files, module))]
        if sizes and sizes[-1][1] != width:
            return self.layers(width)
        # An export of the whole model gives its output this name.
        if not self._layers or output == "sentence_embedding" or (sizes and sizes[0][0] != width):
            return []
        raise LoadError(
            f"modules.json lists {quoted(self._layers[0].path or self._layers[0].type)}, and nothing shows whether "
            f"output {output!r} has been through it; name the output sentence_embedding if so, or export the tokens"
        )

    def _pooling_config(self) -> tuple[str, dict[str, Any] | None]:
        name = (self._pooling or _USUAL_POOLING).file("config.json")
        return name, self._files.read_json(name, dict[str, Any])


def _transformer_config(files: Sidecars) -> _TransformerConfig | None:
    name = next((name for name in _TRANSFORMER_FILES if files.find(name)), None)
    if name is None:
        return None
    saved = files.read_json(name, dict[str, Any]) or {}
    for key, value in saved.items():
        is_known = key in _TransformerConfig.__struct_fields__ or key in _INERT_KEYS
        if value and not is_known and value != _REQUIRED_VALUES.get(key):
            raise cannot_apply(name, key, value)
    return converted(saved, _TransformerConfig, name)
