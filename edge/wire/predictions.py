"""TorchServe's inference API: a file or plain JSON in, the model's answer out."""

import re
from typing import Any
from urllib.parse import unquote_to_bytes

import multipart  # type: ignore[import-untyped]

from edge.core.call import Call, Endpoint, Reply
from edge.core.errors import BadRequest, EdgeError, MethodNotAllowed, ModelNotFound, VersionNotFound, quoted
from edge.core.inference import BACKGROUND, InferRequest, ModelFacts, Outcome
from edge.core.spec import ModelSpec
from edge.core.task import TASK_INPUT
from edge.core.tensors import Signature, Tensor, pack_strings
from edge.handler import Field
from edge.wire.image_requests import PHOTO_TASKS, TAKE_OPTIONS, is_envelope, with_options
from edge.wire.json_pieces import is_long
from edge.wire.oip import error_reply
from edge.wire.torchserve import (
    JSON,
    Form,
    check_json,
    count_values,
    decode_json,
    encode_json,
    encode_json_in_pieces,
    encode_results,
    is_long_table,
)
from edge.wire.torchserve_form import FORM_INPUT, MAX_FIELDS, QUERY_INPUT, encode_form, is_content_type

_DATA_FIELDS = ("data", "body")
_UNQUOTE_BYTES = 16 * 1024
_FIELD_NAME = re.compile(rb"[\w.%+\[\]-]{1,200}=")
#: The least urgency of RFC 9218, in the `Priority` header.
_LEAST_URGENT = re.compile(rb"(?:^|,)[ \t]*u=7[ \t]*(?:[,;]|$)")
_SPARSE = re.compile(rb"(?:^|&)sparse=(?:[Tt]rue|1)(?:&|$)")
_NO_HANDLER = (
    "this model has no handler, so it takes its inputs as JSON; to post a file or a text, "
    "set `handler` in its model-config.yaml"
)
#: A handler may echo a caller's HTML or SVG. Opened in a browser, that must not run with this server's origin, where
#: the status page keeps the key. A browser's own player needs the origin, and no script.
_INERT = (
    b"x-content-type-options: nosniff\r\ncontent-security-policy: sandbox allow-same-origin; default-src 'none'; "
    b"media-src 'self'; img-src data:; style-src 'unsafe-inline'\r\n"
)


class PredictionsEndpoint(Endpoint):
    """`/predictions/NAME`. The reply is written in the form that the request had."""

    def decode(self, call: Call, body: bytes, model: tuple[ModelSpec, ModelFacts] | None) -> InferRequest:
        assert model is not None
        spec, facts = model
        content_type = call.headers.get(b"content-type", b"").decode("latin-1")
        # Only HTTP/1.1 serves this route, and its calls have a method and a target.
        http: Any = call
        if http.method == b"GET":
            check_get(spec, facts)
        settings, query = spec.settings, http.target.query
        inputs, call.memo = decode_body(
            body, content_type, facts.signature, settings.handler, query, columns=settings.columns, task=spec.task
        )
        urgency = call.headers.get(b"priority")
        priority = BACKGROUND if urgency and _LEAST_URGENT.search(urgency) else 0
        return InferRequest(call.model, call.version, inputs, priority=priority)

    def encode(self, call: Call, outcome: Outcome) -> Reply:
        facts, content_type = outcome.facts, JSON
        assert facts is not None
        outputs, signature, is_batched = outcome.outputs, facts.signature, facts.batching.size > 0
        if signature.gives_replies:
            body, content_type = encode_results(outputs, call.memo)
            if content_type != JSON:
                content_type = content_type if is_content_type(content_type) else b"application/octet-stream"
                return Reply(200, b"content-type: %b\r\n%b" % (content_type, _INERT), [body])
        elif call.memo.table:
            from edge.wire.tables.bodies import encode_table

            return encode_table(outputs, facts, call.memo)
        elif is_long(outputs):
            reply = Reply(200, b"content-type: %b\r\n" % JSON, [])
            reply.pieces = encode_json_in_pieces(outputs, signature, call.memo, is_batched=is_batched)
            return reply
        else:
            body = encode_json(outputs, signature, call.memo, is_batched=is_batched)
        return Reply(200, b"content-type: %b\r\n" % content_type, [body])

    def encode_error(self, call: Call, error: EdgeError) -> Reply:
        # TorchServe's scripts match on these two texts.
        if isinstance(error, ModelNotFound):
            error = ModelNotFound(f"Model not found: {_shown(call.model)}")
        elif isinstance(error, VersionNotFound):
            error = VersionNotFound(f"Model version: {_shown(call.version)} does not exist for model: {call.model}")
        reply = encode_error(error)
        if isinstance(error, MethodNotAllowed):
            reply.header_lines += b"allow: POST, PUT\r\n"
        return reply

    def decoding_bytes(self, call: Call, body: bytes) -> int:
        # A form's file and a tensor's values are each held three times on their way.
        return 3 * (len(body) + 8 * count_values(body))

    def is_slow_to_decode(self, body: bytes, spec: ModelSpec) -> bool:
        return spec.settings.handler is None and spec.task not in PHOTO_TASKS and is_long_table(body)

    def needs_model(self, call: Call) -> bool:
        return True


