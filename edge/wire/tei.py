"""The API of Hugging Face's text-embeddings-inference (TEI)."""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct

from edge.core.call import Call, Reply
from edge.core.errors import BadRequest, EdgeError
from edge.core.inference import InferRequest, ModelFacts, Outcome
from edge.core.spec import ModelSpec
from edge.core.tensors import unpack_strings
from edge.core.texts import CLASSIFIER, EMBEDDER, RERANKER, Count, NoText, TextOptions, check_count
from edge.wire.oip import error_reply
from edge.wire.texts import TextEndpoint, json_numbers, list_reply, ranked, rows, text_request, texts_or_ids

_PREDICTION_BYTES = 48


class _Cutting(Struct, frozen=True, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    @property
    def cuts_left(self) -> bool | None:
        return None if self.truncation_direction is None else self.truncation_direction.lower() == "left"


class EmbedRequest(_Cutting, frozen=True):
    inputs: str | list[str | int | list[int]]
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: Count | None = None


class RerankRequest(_Cutting, frozen=True):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class PredictParameters(Struct, frozen=True):
    """What `huggingface_hub` sends for text classification. It expects a list for each text, even for one."""

    top_k: Count | None = None
    function_to_apply: Literal["none", "sigmoid", "softmax"] | None = None


class PredictRequest(_Cutting, frozen=True):
    """`inputs` is a text, a pair of texts, or a list of lists that each hold one text or two."""

    inputs: str | list[str | list[str]]
    raw_scores: bool = False
    parameters: PredictParameters | None = None


class Rank(Struct, frozen=True):
    index: int
    score: float
    text: str | None = None


class Prediction(Struct, frozen=True):
    score: float
    label: str


class TeiError(Struct, frozen=True):
    error: str
    error_type: Literal["Empty", "Validation", "Overloaded", "Backend", "Unhealthy"]


class _TeiEndpoint(TextEndpoint):
    def encode_error(self, call: Call, error: EdgeError) -> Reply:
        return encode_error(error)


class EmbedEndpoint(_TeiEndpoint):
    """`/embed`."""

    tasks = (EMBEDDER,)

    def decode(self, call: Call, body: bytes, model: tuple[ModelSpec, ModelFacts] | None) -> InferRequest:
        given = self.read(call, body, _EMBED)
        elements, are_ids = texts_or_ids(given.inputs)
        call.memo = given.dimensions
        options = TextOptions(
            "embed",
            "ids" if are_ids else "text",
            given.truncate,
            given.cuts_left,
            normalize=given.normalize,
            prompt_name=given.prompt_name,
            dimensions=given.dimensions,
        )
        return text_request(call, elements, options)

    def encode(self, call: Call, outcome: Outcome) -> Reply:
        return list_reply(b"[", map(json_numbers, rows(outcome, call.memo)), b"]", 3 * len(outcome.outputs[0].data))


class RerankEndpoint(_TeiEndpoint):
    """`/rerank`."""

    tasks = (RERANKER,)

    def decode(self, call: Call, body: bytes, model: tuple[ModelSpec, ModelFacts] | None) -> InferRequest:
        given = self.read(call, body, _RERANK)
        call.memo = given.return_text
        activation: Literal["none"] | None = "none" if given.raw_scores else None
        options = TextOptions(
            "score", "text", given.truncate, given.cuts_left, activation=activation, query=given.query
        )
        return text_request(call, given.texts, options)

    def encode(self, call: Call, outcome: Outcome) -> Reply:
        order, sent = ranked(outcome.outputs[0].data), outcome.request.inputs[0].data

        def items() -> Iterable[bytes]:
            texts = unpack_strings(sent) if call.memo else None
            for index, score in order:
                text = {"text": texts[index].decode()} if texts else {}
                yield msgspec.json.encode({"index": index, **text, "score": score})

        return list_reply(b"[", items(), b"]", len(sent) if call.memo else 0)


class PredictEndpoint(_TeiEndpoint):
    """`/predict`."""

    tasks = (CLASSIFIER, RERANKER)

    def decode(self, call: Call, body: bytes, model: tuple[ModelSpec, ModelFacts] | None) -> InferRequest:
        given = self.read(call, body, _PREDICT)
        inputs, parameters = [given.inputs] if isinstance(given.inputs, str) else given.inputs, given.parameters
        check_count(len(inputs))
        is_batch = not all(isinstance(each, str) for each in inputs)
        elements = inputs if is_batch else [inputs]
        if any(isinstance(each, str) or len(each) > 2 for each in elements):
            raise BadRequest('expected a text, a pair ["one", "two"], or a batch [["one"], ["two", "three"], ...]')
        call.memo = is_batch or parameters is not None, parameters and parameters.top_k
        activation = "none" if given.raw_scores else parameters.function_to_apply if parameters else None
        options = TextOptions("score", "pair", given.truncate, given.cuts_left, activation=activation)
        return text_request(call, elements, options)

    def encode(self, call: Call, outcome: Outcome) -> Reply:
        assert outcome.facts is not None and outcome.facts.task is not None
        (is_batch, most), labels = call.memo, outcome.facts.task.labels
        items = (
            msgspec.json.encode([{"score": score, "label": labels[index]} for index, score in ranked(row, most)])
            for row in rows(outcome)
        )
        about_bytes = len(outcome.outputs[0].data) // 4 * _PREDICTION_BYTES
        return list_reply(b"[" * is_batch, items, b"]" * is_batch, about_bytes)


def encode_error(error: EdgeError) -> Reply:
    kind = "Validation" if error.status < 500 else "Overloaded" if error.status == 503 else "Backend"
    return error_reply(error, "error", {"error_type": "Empty" if isinstance(error, NoText) else kind})


_EMBED = msgspec.json.Decoder(EmbedRequest)
_RERANK = msgspec.json.Decoder(RerankRequest)
_PREDICT = msgspec.json.Decoder(PredictRequest)
