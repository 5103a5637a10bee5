"""The built-in `text_embedder`: a text in, one vector out."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from edge.core.errors import LoadError, quoted
from edge.core.spec import ModelSpec
from edge.core.task import Task
from edge.core.texts import EMBEDDER, TextOptions
from edge.handler import BadInput
from edge.runtime.model import Model
from edge.runtime.tasks.sentence_config import SentenceConfig
from edge.runtime.tasks.sentence_layers import POOLINGS, unit_length
from edge.runtime.tasks.sidecars import Sidecars, read_options
from edge.runtime.tasks.text_model import SENTENCE, Limits, ModelConfig, TextModel, Vector
from edge.runtime.tasks.token_template import Tokens

#: Outputs that are the finished vector of a text.
_FINISHED_OUTPUTS = ("sentence_embedding", "text_embeds")
_SCORES = re.compile("logit|score|prob|label", re.IGNORECASE)
_VECTORS = re.compile("embed|hidden", re.IGNORECASE)
_SCORING_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice")
_FOREIGN_IDS = (
    "token ids must come from this model's own tokenizer. LangChain's OpenAIEmbeddings sends OpenAI's unless it is "
    "given check_embedding_ctx_length=False"
)

Pooling = Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]


class _Options(Limits, frozen=True):
    pooling: Pooling | None = None
    normalize: bool | None = None


class TextEmbedder(TextModel):
    """Tokenises, pools and projects as sentence-transformers does for the files beside the model."""

    name = EMBEDDER
    file_options = TextOptions("embed", truncate=True)

    def __init__(self, spec: ModelSpec, model: Model) -> None:
        options = read_options(spec, _Options)
        self._sentence = sentence = SentenceConfig(Sidecars.of(spec))
        super().__init__(model, sentence.transformer_files, options, sentence.max_tokens, sentence.tokenizer_overrides)
        self._normalize = not sentence.length_matters if options.normalize is None else options.normalize
        #: By prompt, the tokens that are not pooled.
        self._unpooled = {
            prompt: 0 if not prompt or sentence.pools_prompt else self._count_prompt(prompt)
            for prompt in sentence.prompts.values()
        }
        self._output, shape = _embedding_output(self._output_shapes(), self.config, options, sentence)
        self._poolings: tuple[str, ...] = ()
        if len(shape) == 2:
            self._poolings = (options.pooling,) if options.pooling else sentence.poolings()
            if not self._poolings:
                raise LoadError(
                    "no file says how this model's tokens are pooled: add its 1_Pooling/config.json, or set "
                    f"`pooling` under handlerOptions to one of {', '.join(POOLINGS)}"
                )
            self._layers = sentence.layers(shape[1] * len(self._poolings))
        elif self._unpooled[sentence.prompts[None]]:
            raise LoadError(self._pooled_prompt)
        else:
            self._layers = sentence.missing_layers(self._output, shape[0])
            # Such a graph may take the last position for the last token.
            self.pads_left = self.tokenizer_config.padding_side == "left"
        self.finish_loading()

    def task(self) -> Task:
        return structs.replace(super().task(), pooling="+".join(self._poolings))

    def encode(self, text: str, options: TextOptions) -> list[Tokens]:
        if options.action != "embed" or options.form == "pair":
            raise BadInput("this model gives embeddings, not scores")
        if options.dimensions and options.dimensions > self.width:
            raise BadInput(f"dimensions is {options.dimensions}, but this model's vectors have {self.width}")
        if options.form == "ids":
            return [self.fit([self._given_ids(text, options)], options)]
        prompt = self._sentence.prompts.get(options.prompt_name)
        if prompt is None:
            known = ", ".join(quoted(name) for name in self._sentence.prompts if name is not None) or "none"
            raise BadInput(f"this model has no prompt called {quoted(options.prompt_name)}; it has {known}")
        tokens = self.tokenize([self._cased(prompt + text.strip())], options)
        tokens.unpooled = self._unpooled[prompt]
        if len(tokens.ids) <= tokens.unpooled:
            raise BadInput("the text has no tokens")
        return [tokens]

    def finish(self, outputs: Mapping[str, NDArray[Any]], row: int, tokens: Tokens, options: TextOptions) -> Vector:
        vector: Vector = outputs[self._output][row].astype(np.float32, copy=False)
        if self._poolings:
            first, end = tokens.unpooled, len(tokens.ids)
            positions = np.arange(first + 1, end + 1, dtype=np.float32)
            vector = np.concatenate([POOLINGS[mode](vector[first:end], positions) for mode in self._poolings])
        elif tokens.unpooled:
            raise BadInput(self._pooled_prompt)
        for layer in self._layers:
            vector = layer(vector)
        vector = vector[: self._sentence.kept_width][: options.dimensions]
        is_normalized = self._normalize if options.normalize is None else options.normalize
        return unit_length(vector) if is_normalized else vector

    @property
    def _pooled_prompt(self) -> str:
        return f"include_prompt is false, but output {self._output!r} is pooled with the prompt in it"

    def _cased(self, text: str) -> str:
        return text.lower() if self._sentence.lower_case else text

    def _given_ids(self, text: str, options: TextOptions) -> list[int]:
        """Without the special tokens around them, which callers may or may not have added."""
        if options.prompt_name is not None:
            raise BadInput("a prompt cannot be put before token ids")
        try:
            ids = msgspec.json.decode(text, type=list[int])
        except msgspec.DecodeError as error:
            raise BadInput(f"expected token ids: {error}") from None
        if not ids:
            raise BadInput("the text has no tokens")
        for number in (min(ids), max(ids)):
            if not 0 <= number < self.tokenizer.size:
                raise BadInput(f"{quoted(number)} is not one of the {self.tokenizer.size} tokens; {_FOREIGN_IDS}")
        return self.templates[1].strip(ids)

    def _count_prompt(self, prompt: str) -> int:
        """The tokens before the text's own."""
        ids = self.tokenize([self._cased(prompt)], self.file_options).ids
        return len(ids) - bool(ids and ids[-1] in self.tokenizer.special_ids)

    def _output_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each float output for one text, without the batch axis; -1 is the number of tokens."""
        runs = []
        for text in ("Yes", SENTENCE):
            inputs = self.inputs(self.encode(text, self.file_options))
            runs.append((inputs["input_ids"].shape[1], self.model.run(inputs)))
        shapes = {}
        for spec in self.model.signature.outputs:
            short, long = (outputs[spec.name].shape for _, outputs in runs)
            by_token = (short[1:2], long[1:2]) == tuple((length,) for length, _ in runs)
            if "FP" in spec.datatype or spec.datatype == "BF16":
                is_token_axis = by_token and (len(long) > 2 or short != long)
                shapes[spec.name] = (-1, *long[2:]) if is_token_axis else long[1:]
        return shapes


def _embedding_output(
    shapes: dict[str, tuple[int, ...]], config: ModelConfig, options: _Options, sentence: SentenceConfig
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