def check_get(spec: ModelSpec | None, facts: ModelFacts | None) -> None:
    """Raises MethodNotAllowed, unless the model has a handler that allows GET, or one that has yet to load and say."""
    is_custom = spec is not None and (spec.settings.handler or "").endswith(".py")
    if not is_custom or (facts and not (facts.task and facts.task.allows_get)):
        raise MethodNotAllowed("send POST or PUT; GET is only for a served model whose handler sets allow_get")


def encode_error(error: EdgeError) -> Reply:
    return error_reply(error, "message", {"code": error.status, "type": error.torchserve_type})


def _shown(name: str) -> str:
    return quoted(name).replace("'", "")


def decode_body(
    body: bytes,
    content_type: str,
    signature: Signature,
    handler: str | None,
    query: bytes = b"",
    columns: tuple[str, ...] = (),
    task: str = "",
) -> tuple[list[Tensor], Form]:
    """`handler` and `task` are those of the model's spec. Raises only EdgeError, and any thread may call it."""
    extras = [] if handler is None else [spec.name for spec in signature.inputs[1:]]
    takes_form = FORM_INPUT in extras
    media_type, options = multipart.parse_options_header(content_type)
    fields, main, data = [], None, body
    if media_type == "multipart/form-data":
        fields, data = _parts(body, options.get("boundary", "")), b""
        main = _main_field(fields)
        if main is None and not takes_form:
            raise _no_main_field(fields, handler)
    elif media_type == "application/x-www-form-urlencoded":
        fields = _pairs(body, every=takes_form or task in TAKE_OPTIONS)
        main = next((field for field in fields if field.name in _DATA_FIELDS), None)
    if main:
        data, media_type = main.data, main.content_type

    if handler is None and task in PHOTO_TASKS and _is_for_task(data, signature, task):
        tensors, form = _one_file(data, TASK_INPUT)
        return [with_options(tensors[0], query, fields)] if task in TAKE_OPTIONS else tensors, form
    if handler is None:
        return _decode_tensors(data, media_type, options, signature, columns, query)
    is_json = media_type == "application/json" or media_type.endswith("+json")
    if handler in TAKE_OPTIONS:
        tensors, form = decode_json(data, signature) if is_json and not is_envelope(data) else _one_file(data)
        return [with_options(tensors[0], query, fields)], form
    if is_json:
        # A user's handler gives JSON its own meaning. For a built-in one, each string is a file.
        if not handler.endswith(".py"):
            return decode_json(data, signature)
        check_json(data)
    tensors, form = _one_file(data)
    if takes_form:
        tensors.append(Tensor(FORM_INPUT, "BYTES", (1,), pack_strings([encode_form(fields, main)])))
    if QUERY_INPUT in extras:
        tensors.append(Tensor(QUERY_INPUT, "BYTES", (1,), pack_strings([query])))
    return tensors, form


