"""What travels with a file between `/predictions` and a handler: a form, a query, and the reply's content type.

A form is one element of the handler's `form` input, in JSON. A query is one of its `query` input, as it is in the URL.
"""

import re
from collections.abc import Iterable
from urllib.parse import parse_qsl

import msgspec

from edge.core.errors import BadRequest
from edge.handler import Field, Form, Query

FORM_INPUT, QUERY_INPUT = "form", "query"
MAX_FIELDS = 64
_MAX_QUERY_BYTES = 1 << 16
_TOKEN = rb"[\w!#$&^.+-]{1,127}"
#: With no comma, even in quotes: a browser takes the last type of a list.
_CONTENT_TYPE = re.compile(rb'%b/%b(?: ?; ?%b=(?:%b|"[\w .+=/-]{0,127}")){0,8}' % ((_TOKEN,) * 4))


class _SentField(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    #: Base64. Left out for the field that is also the request's `data`, so that a large file is sent once.
    data: bytes | None = None
    filename: str | None = None
    content_type: str = ""


def encode_form(fields: Iterable[Field], main: Field | None) -> bytes:
    return msgspec.json.encode(
        [
            _SentField(each.name, None if each is main else each.data, each.filename, each.content_type)
            for each in fields
        ]
    )


def decode_form(encoded: bytes, data: bytes) -> Form:
    """An empty element is an empty form. Raises BadRequest."""
    try:
        sent = msgspec.json.decode(encoded or b"[]", type=list[_SentField])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"input '{FORM_INPUT}' must be a JSON array of fields: {error}") from None
    return Form(
        tuple(
            Field(each.name, data if each.data is None else each.data, each.filename, each.content_type)
            for each in sent
        )
    )


def decode_query(encoded: bytes) -> Query:
    """Raises BadRequest."""
    if len(encoded) > _MAX_QUERY_BYTES or encoded.count(b"&") >= MAX_FIELDS:
        raise BadRequest(f"a query may have {MAX_FIELDS} parameters and {_MAX_QUERY_BYTES} bytes")
    # Latin-1 keeps each byte, so that text which is not UTF-8 is refused where it is read, and not patched up.
    pairs = parse_qsl(encoded.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    return Query(
        tuple(Field(name.encode("latin-1").decode(errors="replace"), value.encode("latin-1")) for name, value in pairs)
    )


def is_content_type(text: bytes) -> bool:
    """Whether it is one media type, and so can stand in a header."""
    return _CONTENT_TYPE.fullmatch(text) is not None
