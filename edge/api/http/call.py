"""One HTTP request, read whole."""

from edge.api.paths import Target
from edge.core.errors import EdgeError


class Call:
    __slots__ = (
        "chunks", "error", "headers", "held_bytes", "id", "keep_alive", "method", "size_bytes", "started", "target",
    )  # fmt: skip

    def __init__(self, method: bytes, target: Target, headers: dict[bytes, bytes], id: bytes, keep_alive: bool) -> None:
        self.method = method
        self.target = target
        self.headers = headers
        self.id = headers[b"x-request-id"] = id
        self.keep_alive = keep_alive
        self.chunks: list[bytes] = []
        self.size_bytes = 0
        #: How much of the server's budget for bodies it holds.
        self.held_bytes = 0
        #: It is answered with this, and goes no further.
        self.error: EdgeError | None = None
        #: Set only for the access log.
        self.started = 0.0

    def connection_line(self, keep_alive: bool) -> bytes:
        if not keep_alive:
            return b"connection: close\r\n"
        # An HTTP/1.0 client keeps the connection only if it is told so.
        return b"connection: keep-alive\r\n" if b"connection" in self.headers else b""

    def take_body(self) -> bytes:
        body = self.chunks[0] if len(self.chunks) == 1 else b"".join(self.chunks)
        self.chunks.clear()
        return body
