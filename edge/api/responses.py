"""What the Litestar handlers share: their request type, and replies in the server's own forms."""

from typing import Any

from litestar import Request, Response
from msgspec import json

from edge._native.http_text import server_timing
from edge.core.call import Reply
from edge.core.inference import Headers

HttpRequest = Request[Any, Any, Any]


def headers_of(request: HttpRequest) -> Headers:
    return dict(request.scope["headers"])


def response_from(reply: Reply, *, has_body: bool = True) -> Response[Any]:
    lines = reply.header_lines + (server_timing(reply.queue_s, reply.run_s) if reply.run_s >= 0 else b"")
    headers = {"edge-model-version": reply.version} if reply.version else {}
    for name, value in (line.split(": ", 1) for line in lines.decode("latin-1").splitlines()):
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return Response(b"".join(reply.chunks) if has_body else b"", status_code=reply.status, headers=headers)


def indented(body: object, status: int = 200) -> Response[Any]:
    """Scripts written for TorchServe grep its indented replies line by line."""
    content = json.format(json.encode(body), indent=2) + b"\n"
    return Response(content, status_code=status, media_type="application/json")
