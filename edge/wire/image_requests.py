"""A photo and its request's options, as one element of the detector's `data`, so that it shares a batch like any other.

An element is a file, a line of JSON with the options and then a file, or the body that Hugging Face's clients send:
`{"inputs": BASE64, "parameters": OPTIONS}`. No image and no base64 text starts with a brace.
"""

import re
from collections.abc import Sequence
from typing import Annotated

import msgspec

from edge.core.errors import BadRequest, quoted
from edge.core.tensors import Tensor, pack_strings, unpack_strings
from edge.handler import Field
from edge.wire.torchserve_form import decode_query

PHOTO_TASKS = ("image_classifier", "object_detector")
#: The handlers that read these elements.
TAKE_OPTIONS = ("object_detector",)
_ENVELOPE = re.compile(rb'(?:\xef\xbb\xbf)?\s{0,64}\{\s{0,64}"(?:inputs|parameters)"')
_MOST_LINE_BYTES = 256
#: Each gets a copy of the options, which a list of empty strings would multiply.
_MOST_FILES = 4096


class Options(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    threshold: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None


class _Envelope(msgspec.Struct, frozen=True):
    inputs: str
    parameters: Options | None = None


def is_envelope(data: bytes) -> bool:
    return _ENVELOPE.match(data) is not None


def with_options(files: Tensor, query: bytes, fields: Sequence[Field]) -> Tensor:
    """The files, each with the options among a query's and a form's `fields`. Raises BadRequest."""
    fields = [*decode_query(query).fields, *fields]
    given = [field.data for field in fields if field.name == "threshold"]
    for field in fields:
        if field.name != "threshold" and _resembles(field.name, "threshold"):
            raise BadRequest(f"there is no option {quoted(field.name)}; did you mean 'threshold'?")
    if not given:
        return files
    if len(given) > 1:
        raise BadRequest("threshold is given more than once")
    if files.shape[0] > _MOST_FILES:
        raise BadRequest(f"a request with a threshold may have {_MOST_FILES} images; this has {files.shape[0]}")
    try:
        options = msgspec.convert({"threshold": float(given[0])}, Options)
    except (ValueError, msgspec.ValidationError):
        shown = quoted(given[0][:_MOST_LINE_BYTES].decode(errors="replace"))
        raise BadRequest(f"threshold is {shown}; expected a number from 0 to 1") from None
    line = msgspec.json.encode(options) + b"\n"
    return Tensor(files.name, "BYTES", files.shape, pack_strings(line + each for each in unpack_strings(files.data)))


def _resembles(name: str, option: str) -> bool:
    """Other names are passed over, since a camera may send its own."""
    from difflib import SequenceMatcher

    return len(name) < 2 * len(option) and SequenceMatcher(None, name.lower(), option).ratio() > 0.78


def split_options(element: bytes) -> tuple[bytes, Options]:
    """The file, which may be base64, and its options. Raises BadRequest."""
    options = Options()
    try:
        if element.startswith(b"{") and not is_envelope(element) and b"\n" in element[:_MOST_LINE_BYTES]:
            line, _, element = element.partition(b"\n")
            options = msgspec.json.decode(line, type=Options)
        if not is_envelope(element):
            return element, options
        envelope = msgspec.json.decode(element.decode("utf-8-sig"), type=_Envelope)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadRequest(f"expected an image, or JSON with `inputs` in base64 and `parameters`: {error}") from None
    own = envelope.parameters or Options()
    if own.threshold is not None and options.threshold is not None:
        raise BadRequest("threshold is given more than once")
    return envelope.inputs.encode(), options if own.threshold is None else own
