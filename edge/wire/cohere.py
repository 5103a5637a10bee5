"""Cohere's rerank API, in both of its versions."""

import uuid
from typing import Any

import msgspec
from msgspec import Struct

from edge._native.tensor_json import check_text
from edge.core.call import Call, Reply
from edge.core.errors import BadRequest, EdgeError, quoted
from edge.core.inference import InferRequest, ModelFacts, Outcome
from edge.core.spec import ModelSpec
from edge.core.tensors import pack_strings
from edge.core.texts import RERANKER, Count, TextOptions, check_count
from edge.wire.oip import error_reply
from edge.wire.texts import TextEndpoint, list_reply, ranked, text_request, token_count

_DEFAULT_CHUNKS, _DEFAULT_DOCUMENT_TOKENS = 10, 4096


class RerankV1Request(Struct, frozen=True):
    query: str
    #: Fields stay as they were written, since arrays in arrays would take many times their size.
    documents: list[str | dict[str, msgspec.Raw]]
    model: str | None = None
    top_n: Count | None = None
    rank_fields: list[str] | None = None
    return_documents: bool | None = None
    max_chunks_per_doc: Count | None = None


class RerankV2Request(Struct, frozen=True):
    query: str
    documents: list[str]
    model: str | None = None
    top_n: Count | None = None
    max_tokens_per_doc: Count | None = None


class RerankResult(Struct, frozen=True):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class Reranking(Struct, frozen=True):
    id: str
    results: list[RerankResult]
    meta: dict[str, Any]


class CohereError(Struct, frozen=True):
    message: str


class _Wanted(Struct, frozen=True):
    """What the reply needs of the request."""

    api_version: str
    top_n: int | None
    #: As JSON, if they are to be returned.
    documents: list[bytes] = []


class _RerankEndpoint(TextEndpoint):
    tasks = (RERANKER,)

    def encode(self, call: Call, outcome: Outcome) -> Reply:
        wanted: _Wanted = call.memo
        items = (
            b'{"index":%d,"relevance_score":%b%b}'
            % (index, bytes(score), b',"document":' + wanted.documents[index] if wanted.documents else b"")
            for index, score in ranked(outcome.outputs[0].data, wanted.top_n)
        )
        meta = {"api_version": {"version": wanted.api_version}, "tokens": {"input_tokens": token_count(outcome)}}
        head, tail = b'{"id":"%b","results":[' % str(uuid.uuid4()).encode(), b'],"meta":%b}' % msgspec.json.encode(meta)
        return list_reply(head, items, tail, sum(map(len, wanted.documents)))

    def encode_error(self, call: Call, error: EdgeError) -> Reply:
        return encode_error(error)


class RerankV1Endpoint(_RerankEndpoint):
    """`/v1/rerank`."""

    def decode(self, call: Call, body: bytes, model: tuple[ModelSpec, ModelFacts] | None) -> InferRequest:
        given = self.read(call, body, _V1)
        check_count(len(given.documents))
        fields = list(dict.fromkeys(given.rank_fields or ["text"]))
        texts = [_text_of(document, fields, place) for place, document in enumerate(given.documents)]
        returned = given.documents if given.return_documents else []
        documents = [msgspec.json.encode({"text": each} if isinstance(each, str) else each) for each in returned]
        try:
            check_text(pack_strings(documents))
        except ValueError:
            raise BadRequest("the body is not valid UTF-8") from None
        call.memo = _Wanted("1", given.top_n, documents)
        options = TextOptions("score", query=given.query, max_chunks=given.max_chunks_per_doc or _DEFAULT_CHUNKS)
        return text_request(call, texts, options)


class RerankV2Endpoint(_RerankEndpoint):
    """`/v2/rerank`."""

    def decode(self, call: Call, body: bytes, model: tuple[ModelSpec, ModelFacts] | None) -> InferRequest:
        given = self.read(call, body, _V2)
        call.memo = _Wanted("2", given.top_n)
        most_tokens = given.max_tokens_per_doc or _DEFAULT_DOCUMENT_TOKENS
        return text_request(call, given.documents, TextOptions("score", query=given.query, max_text_tokens=most_tokens))


def _text_of(document: str | dict[str, msgspec.Raw], fields: list[str], place: int) -> str:
    if isinstance(document, str):
        return document
    texts = []
    for name in fields:
        try:
            texts.append(msgspec.json.decode(document[name], type=str))
        except (KeyError, ValueError):
            advice = "rank_fields names the fields to read"
            raise BadRequest(f"document {place} has no text in {quoted(name)}; {advice}") from None
    return "\n".join(texts)


def encode_error(error: EdgeError) -> Reply:
    return error_reply(error, "message", {})


_V1 = msgspec.json.Decoder(RerankV1Request)
_V2 = msgspec.json.Decoder(RerankV2Request)
