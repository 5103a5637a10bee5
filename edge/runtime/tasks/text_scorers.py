"""The built-in `text_classifier` and `reranker`: a text or a pair in, scores out."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from edge.core.errors import LoadError
from edge.core.spec import ModelSpec
from edge.core.task import Task
from edge.core.tensors import TensorSpec
from edge.core.texts import CLASSIFIER, MAX_CHUNKS, RERANKER, Count, TextOptions
from edge.handler import BadInput
from edge.runtime.model import Model
from edge.runtime.tasks.classes import ACTIVATIONS, choose_activation, read_labels
from edge.runtime.tasks.sidecars import Sidecars, cannot_apply, read_options
from edge.runtime.tasks.text_model import SENTENCE, Limits, TextModel, Vector
from edge.runtime.tasks.token_template import Tokens
from edge.wire.torchserve import distinct_labels


class _Saved(msgspec.Struct, frozen=True):
    """Keys of the two files that sentence-transformers saves beside a cross-encoder."""

    max_seq_length: Count | None = None
    default_prompt_name: str | None = None


class TextClassifier(TextModel):
    """Scores as transformers' text-classification pipeline does."""

    name = CLASSIFIER
    file_options = TextOptions("score", truncate=True)

    def __init__(self, spec: ModelSpec, model: Model) -> None:
        files = Sidecars.of(spec)
        super().__init__(model, files, read_options(spec, Limits), _saved_length(files))
        self.templates[2] = self.tokenizer.template(2)
        texts = (self.encode(self.as_file(text), self.file_options) for text in ("Yes", SENTENCE))
        runs = [model.run(self.inputs(rows)) for rows in texts]
        output = self._scores_output(runs)
        self._output, samples = output.name, [run[output.name].astype(np.float32).reshape(-1) for run in runs]
        self._activation = choose_activation(self._problem_type(), samples, Path(spec.path), output.name)
        count = len(samples[0])
        self._labels = distinct_labels(read_labels(files, output, count) or [f"LABEL_{n}" for n in range(count)])
        # Such a graph may take the last position for the last token.
        self.pads_left = self.tokenizer_config.padding_side == "left"
        self.finish_loading()

    def task(self) -> Task:
        return structs.replace(super().task(), labels=tuple(self._labels))

    def encode(self, text: str, options: TextOptions) -> list[Tokens]:
        if options.action != "score" or options.form == "ids":
            raise BadInput("this model gives scores, not embeddings")
        if options.query is None:
            return [self.tokenize(_pair(text) if options.form == "pair" else [text], options)]
        if options.is_chunked:
            return self._chunks(options.query, text, options)
        return [self.tokenize([options.query, text], options)]

    def finish(self, outputs: Mapping[str, NDArray[Any]], row: int, tokens: Tokens, options: TextOptions) -> Vector:
        activate = ACTIVATIONS[options.activation] if options.activation else self._activation
        return activate(outputs[self._output][row].astype(np.float32).reshape(-1))

    def postprocess(self, outputs: Mapping[str, Any]) -> Any:
        scores = super().postprocess(outputs)
        return {self._labels[index]: scores[index] for index in np.argsort(-scores, kind="stable")}

    def _problem_type(self) -> str | None:
        return self.config.problem_type

    def _scores_output(self, runs: list[dict[str, NDArray[Any]]]) -> TensorSpec:
        floats = [spec for spec in self.model.signature.outputs if "FP" in spec.datatype or spec.datatype == "BF16"]
        fitting = [
            spec
            for spec in floats
            if (shape := runs[0][spec.name].shape) == runs[1][spec.name].shape and shape[:1] == (1,) and len(shape) <= 2
        ]
        fitting = [spec for spec in fitting if spec.name == "logits"] or fitting
        if len(fitting) != 1 or fitting[0].name in ("pooler_output", "sentence_embedding", "text_embeds"):
            found = ", ".join(f"{spec.name!r} {list(runs[1][spec.name].shape)}" for spec in floats) or "no floats"
            raise LoadError(
                f"{self.name} needs one output of scores, [batch, classes], or one called logits; "
                f"for one text the model gives {found}"
            )
        return fitting[0]

    def _chunks(self, query: str, text: str, options: TextOptions) -> list[Tokens]:
        """As Cohere does: the query takes at most half of the room, and the text goes beside it a piece at a time."""
        template = self.templates[2]
        room = max(self.max_tokens - template.special_count, 2)
        first = self.tokenizer.ids(query, room)
        most_chunks = min(options.max_chunks or MAX_CHUNKS, MAX_CHUNKS)
        most_tokens = min(options.max_text_tokens or room * most_chunks, room * most_chunks)
        second = self.tokenizer.ids(text, most_tokens)[:most_tokens]
        first = first[: max(room // 2, room - len(second))]
        step = max(room - len(first), 1)
        starts = range(0, max(len(second), 1), step)[:most_chunks]
        return [template.join([first, second[start : start + step]]) for start in starts]


class Reranker(TextClassifier):
    """Gives a query and a passage one score, from 0 to 1."""

    name = RERANKER
    file_options = TextOptions("score", form="pair", truncate=True)

    def __init__(self, spec: ModelSpec, model: Model) -> None:
        super().__init__(spec, model)
        if self.width != 1:
            raise LoadError(
                f"{RERANKER} needs one score for a pair, and the model gives {self.width}; use {CLASSIFIER}"
            )

    def as_file(self, text: str) -> str:
        return json.dumps(["Who jumps?", text])

    def postprocess(self, outputs: Mapping[str, Any]) -> Any:
        return TextModel.postprocess(self, outputs)[0]

    def _problem_type(self) -> str | None:
        """Training with one label leaves `regression` in the config, and the rerank APIs promise 0 to 1 even so."""
        return None


def _pair(text: str) -> list[str]:
    try:
        texts = msgspec.json.decode(text, type=list[str])
    except msgspec.DecodeError:
        texts = []
    if len(texts) not in (1, 2):
        raise BadInput('expected a pair of texts as JSON, such as ["a query", "a passage"]')
    return texts


def _saved_length(files: Sidecars) -> int | None:
    """Raises LoadError if sentence-transformers would do more than run the graph."""
    if modules := (files.read_json("modules.json", list[dict[str, Any]]) or [])[1:]:
        raise cannot_apply("modules.json", "type", modules[0].get("type"))
    if prompt_name := (files.read_json("config_sentence_transformers.json", _Saved) or _Saved()).default_prompt_name:
        raise cannot_apply("config_sentence_transformers.json", "default_prompt_name", prompt_name)
    return (files.read_json("sentence_bert_config.json", _Saved) or _Saved()).max_seq_length
