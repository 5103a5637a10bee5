"""What the text dialects share: reading a body, making the request, and writing the rows of a reply."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

import msgspec

from edge._native.tensor_json import count_commas, write
from edge.core.call import Call, Endpoint, Reply
from edge.core.errors import BadRequest, TooLarge
from edge.core.inference import InferRequest, Outcome
from edge.core.task import TASK_INPUT
from edge.core.tensors import Tensor, pack_strings
from edge.core.texts import MAX_QUERY_BYTES, MAX_TEXTS, OPTIONS_INPUT, NoText, TextOptions, check_count

T = TypeVar("T")
#: Given the name that a caller wrote, if any, and the tasks that would do, it gives a model's name or raises EdgeError.
ChooseModel = Callable[[str, Sequence[str]], str]

#: Decoding holds the GIL, for a time that goes by the number of values.
_MAX_COMMAS = 1_000_000
_VALUE_BYTES = 96
#: A longer reply is made as it is sent, in pieces of about the second size.
_WHOLE_REPLY_BYTES, _PIECE_BYTES = 1 << 20, 256 * 1024
_LONE_SURROGATE = re.compile(rb"\\ud(?:[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f]..)", re.IGNORECASE)
_SEARCHED_BYTES = 4 << 20
_JSON_TYPE = b"content-type: application/json\r\n"


class TextEndpoint(Endpoint):
    """A route whose model is named in the body or the query, or is the only one that can do the job."""

    #: Those that can answer it, best first.
    tasks: tuple[str, ...] = ()

    def __init__(self, method: str, choose_model: ChooseModel) -> None:
        super().__init__(method)
        self._choose_model = choose_model

    def read(self, call: Call, body: bytes, decoder: msgspec.json.Decoder[T]) -> T:
        """Also sets the call's model."""
        if count_commas(body) > _MAX_COMMAS:
            raise TooLarge(f"the body has over {_MAX_COMMAS} commas; send at most {MAX_TEXTS} texts at a time")
        try:
            envelope = decoder.decode(body.removeprefix(codecs.BOM_UTF8))
        except UnicodeDecodeError:
            raise BadRequest("the body is not valid UTF-8") from None
        except msgspec.ValidationError as error:
            raise BadRequest(str(error)[:300]) from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadRequest(_why_not_json(body, error)) from None
        call.model = self._choose_model(getattr(envelope, "model", None) or call.model, self.tasks)
        return envelope

    def decoding_bytes(self, call: Call, body: bytes) -> int:
        # A text with one wide character takes four bytes for each, and is then copied twice.
        return 6 * len(body) + _VALUE_BYTES * min(count_commas(body), _MAX_COMMAS)


def _why_not_json(body: bytes, error: Exception) -> str:
    # The decoder may call such a body truncated.
    if found := _LONE_SURROGATE.search(body, 0, _SEARCHED_BYTES):
        return f"byte {found.start()} starts half of a surrogate pair, as when a text is cut inside an emoji"
    return f"{str(error)[:300]}; expected a JSON object, in UTF-8"


def text_request(call: Call, elements: Sequence[str | Sequence[Any]], options: TextOptions) -> InferRequest:
    """The elements are texts, or else what `options.form` says."""
    check_count(len(elements))
    if options.query is None:
        if (place := next((place for place, each in enumerate(elements) if _is_empty(each)), None)) is not None:
            raise NoText(f"text {place} is empty" if len(elements) > 1 else "the text is empty")
    elif not options.query:
        raise NoText("the query is empty")
    if (size_bytes := len((options.query or options.prompt_name or "").encode())) > MAX_QUERY_BYTES:
        subject = "query" if options.query else "prompt_name"
        raise TooLarge(f"the {subject} has {size_bytes} bytes; the most is {MAX_QUERY_BYTES}")
    data = pack_strings(each.encode() if isinstance(each, str) else msgspec.json.encode(each) for each in elements)
    inputs = [
        Tensor(TASK_INPUT, "BYTES", (len(elements),), data),
        Tensor(OPTIONS_INPUT, "BYTES", (1,), pack_strings([msgspec.json.encode(options)])),
    ]
    return InferRequest(call.model, call.version, inputs)


def _is_empty(element: str | Sequence[Any]) -> bool:
    return not element or (not isinstance(element, str) and all(each == "" for each in element))


def texts_or_ids(given: str | list[Any]) -> tuple[list[Any], bool]:
    """An embedding request's texts as a list, and whether each is a list of token ids."""
    kinds = {str} if isinstance(given, str) else set(map(type, given))
    if len(kinds) > 1:
        raise BadRequest("expected a text, a list of texts, a list of token ids or a list of such lists, not a mixture")
    return [given] if isinstance(given, str) or kinds == {int} else given, kinds != {str}


def rows(outcome: Outcome, width: int | None = None) -> Iterator[memoryview]:
    """Each text's values as FP32, or the first `width` of them."""
    values = outcome.outputs[0]
    data, row_bytes = memoryview(values.data), 4 * values.shape[1]
    return (data[at : at + row_bytes][: width and 4 * width] for at in range(0, len(data), row_bytes))


def json_numbers(values: memoryview) -> bytes:
    """An array, with the shortest digits that give each FP32 value back."""
    return write(values, "FP32")


def ranked(values: memoryview | bytes, most: int | None = None) -> list[tuple[int, msgspec.Raw]]:
    """The places of FP32 scores with the scores as JSON, best first."""
    scores = memoryview(values).cast("f")
    numbers = json_numbers(memoryview(values))[1:-1].split(b",")
    order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    return [(place, msgspec.Raw(numbers[place])) for place in islice(order, most)]


def token_count(outcome: Outcome) -> int:
    """That the model read, special tokens and prompts included."""
    return sum(memoryview(outcome.outputs[1].data).cast("i"))


def list_reply(head: bytes, items: Iterable[bytes], tail: bytes, about_bytes: int) -> Reply:
    """The items, with commas between them, between the two ends."""
    reply = Reply(200, _JSON_TYPE, [])
    if about_bytes <= _WHOLE_REPLY_BYTES:
        reply.chunks = [b"%b%b%b" % (head, b",".join(items), tail)]
    else:
        reply.pieces = _pieces(head, iter(items), tail)
    return reply


def _pieces(head: bytes, items: Iterator[bytes], tail: bytes) -> Iterator[bytes]:
    piece = bytearray(head + next(items))
    for part in chain((b"," + item for item in items), [tail]):
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
        piece += part
    yield bytes(piece)
