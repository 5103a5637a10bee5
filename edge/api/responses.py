"""Litestar's side of the forms that both lanes share."""

from typing import Any

from litestar import Request, Response

from edge.api.replies import Reply
from edge.inference import Headers

HttpRequest = Request[Any, Any, Any]


def headers_of(request: HttpRequest) -> Headers:
    return dict(request.scope["headers"])


def response_from(reply: Reply) -> Response[Any]:
    status, lines, chunks = reply
    headers = dict(line.split(": ", 1) for line in lines.decode("latin-1").splitlines())
    return Response(b"".join(chunks), status_code=status, media_type=headers.pop("content-type"), headers=headers)
