"""An ASGI app that reads the request and answers `{}`: the least that uvicorn can cost."""

from collections.abc import Awaitable, Callable
from typing import Any

Message = dict[str, Any]

HEADERS = [(b"content-type", b"application/json"), (b"content-length", b"2")]


async def app(
    scope: Message, receive: Callable[[], Awaitable[Message]], send: Callable[[Message], Awaitable[None]]
) -> None:
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
    await send({"type": "http.response.body", "body": b"{}"})
