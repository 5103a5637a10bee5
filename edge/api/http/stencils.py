"""Cuts stencils for the express lane from a request and a reply that the general code has handled.

A caller that keeps its connection nearly always sends the same bytes again but for the length, the ids and the tensors'
values. A stencil is that text with holes in those places, so that the next message is compared instead of parsed. It
gives just what the general code would, or nothing. None is cut where that is in any doubt.
"""

import re
from collections.abc import Sequence

from edge._native.batcher import Job
from edge._native.express import ReplyStencil, RequestStencil
from edge.api.http.call import Call
from edge.api.oip.exchange import HEADER_LENGTH, content_lines
from edge.api.replies import COMPRESS_FROM_BYTES
from edge.core.errors import EdgeError
from edge.core.inference import MADE_UP_ID
from edge.core.tensors import ITEM_BYTES, Tensor
from edge.wire.framing import split_body
from edge.wire.oip import decode_request, encode_response, locate_tensors

#: Past this, reading the values is nearly all of the work anyway.
MAX_MESSAGE_BYTES = 16 * 1024
_OTHER_FRAMING = (b"transfer-encoding", b"content-encoding", b"expect", b"upgrade")
_HEAD_HOLES = {
    "content-length": rb"(?im)^content-length: *(\d+)\r$",
    "request-id": rb"(?im)^x-request-id:[ \t]*(.*)\r$",
}
_MAX_VALUE_BYTES = 26

Hole = tuple[int, int, str, int]


def cut_request(message: bytes, call: Call, max_input_bytes: int) -> RequestStencil | None:
    """`call` is the only one that was read from `message`, and there was no objection to it."""
    head, _, body = message.partition(b"\r\n\r\n")
    head += b"\r\n"
    header_length = call.headers.get(HEADER_LENGTH)
    if len(message) > MAX_MESSAGE_BYTES or len(body) != call.size_bytes or any(map(call.headers.get, _OTHER_FRAMING)):
        return None
    try:
        request = decode_request(body, header_length, call.target.model, call.target.version)
    except EdgeError:
        return None
    request.headers = call.headers
    start = len(message) - len(body)
    body_holes = _body_holes(body, header_length, request.inputs, request.id, is_reply=False)
    holes = [(*found.span(1), kind, 0) for kind, pattern in _HEAD_HOLES.items() for found in re.finditer(pattern, head)]
    if body_holes is None or [hole[2] for hole in holes] not in (["content-length"], list(_HEAD_HOLES)):
        return None
    # An id that was replaced says nothing about those that will fill its hole.
    if len(holes) > 1 and MADE_UP_ID in call.headers:
        return None
    holes += [(start, start, "body", 0), *((start + at, start + end, kind, n) for at, end, kind, n in body_holes)]
    # The header that gives the JSON's length is fixed text, so then the body's length must be too.
    bounds = (len(body), len(body)) if header_length else (0, min(MAX_MESSAGE_BYTES, max_input_bytes))
    return RequestStencil(message, holes, request, *bounds)


def cut_reply(job: Job, head: bytes) -> ReplyStencil | None:
    """For a job that has been answered, and whose request came from a stencil. `head` is how its reply begins."""
    request = job.request
    values = sum(len(tensor.data) // (ITEM_BYTES[tensor.datatype] or 1) for tensor in job.outputs)
    if job.facts is None or values * _MAX_VALUE_BYTES > 8 * MAX_MESSAGE_BYTES:
        return None
    if any(output.classification for output in request.outputs):
        return None
    try:
        chunks, json_bytes = encode_response(request, job.version, job.outputs, job.facts.signature)
    except EdgeError:
        return None
    body, header_length = b"".join(chunks), None if json_bytes is None else b"%d" % json_bytes
    holes = _body_holes(body, header_length, job.outputs, request.id, is_reply=True)
    if holes is None or (header_length and any(hole[2] == "json" for hole in holes)):
        return None
    # Other values, or another id, must not make a reply that would have been compressed.
    if b"accept-encoding" in request.headers and len(body) + values * _MAX_VALUE_BYTES + 128 >= COMPRESS_FROM_BYTES:
        return None
    return ReplyStencil(head + content_lines(json_bytes), body, holes, job, keeps_id_length=bool(header_length))


def _body_holes(
    body: bytes, header_length: bytes | None, tensors: Sequence[Tensor], id: str, is_reply: bool
) -> list[Hole] | None:
    names = [tensor.name for tensor in tensors]
    holes: list[Hole] = []
    for name, start, end, is_binary in locate_tensors(body, header_length, is_reply):
        index = names.index(name)
        # These have no fixed size, or need their bytes checked.
        if tensors[index].datatype == "BYTES" or (is_binary and tensors[index].datatype == "BOOL"):
            return None
        holes.append((start, end, "binary" if is_binary else "json", index))
    if id:
        # With no escapes, the one string that spells the id must be the id.
        text, spelled = bytes(split_body(body, header_length)[0]) if header_length else body, b'"%b"' % id.encode()
        if b"\\" in text or text.find(spelled) != text.rfind(spelled):
            return None
        holes.append((text.index(spelled) + 1, text.index(spelled) + len(spelled) - 1, "id", 0))
    return holes if len(set(names)) == len(names) else None
