"""Runs one call through an ASGI app."""

import asyncio
import re
from typing import Any

from edge.api.http.call import Call
from edge.api.replies import Respond, error_reply
from edge.core.errors import InternalError
from edge.host.logs import log

_BREAKS_A_HEADER = re.compile(rb"[\r\n\0]")


async def run_app(app: Any, call: Call, scheme: str, respond: Respond) -> None:
    """No route streams, so the app gets the body in one piece and its reply is sent whole."""
    path = call.target.path
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        # The connection leaves out the body of the reply.
        "method": "GET" if call.method == b"HEAD" else call.method.decode(),
        "scheme": scheme,
        "path": path,
        "raw_path": path.encode(),
        "root_path": "",
        "query_string": call.target.query,
        "headers": list(call.headers.items()),
        "server": None,
        "client": None,
        "state": {},
    }
    incoming = [{"type": "http.request", "body": call.take_body(), "more_body": False}]
    outgoing: list[dict[str, Any]] = []

    async def receive() -> dict[str, Any]:
        return incoming.pop() if incoming else await asyncio.Future()

    async def send(message: dict[str, Any]) -> None:
        outgoing.append(message)

    try:
        await app(scope, receive, send)
        start, *bodies = outgoing
        headers = [(name, value) for name, value in start["headers"] if name != b"content-length"]
        if any(_BREAKS_A_HEADER.search(name + value) for name, value in headers):
            raise ValueError("a header holds a line break")
    except Exception:
        log.exception("the app failed")
        respond(*error_reply(path, InternalError()))
    else:
        respond(
            start["status"], b"".join(b"%b: %b\r\n" % header for header in headers), [each["body"] for each in bodies]
        )
