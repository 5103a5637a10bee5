"""The built-in `text_embedder`: a text in, one vector out."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from edge.core.errors import LoadError
from edge.core.spec import ModelSpec
from edge.core.tensors import Signature, TensorSpec, numpy_dtype
from edge.handler import BadInput
from edge.runtime.model import Arrays, Model, RunFailure
from edge.runtime.tasks.sentence_config import SentenceConfig
from edge.runtime.tasks.sentence_layers import POOLINGS, unit_length
from edge.runtime.tasks.sidecars import Sidecars, read_options
from edge.runtime.tasks.tokenization import NO_LIMIT, Tokenizer, read_tokenizer_config

_INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
#: These number their positions from the one after the padding token's number, which is 1.
_OFFSET_POSITIONS = (
    "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "data2vec-text", "longformer",
    "mpnet", "xmod",
)  # fmt: skip
#: The longest text that is taken when nothing gives the model's limit.
_ASSUMED_TOKENS = 512
#: Outputs that are the finished vector of a text.
_FINISHED_OUTPUTS = ("sentence_embedding", "text_embeds")
_SCORES = re.compile("logit|score|prob|label", re.IGNORECASE)
_VECTORS = re.compile("embed|hidden", re.IGNORECASE)
_SCORING_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice")
_SENTENCE = "The quick brown fox jumps over the lazy dog. "

Pooling = Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]


class _Options(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    max_tokens: Annotated[int, Meta(ge=4, le=NO_LIMIT)] | None = None
    pooling: Pooling | None = None
    normalize: bool | None = None


class _Config(Struct, frozen=True):
    """What is used of `config.json`. Its other keys shaped the graph."""

    model_type: str = ""
    architectures: list[str] | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    pad_token_id: int | None = None
    vocab_size: int | None = None

    @property
    def first_position(self) -> int:
        if self.model_type not in _OFFSET_POSITIONS:
            return 0
        return 2 if self.pad_token_id is None else self.pad_token_id + 1

    @property
    def limit(self) -> int | None:
        positions = self.max_position_embeddings or self.n_positions or 0
        return positions - self.first_position if positions > self.first_position else None


class TextEmbedder:
    """Tokenises, pools and projects as sentence-transformers does for the files beside the model."""

    def __init__(self, spec: ModelSpec, model: Model) -> None:
        options = read_options(spec, _Options)
        self._inputs = _text_inputs(model.signature)
        self._fixed_length = max((self._inputs["input_ids"].shape or (-1,))[-1], 0)
        if self._fixed_length and "attention_mask" not in self._inputs:
            raise LoadError("text_embedder needs an attention_mask input to fill this model's fixed length")
        self._sentence = sentence = SentenceConfig(Sidecars.of(spec))
        files = sentence.transformer_files
        self._config = config = files.read_json("config.json", _Config) or _Config()
        saved = read_tokenizer_config(files, sentence.tokenizer_overrides or {})

        trained = sentence.max_tokens or min(filter(None, (config.limit, saved.limit)), default=None)
        limit = min(filter(None, (options.max_tokens or trained, self._fixed_length)), default=None)
        self._knows_limit, self._max_tokens = limit is not None, limit or _ASSUMED_TOKENS
        # One token more shows that a text is too long.
        cut_at = self._max_tokens + (not self._knows_limit)
        self._tokenizer = Tokenizer(files, saved, cut_at, model_type=config.model_type, vocab_size=config.vocab_size)
        self._normalize = not sentence.length_matters if options.normalize is None else options.normalize

        self._pads_left = False
        self._output, shape = _embedding_output(self._output_shapes(model), config, options, sentence)
        self._prompt_tokens = 0 if not sentence.prompt or sentence.pools_prompt else self._count_prompt()
        self._poolings: tuple[str, ...] = ()
        if len(shape) == 2:
            self._poolings = (options.pooling,) if options.pooling else sentence.poolings()
            if not self._poolings:
                raise LoadError(
                    "no file says how this model's tokens are pooled: add its 1_Pooling/config.json, or set "
                    f"`pooling` under handlerOptions to one of {', '.join(POOLINGS)}"
                )
            self._layers = sentence.layers(shape[1] * len(self._poolings))
        elif self._prompt_tokens:
            raise LoadError(f"include_prompt is false, but output {self._output!r} is pooled with the prompt in it")
        else:
            self._layers = sentence.missing_layers(self._output, shape[0])
            # Such a graph may take the last position for the last token.
            self._pads_left = saved.padding_side == "left"
        self._pads = bool(model.batching.size) and "attention_mask" in self._inputs and self._padding_is_masked(model)

    def sample(self) -> bytes:
        """Long enough to be cut, so that a limit above the model's own is found at load."""
        if not self._knows_limit:
            return _SENTENCE.encode()
        return (_SENTENCE * (min(self._max_tokens, 2048) // 8 + 1)).encode()

    def preprocess(self, data: bytes) -> Arrays:
        if data.startswith((b"\xff\xfe", b"\xfe\xff")) or (len(data) > 1 and data[:2].count(0) == 1):
            raise BadInput("the text is UTF-16; send it as UTF-8")
        try:
            text = data.decode("utf-8-sig").strip()
        except UnicodeDecodeError as error:
            raise BadInput(f"the text is not UTF-8, at byte {error.start + len(data) - len(error.object)}") from None
        encoding = self._encode(text)
        count = len(encoding.ids)
        if count <= self._prompt_tokens:
            raise BadInput("the text has no tokens")
        if count > self._max_tokens:
            raise BadInput(
                f"the text has over {self._max_tokens} tokens, and no file gives this model's limit; "
                "send less, or set maxTokens under handlerOptions"
            )
        return self._arrays(encoding, min(_bucket(count), self._max_tokens) if self._pads else count)

    def postprocess(self, outputs: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        vector: NDArray[Any] = outputs[self._output][0].astype(np.float32)
        if self._poolings:
            first, end = self._prompt_tokens, int(outputs["_tokens"])
            positions = np.arange(first + 1, end + 1, dtype=np.float32)
            vector = np.concatenate([POOLINGS[mode](vector[first:end], positions) for mode in self._poolings])
        for layer in self._layers:
            vector = layer(vector)
        vector = vector[: self._sentence.kept_width]
        return unit_length(vector) if self._normalize else vector

    def _encode(self, text: str) -> Any:
        text = self._sentence.prompt + text
        return self._tokenizer.encode(text.lower() if self._sentence.lower_case else text)

    def _count_prompt(self) -> int:
        """The tokens before the text's own."""
        ids = list(self._encode("").ids)
        return len(ids) - bool(ids and ids[-1] in self._tokenizer.special_ids)

    def _arrays(self, encoding: Any, length: int) -> Arrays:
        count, length = len(encoding.ids), self._fixed_length or length
        columns = {
            "input_ids": encoding.ids,
            "attention_mask": 1,
            "token_type_ids": encoding.type_ids,
            "position_ids": np.arange(count) + self._config.first_position,
        }
        start = length - count if self._pads_left else 0
        arrays: Arrays = {"_tokens": np.array(count)}
        for name, spec in self._inputs.items():
            filler = (self._config.pad_token_id or 0) if name == "input_ids" else 0
            arrays[name] = np.full((1, length), filler, numpy_dtype(spec.datatype))
            arrays[name][0, start : start + count] = columns[name]
        return arrays

    def _run(self, model: Model, encoding: Any, length: int) -> Arrays:
        arrays = self._arrays(encoding, length)
        return model.run({name: arrays[name] for name in self._inputs}) | {"_tokens": arrays["_tokens"]}

    def _output_shapes(self, model: Model) -> dict[str, tuple[int, ...]]:
        """The shape of each float output for one text, without the batch axis; -1 is the number of tokens."""
        runs = []
        for encoding in map(self._encode, ("Yes", _SENTENCE)):
            runs.append((self._fixed_length or len(encoding.ids), self._run(model, encoding, len(encoding.ids))))
        shapes = {}
        for spec in model.signature.outputs:
            short, long = (outputs[spec.name].shape for _, outputs in runs)
            by_token = (short[1:2], long[1:2]) == tuple((length,) for length, _ in runs)
            if "FP" in spec.datatype or spec.datatype == "BF16":
                is_token_axis = by_token and (len(long) > 2 or short != long)
                shapes[spec.name] = (-1, *long[2:]) if is_token_axis else long[1:]
        return shapes

    def _padding_is_masked(self, model: Model) -> bool:
        """An `attention_mask` input is no proof that the graph heeds it everywhere."""
        for encoding in map(self._encode, ("Yes.", _SENTENCE)):
            count, vectors = len(encoding.ids), []
            for length in (count, min(count + 24, self._max_tokens)):
                try:
                    vectors.append(self.postprocess(self._run(model, encoding, length)))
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
            f"text_embedder feeds input_ids, and may feed {', '.join(_INPUT_NAMES[1:])}; found {list(inputs)}"
        )
    return inputs


def _embedding_output(
    shapes: dict[str, tuple[int, ...]], config: _Config, options: _Options, sentence: SentenceConfig
) -> tuple[str, tuple[int, ...]]:
    """The output that holds a text's vector or its tokens' vectors, and its shape from `_output_shapes`."""
    head = next((name for name in config.architectures or () if name.endswith(_SCORING_HEADS)), None)
    names = [
        name
        for name, shape in shapes.items()
        if shape and shape[-1] > 1 and (_VECTORS.search(name) or not (head or _SCORES.search(name)))
    ]
    tokens = [name for name in names if shapes[name][:-1] == (-1,)]
    tokens.sort(key=lambda name: name not in ("last_hidden_state", "token_embeddings"))
    pooled = [] if options.pooling else [name for name in names if len(shapes[name]) == 1]
    # BERT's `pooler_output` is trained for another task, and is never what a pooling file describes.
    others = (name for name in pooled if name != "pooler_output" or not sentence.poolings())
    chosen = next(iter([name for name in pooled if name in _FINISHED_OUTPUTS] + tokens), None) or next(others, None)
    if chosen is None:
        found = ", ".join(f"{name!r} {['batch', *shape]}" for name, shape in shapes.items()).replace("'batch'", "batch")
        wanted = "[batch, tokens, size]" + ("" if options.pooling else " or [batch, size]")
        raise LoadError(
            f"text_embedder needs an output of embeddings, {wanted}; the model gives {found or 'no floats'}"
            + (f", and config.json says that it is a {head}" if head else "")
        )
    return chosen, shapes[chosen]
