"""A form's fields on their way to a handler that asks for them: one element of its `form` input, in JSON."""

from collections.abc import Iterable

import msgspec

from edge.core.errors import BadRequest
from edge.handler import Field, Form

FORM_INPUT = "form"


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
