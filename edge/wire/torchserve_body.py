"""Finds the data in the body of a `/predictions` call, and decodes it for a model with or without a handler."""

from urllib.parse import unquote_to_bytes

import multipart  # type: ignore[import-untyped]

from edge.errors import BadRequest, quoted
from edge.tensors import Signature, Tensor
from edge.wire.torchserve import Form, check_json, decode_json, wrap_file

_DATA_FIELDS = ("data", "body")
_MAX_PARTS = 64
_UNQUOTE_BYTES = 16 * 1024


def decode_body(body: bytes, content_type: str, signature: Signature, handler: str | None) -> tuple[list[Tensor], Form]:
    """`handler` is the model's setting of that name. Raises only EdgeError, and is safe to call from any thread."""
    data, media_type = _unwrapped(body, content_type)
    if handler is None:
        return decode_json(data, signature)
    if media_type == "application/json" or media_type.endswith("+json"):
        # A user's handler gives JSON its own meaning. For a built-in one, each string is a file.
        if not handler.endswith(".py"):
            return decode_json(data, signature)
        check_json(data)
    return wrap_file(data, signature)


def _unwrapped(body: bytes, content_type: str) -> tuple[bytes, str]:
    media_type, options = multipart.parse_options_header(content_type)
    if media_type == "multipart/form-data":
        return _chosen_part(body, options.get("boundary", ""))
    # `curl -d` and `--data-binary` claim this type for any body, so only the field's name shows a real form.
    if media_type == "application/x-www-form-urlencoded" and body.startswith((b"data=", b"body=")):
        return _unquoted(body[5:].partition(b"&")[0]), ""
    return body, media_type


def _unquoted(text: bytes) -> bytes:
    """In pieces, because on megabytes of escapes the library holds the GIL for seconds."""
    pieces, start = [], 0
    while start < len(text):
        end = start + _UNQUOTE_BYTES
        if (cut_escape := text.find(b"%", end - 2, end)) >= 0:
            end = cut_escape
        pieces.append(unquote_to_bytes(text[start:end].replace(b"+", b" ")))
        start = end
    return b"".join(pieces)


def _chosen_part(body: bytes, boundary: str) -> tuple[bytes, str]:
    parts: list[tuple[multipart.MultipartSegment, list[bytes]]] = []
    try:
        with multipart.PushMultipartParser(boundary, max_segment_count=_MAX_PARTS) as parser:
            for event in parser.parse(body):
                if isinstance(event, multipart.MultipartSegment):
                    parts.append((event, []))
                elif event:
                    parts[-1][1].append(event)
    except multipart.MultipartError as error:
        raise BadRequest(f"the multipart body cannot be read: {quoted(error, 120)}") from None
    named = [part for part in parts if part[0].name in _DATA_FIELDS]
    chosen = named or [part for part in parts if part[0].filename is not None]
    if len(chosen) != 1:
        found = ", ".join(quoted(segment.name, 30) for segment, _ in parts[:8]) or "none"
        raise BadRequest(f"expected one form field called 'data' or 'body', or one file; the fields are {found}")
    segment, chunks = chosen[0]
    return b"".join(chunks), segment.content_type or ""
