"""HTTP replies in the form that both lanes share, and the two shapes of an error."""

from collections.abc import Callable, Sequence

from msgspec import json

from edge._native.batcher import Job
from edge._native.http_text import server_timing
from edge.api.paths import is_torchserve
from edge.core.errors import EdgeError
from edge.wire.compression import choose_encoding, compress

JSON_TYPE = b"content-type: application/json\r\n"
#: Smaller replies fit one packet anyway.
COMPRESS_FROM_BYTES = 1024

#: Status; header lines, each ending in CRLF, without the length; the body in pieces.
Reply = tuple[int, bytes, Sequence[bytes | memoryview]]
Respond = Callable[[int, bytes, Sequence[bytes | memoryview]], None]

_EXTRA_HEADERS = {401: b"www-authenticate: Bearer\r\n", 503: b"retry-after: 1\r\n"}


def answer_reply(job: Job, content_lines: bytes, chunks: Sequence[bytes | memoryview]) -> Reply:
    headers = content_lines + server_timing(job.queue_s, job.run_s)
    accepted = job.request.headers.get(b"accept-encoding")
    if accepted and sum(map(len, chunks)) >= COMPRESS_FROM_BYTES and (encoding := choose_encoding(accepted)):
        return 200, headers + b"content-encoding: %b\r\n" % encoding, [compress(chunks, encoding)]
    return 200, headers, chunks


def error_reply(path: str, error: EdgeError) -> Reply:
    return status_reply(path, error.status, error.torchserve_type, str(error))


def status_reply(path: str, status: int, torchserve_type: str, message: str) -> Reply:
    message = message.encode(errors="backslashreplace").decode()
    body = {"code": status, "type": torchserve_type, "message": message} if is_torchserve(path) else {"error": message}
    return status, JSON_TYPE + _EXTRA_HEADERS.get(status, b""), [json.encode(body)]
