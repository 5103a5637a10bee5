"""Litestar's side of the forms that both lanes share."""

from typing import Any

from litestar import Request, Response
from msgspec import json

from edge.api.replies import Reply
from edge.core.inference import Headers

HttpRequest = Request[Any, Any, Any]


def headers_of(request: HttpRequest) -> Headers:
    return dict(request.scope["headers"])


def response_from(reply: Reply) -> Response[Any]:
    status, lines, chunks = reply
    headers = dict(line.split(": ", 1) for line in lines.decode("latin-1").splitlines())
    return Response(b"".join(chunks), status_code=status, media_type=headers.pop("content-type"), headers=headers)


def indented(body: object, status: int = 200) -> Response[Any]:
    """Scripts written for TorchServe grep its indented replies line by line."""
    content = json.format(json.encode(body), indent=2) + b"\n"
    return Response(content, status_code=status, media_type="application/json")
