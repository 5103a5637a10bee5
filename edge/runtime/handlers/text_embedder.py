"""The built-in `text_embedder`: a text in, one vector out."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
import tokenizers
from msgspec import Meta, Struct
from numpy.typing import NDArray

from edge.errors import LoadError
from edge.handler import BadInput
from edge.repository.spec import ModelSpec
from edge.runtime.handlers import sidecars
from edge.runtime.model import Arrays, Model, RunFailure
from edge.tensors import Signature, TensorSpec, numpy_dtype

_INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids")
#: These number their positions from 2, so two of their position embeddings are never a token's.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
#: transformers writes 1e30 as `model_max_length` when it knows no limit.
_NO_LIMIT = 1_000_000
_SENTENCE = "The quick brown fox jumps over the lazy dog. "

Pooling = Literal["mean", "cls"]


class _Options(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    max_tokens: Annotated[int, Meta(ge=4, le=_NO_LIMIT)] | None = None
    pooling: Pooling | None = None
    normalize: bool = True


class _Config(Struct, frozen=True):
    """What is used of `config.json`, `tokenizer_config.json` and `sentence_bert_config.json`."""

    model_type: str = ""
    max_position_embeddings: int | None = None
    pad_token_id: int | None = None
    model_max_length: float | None = None
    max_seq_length: int | None = None
    do_lower_case: bool | None = None


class TextEmbedder:
    def __init__(self, spec: ModelSpec, model: Model) -> None:
        options = sidecars.read_options(spec, _Options)
        config, tokenizer_config, sentence_config = (
            sidecars.read_json(spec, name, _Config) or _Config()
            for name in ("config.json", "tokenizer_config.json", "sentence_bert_config.json")
        )
        self._inputs = _text_inputs(model.signature)
        self._fixed_length = max((self._inputs["input_ids"].shape or (-1,))[-1], 0)
        if self._fixed_length and "attention_mask" not in self._inputs:
            raise LoadError("text_embedder needs an attention_mask input to fill this model's fixed length")
        self._output = _embedding_output(model.signature, pooled=options.pooling is None)
        self._pooling = options.pooling or _trained_pooling(spec)
        self._normalize = options.normalize
        self._lower_case = bool(sentence_config.do_lower_case)
        self._pad_id = config.pad_token_id or 0
        limit = options.max_tokens or sentence_config.max_seq_length or _position_limit(config, tokenizer_config)
        self._max_tokens = min(limit, self._fixed_length or limit)
        self._encode = _encoder(spec, self._max_tokens)
        self._pads = bool(model.batching.size) and "attention_mask" in self._inputs and self._padding_is_masked(model)

    def sample(self) -> bytes:
        """Long enough to be cut, so that a limit above the model's own is found at load."""
        return (_SENTENCE * (min(self._max_tokens, 2048) // 8 + 1)).encode()

    def preprocess(self, data: bytes) -> Arrays:
        try:
            text = data.decode("utf-8-sig").strip()
        except UnicodeDecodeError as error:
            raise BadInput(f"the text is not UTF-8, at byte {error.start + len(data) - len(error.object)}") from None
        encoding = self._tokens(text.lower() if self._lower_case else text)
        if not encoding.ids:
            raise BadInput("the text has no tokens")
        count = len(encoding.ids)
        return self._arrays(encoding, min(_bucket(count), self._max_tokens) if self._pads else count)

    def postprocess(self, outputs: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        vectors: NDArray[Any] = outputs[self._output][0].astype(np.float32)
        if vectors.ndim == 2:
            vectors = vectors[0] if self._pooling == "cls" else vectors[: outputs["_tokens"]].mean(axis=0)
        return vectors / max(np.linalg.norm(vectors), np.float32(1e-12)) if self._normalize else vectors

    def _tokens(self, text: str) -> Any:
        # The tokenizer may read all of a text before it truncates, and megabytes take it seconds.
        size = 16 * self._max_tokens
        while 2 * size < len(text) and len(self._encode(text[:size]).ids) < self._max_tokens:
            size *= 8
        # Twice what fills the limit, so that the cut falls in no word that is kept.
        return self._encode(text[: 2 * size])

    def _arrays(self, encoding: Any, length: int) -> Arrays:
        count = len(encoding.ids)
        columns = {"input_ids": encoding.ids, "attention_mask": 1, "token_type_ids": encoding.type_ids}
        arrays: Arrays = {"_tokens": np.array(count)}
        for name, spec in self._inputs.items():
            filler = self._pad_id if name == "input_ids" else 0
            arrays[name] = np.full((1, self._fixed_length or length), filler, numpy_dtype(spec.datatype))
            arrays[name][0, :count] = columns[name]
        return arrays

    def _padding_is_masked(self, model: Model) -> bool:
        """An `attention_mask` input is no proof that the graph heeds it everywhere."""
        for text in ("Yes.", _SENTENCE):
            encoding = self._encode(text)
            vectors = []
            for length in (len(encoding.ids), min(len(encoding.ids) + 24, self._max_tokens)):
                arrays = self._arrays(encoding, length)
                try:
                    vectors.append(self.postprocess(arrays | model.run({name: arrays[name] for name in self._inputs})))
                except RunFailure as failure:
                    if failure.kind == "fatal":
                        raise
                    return False
            if not np.linalg.norm(vectors[0] - vectors[1]) <= 2e-3 * np.linalg.norm(vectors[0]):
                return False
        return True


def _bucket(tokens: int) -> int:
    """16, 32, 48, 64, 96, 128, 192... A text's padding depends on that text alone, never on its batch-mates."""
    step = max(16, (1 << (tokens - 1).bit_length()) // 4)
    return -(-tokens // step) * step


def _text_inputs(signature: Signature) -> dict[str, TensorSpec]:
    inputs = {spec.name: spec for spec in signature.inputs if not spec.optional}
    if "input_ids" not in inputs or not inputs.keys() <= set(_INPUT_NAMES):
        raise LoadError(
            f"text_embedder feeds input_ids, and may feed attention_mask and token_type_ids; found {list(inputs)}"
        )
    return inputs


def _embedding_output(signature: Signature, *, pooled: bool) -> str:
    ranks = {spec.name: len(spec.shape) if spec.shape is not None else 3 for spec in signature.outputs}
    if pooled and "sentence_embedding" in ranks:
        return "sentence_embedding"
    # Token vectors come first, because BERT's `pooler_output` is no sentence embedding.
    for rank in (3, 2) if pooled else (3,):
        for name in ranks:
            if ranks[name] == rank:
                return name
    raise LoadError(f"text_embedder needs an output of [batch, tokens, size] to pool; found {list(ranks)}")


def _trained_pooling(spec: ModelSpec) -> Pooling:
    config = sidecars.read_json(spec, "1_Pooling/config.json", dict[str, Any]) or {}
    modes = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    modes = modes or [config.get("pooling_mode") or "mean"]
    if modes in (["mean_tokens"], ["mean"]):
        return "mean"
    if modes in (["cls_token"], ["cls"]):
        return "cls"
    raise LoadError(f"1_Pooling/config.json asks for {modes}; text_embedder pools by mean or by the first token")


def _position_limit(config: _Config, tokenizer_config: _Config) -> int:
    # The truncation saved in tokenizer.json is whatever its last user set (128 for all-MiniLM-L6-v2), so it is ignored.
    positions = config.max_position_embeddings
    if positions and config.model_type in _OFFSET_POSITIONS:
        positions -= 2
    limits = [limit for limit in (positions, tokenizer_config.model_max_length) if limit and 0 < limit < _NO_LIMIT]
    return int(min(limits, default=512))


def _encoder(spec: ModelSpec, max_tokens: int) -> Callable[[str], Any]:
    path = sidecars.find(spec, "tokenizer.json")
    if path is None:
        raise LoadError("text_embedder needs tokenizer.json in the model's folder")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        if hasattr(tokenizer, "compile"):  # tokenizers 1.0
            tokenizer.padding = None
            tokenizer.truncation = tokenizers.Truncation(max_tokens)
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            tokenizer.enable_truncation(max_tokens)
    except Exception as error:  # Before 1.0, tokenizers raises the base class.
        raise LoadError(f"tokenizer.json cannot be used: {str(error).replace(f'{path.parent}/', '')}") from error
    encode: Callable[[str], Any] = tokenizer.encode
    return encode
