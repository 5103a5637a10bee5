"""A request for a text task, in the one form that the dialects write, the front splits and a worker reads."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from edge.core.errors import BadRequest, TooLarge
from edge.core.task import TASK_INPUT
from edge.core.tensors import Signature, TensorSpec

EMBEDDER, RERANKER, CLASSIFIER = TEXT_TASKS = ("text_embedder", "reranker", "text_classifier")
#: In one request. It is OpenAI's limit, and twice what Cohere advises.
MAX_TEXTS = 2048
#: A query goes to the worker again with each text.
MAX_QUERY_BYTES = 64 * 1024
MAX_CHUNKS = 64

OPTIONS_INPUT = "edge.options"
#: A caller's request has one element of options, and a part that goes to a worker has one for each text.
#: `values` has a text's vector or scores, unless `problem` says why not. `tokens` is then TOO_LONG or 0.
TEXT_SIGNATURE = Signature(
    inputs=(TensorSpec(TASK_INPUT, "BYTES", (-1,)), TensorSpec(OPTIONS_INPUT, "BYTES", (-1,))),
    outputs=(
        TensorSpec("values", "FP32", (-1, -1)),
        TensorSpec("tokens", "INT32", (-1,)),
        TensorSpec("problem", "BYTES", (-1,)),
    ),
)
TOO_LONG = -1

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]


class TextOptions(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    action: Literal["embed", "score"]
    #: What each element is: a text, a JSON array of token ids, or a JSON array of one text or two.
    form: Literal["text", "ids", "pair"] = "text"

    #: None is the model's own choice, for these five. A text that is too long and is not truncated is refused.
    truncate: bool | None = None
    cuts_left: bool | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    activation: Literal["none", "sigmoid", "softmax"] | None = None
    #: The values after these are zero, and take no part in normalising.
    dimensions: Count | None = None

    #: Each text is scored as the second of a pair with this.
    query: str | None = None
    #: With either, a text that does not fit beside the query is scored in chunks, and its best score counts.
    max_chunks: Count | None = None
    max_text_tokens: Count | None = None

    @property
    def is_chunked(self) -> bool:
        return bool(self.max_chunks or self.max_text_tokens)


class TextTooLong(TooLarge):
    """A text has more tokens than the model reads, and its caller did not ask for it to be cut."""


class NoText(BadRequest):
    """A request has no text, or an empty one."""


def decode_options(data: bytes | memoryview) -> TextOptions:
    try:
        return _decode_options(data)
    except msgspec.DecodeError as error:
        raise BadRequest(f"{OPTIONS_INPUT}: {error}") from None


def check_count(count: int) -> None:
    if not count:
        raise NoText("the request has no texts")
    if count > MAX_TEXTS:
        raise TooLarge(f"the request has {count} texts; send at most {MAX_TEXTS} at a time")


_decode_options = msgspec.json.Decoder(TextOptions).decode
