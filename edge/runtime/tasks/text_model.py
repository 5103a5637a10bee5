"""What the text handlers share: a model's tokenizer and limit, and the way from texts to its input tensors."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from edge.core.errors import LoadError
from edge.core.task import Task
from edge.core.tensors import Signature, TensorSpec, numpy_dtype
from edge.core.texts import TEXT_SIGNATURE, Count, TextOptions
from edge.handler import BadInput
from edge.runtime.model import Arrays, Model, RunFailure
from edge.runtime.tasks.sidecars import Sidecars
from edge.runtime.tasks.token_template import Tokens, cut_to_fit
from edge.runtime.tasks.tokenization import NO_LIMIT, Tokenizer, read_tokenizer_config

Vector = NDArray[Any]

SENTENCE = "The quick brown fox jumps over the lazy dog. "
_INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
#: These number their positions from the one after the padding token's number, which is 1.
_OFFSET_POSITIONS = (
    "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "data2vec-text", "longformer",
    "mpnet", "xmod",
)  # fmt: skip
#: The longest text that is taken when nothing gives the model's limit.
_ASSUMED_TOKENS = 512


class TooLong(BadInput):
    """The text would have to be cut."""


class Limits(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    """The `handlerOptions` that every text handler has."""

    max_tokens: Annotated[int, Meta(ge=4, le=NO_LIMIT)] | None = None
    max_batch_tokens: Count | None = None
    truncate: bool = False


class ModelConfig(Struct, frozen=True):
    """What is used of `config.json`. Its other keys shaped the graph."""

    model_type: str = ""
    architectures: list[str] | None = None
    problem_type: str | None = None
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


class TextModel:
    """A subclass says how a text becomes rows of tokens, and a row of the outputs becomes its values.

    With `preprocess` and `postprocess` it is a handler of files, and `TextBatches` uses it for the text routes.
    """

    name: ClassVar[str]
    #: How a file is treated, which can give no options.
    file_options: ClassVar[TextOptions]

    def __init__(
        self,
        model: Model,
        files: Sidecars,
        limits: Limits,
        trained_tokens: int | None = None,
        tokenizer_overrides: dict[str, Any] | None = None,
    ) -> None:
        self.model = model
        self._inputs = _text_inputs(self.name, model.signature)
        self.fixed_length = max((self._inputs["input_ids"].shape or (-1,))[-1], 0)
        if self.fixed_length and "attention_mask" not in self._inputs:
            raise LoadError(f"{self.name} needs an attention_mask input to fill this model's fixed length")
        self.config = config = files.read_json("config.json", ModelConfig) or ModelConfig()
        self.tokenizer_config = saved = read_tokenizer_config(files, tokenizer_overrides or {})
        trained = trained_tokens or min(filter(None, (config.limit, saved.limit)), default=None)
        limit = min(filter(None, (limits.max_tokens or trained, self.fixed_length)), default=None)
        self._knows_limit, self.max_tokens = limit is not None, limit or _ASSUMED_TOKENS
        self.max_batch_tokens, self._truncates = limits.max_batch_tokens, limits.truncate
        self.tokenizer = Tokenizer(files, saved, model_type=config.model_type, vocab_size=config.vocab_size)
        #: By the number of texts.
        self.templates = {1: self.tokenizer.template(1)}
        self.pads_left = False
        #: `finish_loading` finds these: the values for one text, and whether padding leaves them as they are.
        self.width, self.pads = 0, False

    def encode(self, text: str, options: TextOptions) -> list[Tokens]:
        """One row, or one for each chunk of the text. Raises BadInput."""
        raise NotImplementedError

    def finish(self, outputs: Mapping[str, NDArray[Any]], row: int, tokens: Tokens, options: TextOptions) -> Vector:
        """At most `width` values. Raises BadInput."""
        raise NotImplementedError

    def finish_loading(self) -> None:
        """The last step of a subclass's constructor."""
        self.width = len(self._alone(self.encode(self.as_file(SENTENCE), self.file_options)[0]))
        may_pad = bool(self.model.batching.size) and "attention_mask" in self._inputs
        self.pads = may_pad and self._padding_is_masked()

    def task(self) -> Task:
        return Task(self.name, signature=TEXT_SIGNATURE, max_tokens=self.max_tokens)

    def as_file(self, text: str) -> str:
        """A file for this handler, made of any text."""
        return text

    def sample(self) -> bytes:
        """Long enough to be cut, so that a limit above the model's own is found at load."""
        return self.as_file(SENTENCE * (min(self.max_tokens, 2048) // 8 + 1 if self._knows_limit else 1)).encode()

    def preprocess(self, data: bytes) -> dict[str, Any]:
        if data.startswith((b"\xff\xfe", b"\xfe\xff")) or (len(data) > 1 and data[:2].count(0) == 1):
            raise BadInput("the text is UTF-16; send it as UTF-8")
        try:
            text = data.decode("utf-8-sig").strip()
        except UnicodeDecodeError as error:
            raise BadInput(f"the text is not UTF-8, at byte {error.start + len(data) - len(error.object)}") from None
        (tokens,) = self.encode(text, self.file_options)
        length = min(_bucket(len(tokens.ids)), self.max_tokens) if self.pads else 0
        return {**self.inputs([tokens], length), "_tokens": tokens}

    def postprocess(self, outputs: Mapping[str, Any]) -> Any:
        return self.finish(outputs, 0, outputs["_tokens"], self.file_options)

    def tokenize(self, texts: Sequence[str], options: TextOptions) -> Tokens:
        """One text or a pair, as one row."""
        keeps_end = self._keeps_end(options)
        # One token more shows that a text is too long.
        return self.fit([self.tokenizer.ids(text, self.max_tokens + 1, keeps_end=keeps_end) for text in texts], options)

    def fit(self, texts: Sequence[list[int]], options: TextOptions) -> Tokens:
        template = self.templates[len(texts)]
        room = max(self.max_tokens - template.special_count, 0)
        if sum(map(len, texts)) > room:
            subject = f"the {'pair' if len(texts) > 1 else 'text'} has over {self.max_tokens} tokens"
            if not self._knows_limit:
                raise TooLong(
                    f"{subject}, and no file gives this model's limit; send less, or set maxTokens under handlerOptions"
                )
            if not (self._truncates if options.truncate is None else options.truncate):
                raise TooLong(f"{subject}, which is all that this model reads; send less, or set truncate to true")
            texts = cut_to_fit(texts, room, keeps_end=self._keeps_end(options))
        tokens = template.join(texts)
        if not tokens.ids:
            raise BadInput("the text has no tokens")
        return tokens

    def inputs(self, rows: Sequence[Tokens], length: int = 0) -> Arrays:
        """Padded to `length`, or else to the longest row."""
        length = self.fixed_length or length or max(len(tokens.ids) for tokens in rows)
        arrays = {}
        for name, spec in self._inputs.items():
            filler = (self.config.pad_token_id or 0) if name == "input_ids" else 0
            arrays[name] = array = np.full((len(rows), length), filler, numpy_dtype(spec.datatype))
            for row, tokens in enumerate(rows):
                start = length - len(tokens.ids) if self.pads_left else 0
                array[row, start : start + len(tokens.ids)] = self._column(name, tokens)
        return arrays

    def _column(self, name: str, tokens: Tokens) -> Any:
        if name == "position_ids":
            return np.arange(len(tokens.ids)) + self.config.first_position
        return {"input_ids": tokens.ids, "attention_mask": 1, "token_type_ids": tokens.type_ids}[name]

    def _keeps_end(self, options: TextOptions) -> bool:
        return self.tokenizer.cuts_left if options.cuts_left is None else options.cuts_left

    def _alone(self, tokens: Tokens, length: int = 0) -> Vector:
        raw = TextOptions(self.file_options.action, activation="none")
        return self.finish(self.model.run(self.inputs([tokens], length)), 0, tokens, raw)

    def _padding_is_masked(self) -> bool:
        """An `attention_mask` input is no proof that the graph heeds it everywhere."""
        for text in ("Yes.", SENTENCE):
            (tokens,) = self.encode(self.as_file(text), self.file_options)
            try:
                plain, padded = self._alone(tokens), self._alone(tokens, min(len(tokens.ids) + 24, self.max_tokens))
            except RunFailure as failure:
                if failure.kind == "fatal":
                    raise
                return False
            if not np.linalg.norm(plain - padded) <= 2e-3 * np.linalg.norm(plain):
                return False
        return True


def _bucket(tokens: int) -> int:
    """16, 32, 48, 64, 96, 128, 192... A file is made ready alone, and shares a run with those of the same shape."""
    step = max(16, (1 << (tokens - 1).bit_length()) // 4)
    return -(-tokens // step) * step


def _text_inputs(handler: str, signature: Signature) -> dict[str, TensorSpec]:
    inputs = {spec.name: spec for spec in signature.inputs if not spec.optional}
    if "input_ids" not in inputs or not inputs.keys() <= set(_INPUT_NAMES):
        raise LoadError(f"{handler} feeds input_ids, and may feed {', '.join(_INPUT_NAMES[1:])}; found {list(inputs)}")
    return inputs
