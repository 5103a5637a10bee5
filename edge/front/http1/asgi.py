"""Runs one call through an ASGI app."""

import re
from collections.abc import Callable
from typing import Any

from edge.core.call import Call, Reply
from edge.core.errors import InternalError
from edge.front.http1.reader import HttpCall
from edge.host.logs import log

_BREAKS_A_HEADER = re.compile(rb"[\r\n\0]")


async def run_app(app: Any, call: HttpCall, scheme: str, respond: Callable[[Call, Reply], None]) -> None:
    """The app gets the body in one piece, and the call itself as `state.call`.

    A route that has a `Reply` already may put it in `state.made`, and the response then takes its body from that.
    """
    made: list[Reply] = []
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
        # The body has been read whole, and a length may have more zeros before it than `int` allows.
        "headers": [header for header in call.headers.items() if header[0] != b"content-length"],
        "server": None,
        "client": None,
        "state": {"call": call, "made": made},
    }
    outgoing: list[dict[str, Any]] = []

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": call.take_body(), "more_body": False}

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
        respond(call, call.target.route.encode_error(InternalError()))
    else:
        lines = b"".join([b"%b: %b\r\n" % header for header in headers])
        reply = Reply(start["status"], lines, [each["body"] for each in bodies])
        if made:
            reply.chunks, reply.pieces, reply.charge = made[0].chunks, made[0].pieces, made[0].charge
        respond(call, reply)
