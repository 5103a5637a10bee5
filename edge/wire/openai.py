"""OpenAI's embeddings API."""

from base64 import b64encode
from typing import Literal

import msgspec
from msgspec import Struct

from edge.core.call import Call, Reply
from edge.core.errors import BadRequest, EdgeError, ModelNotFound, Unauthorized
from edge.core.inference import InferRequest, ModelFacts, Outcome
from edge.core.spec import ModelSpec
from edge.core.texts import EMBEDDER, Count, TextOptions, TextTooLong
from edge.wire.oip import error_reply
from edge.wire.texts import TextEndpoint, json_numbers, list_reply, rows, text_request, texts_or_ids, token_count

_CODES = {ModelNotFound: "model_not_found", Unauthorized: "invalid_api_key", TextTooLong: "context_length_exceeded"}


class EmbeddingsRequest(Struct, frozen=True):
    """`truncate` and `prompt_name` are Edge's own, and are as on `/embed`."""

    input: str | list[str | int | list[int]]
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    truncate: bool | None = None
    prompt_name: str | None = None


class Embedding(Struct, frozen=True):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Usage(Struct, frozen=True):
    prompt_tokens: int
    total_tokens: int


class Embeddings(Struct, frozen=True):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage


class OpenAIProblem(Struct, frozen=True):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(Struct, frozen=True):
    error: OpenAIProblem


class EmbeddingsEndpoint(TextEndpoint):
    """`/v1/embeddings`."""

    tasks = (EMBEDDER,)

    def decode(self, call: Call, body: bytes, model: tuple[ModelSpec, ModelFacts] | None) -> InferRequest:
        given = self.read(call, body, _REQUEST)
        elements, are_ids = texts_or_ids(given.input)
        call.memo = given.encoding_format == "base64", given.dimensions
        options = TextOptions(
            "embed",
            "ids" if are_ids else "text",
            given.truncate,
            prompt_name=given.prompt_name,
            dimensions=given.dimensions,
        )
        return text_request(call, elements, options)

    def encode(self, call: Call, outcome: Outcome) -> Reply:
        (is_base64, width), tokens = call.memo, token_count(outcome)
        items = (
            b'{"object":"embedding","index":%d,"embedding":%b}'
            % (index, b'"%b"' % b64encode(row) if is_base64 else json_numbers(row))
            for index, row in enumerate(rows(outcome, width))
        )
        name, usage = msgspec.json.encode(call.model), msgspec.json.encode(Usage(tokens, tokens))
        about_bytes = len(outcome.outputs[0].data) * (2 if is_base64 else 3)
        return list_reply(b'{"object":"list","data":[', items, b'],"model":%b,"usage":%b}' % (name, usage), about_bytes)

    def encode_error(self, call: Call, error: EdgeError) -> Reply:
        return encode_error(error)


def encode_error(error: EdgeError) -> Reply:
    code = _CODES.get(type(error))
    # Clients that split a text when it is too long look for this status.
    error = BadRequest(str(error)) if isinstance(error, TextTooLong) else error
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    reply = error_reply(error, "message", {"type": kind, "param": None, "code": code})
    reply.chunks = [b'{"error":%b}' % bytes(reply.chunks[0])]
    return reply


_REQUEST = msgspec.json.Decoder(EmbeddingsRequest)