def _is_for_task(data: bytes, signature: Signature, task: str) -> bool:
    """For a model that takes photos besides its tensors. JSON is for the tensors, unless it names none of them."""
    if task in TAKE_OPTIONS and is_envelope(data):
        return all(spec.name not in ("inputs", "parameters") for spec in signature.inputs)
    return not _is_meant_as_json(data)


def _is_meant_as_json(data: bytes) -> bool:
    """Whether it starts like an array or an object, in any encoding."""
    return data[:1024].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"[", b"{", b"")


def _one_file(data: bytes, name: str = "data") -> tuple[list[Tensor], Form]:
    return [Tensor(name, "BYTES", (1,), pack_strings([data]))], Form(one_row=True)


def _decode_tensors(
    data: bytes, media_type: str, options: dict[str, str], signature: Signature, columns: tuple[str, ...], query: bytes
) -> tuple[list[Tensor], Form]:
    is_sparse = bool(query and _SPARSE.search(query))
    try:
        tensors, form = decode_json(data, signature)
        if is_sparse and {each.name for each in signature.inputs if not each.optional} - {t.name for t in tensors}:
            raise BadRequest("the record lacks an input")
        return tensors, form
    except BadRequest as error:
        from edge.wire.tables.bodies import decode_table

        if table := decode_table(data, media_type, options, signature, columns, is_sparse=is_sparse):
            return table
        if _is_meant_as_json(data):
            raise
        raise BadRequest(f"{_NO_HANDLER} ({error})") from None


def _pairs(body: bytes, *, every: bool) -> list[Field]:
    """The fields of a URL-encoded form; without `every`, only those that hold the data."""
    pieces = body.split(b"&", MAX_FIELDS)
    # `curl -d` and `--data-binary` claim this type for any body, so only the fields' names show a real form.
    if not body.startswith((b"data=", b"body=")) and not all(_FIELD_NAME.match(piece) for piece in pieces if piece):
        return []
    if every and len(pieces) > MAX_FIELDS:
        raise BadRequest(f"the form has more than {MAX_FIELDS} fields")
    pairs = (piece.partition(b"=") for piece in pieces[:MAX_FIELDS] if piece)
    return [
        Field(_unquoted(name).decode(errors="replace"), _unquoted(value))
        for name, equals, value in pairs
        if every or name + equals in (b"data=", b"body=")
    ]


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


def _parts(body: bytes, boundary: str) -> list[Field]:
    parts: list[tuple[multipart.MultipartSegment, list[bytes]]] = []
    try:
        with multipart.PushMultipartParser(boundary, max_segment_count=MAX_FIELDS) as parser:
            for event in parser.parse(body):
                if isinstance(event, multipart.MultipartSegment):
                    parts.append((event, []))
                elif event:
                    parts[-1][1].append(event)
    except multipart.MultipartError as error:
        raise BadRequest(f"the multipart body cannot be read: {quoted(error, 120)}") from None
    return [Field(part.name or "", b"".join(chunks), part.filename, part.content_type or "") for part, chunks in parts]


def _main_field(fields: list[Field]) -> Field | None:
    named = [field for field in fields if field.name in _DATA_FIELDS]
    chosen = named or [field for field in fields if field.filename is not None]
    return chosen[0] if len(chosen) == 1 else None


def _no_main_field(fields: list[Field], handler: str | None) -> BadRequest:
    found = ", ".join(quoted(field.name, 30) for field in fields[:8]) or "none"
    hint = ". The handler gets them all if its preprocess takes `form`" if handler and handler.endswith(".py") else ""
    return BadRequest(f"expected one form field called 'data' or 'body', or one file; the fields are {found}{hint}")
