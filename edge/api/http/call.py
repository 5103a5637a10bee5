"""One HTTP request, read whole."""

from edge.api.paths import Target
from edge.errors import EdgeError


class Call:
    __slots__ = ("chunks", "error", "headers", "held_bytes", "keep_alive", "method", "size_bytes", "started", "target")

    def __init__(self, method: bytes, target: Target, headers: dict[bytes, bytes], keep_alive: bool) -> None:
        self.method = method
        self.target = target
        self.headers = headers
        self.keep_alive = keep_alive
        self.chunks: list[bytes] = []
        self.size_bytes = 0
        #: How much of the server's budget for bodies it holds.
        self.held_bytes = 0
        #: It is answered with this, and goes no further.
        self.error: EdgeError | None = None
        #: Set only for the access log.
        self.started = 0.0

    def take_body(self) -> bytes:
        chunks, self.chunks = self.chunks, []
        return b"".join(chunks)
