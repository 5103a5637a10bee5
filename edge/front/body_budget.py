"""The account of request bodies against `--max-body-bytes`."""

from edge.core.call import Call
from edge.core.errors import Unavailable


class BodyBudget:
    """Bounds the large bodies that are held at once, over all transports, from their first byte to their reply.

    Small bodies are bounded by the count of connections, and never wait behind large ones.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._held_bytes = self._reserved_bytes = 0

    def hold(self, call: Call) -> None:
        """Counts a body as far as it has come, or raises Unavailable. One body by itself always fits."""
        self._held_bytes += call.size_bytes - call.held_bytes
        call.held_bytes = call.size_bytes
        if self._held_bytes > max(self._limit_bytes, call.held_bytes):
            raise Unavailable("the server holds too many large requests (--max-body-bytes)")

    def release(self, call: Call) -> None:
        self._held_bytes -= call.held_bytes
        call.held_bytes = 0

    def reserve(self, size_bytes: int) -> bool:
        """Whether a body may have all of its memory before it has come.

        This has a small budget of its own, so that a caller who only announces a body takes nothing from the others.
        """
        if self._reserved_bytes + size_bytes > self._limit_bytes // 4:
            return False
        self._reserved_bytes += size_bytes
        return True

    def unreserve(self, size_bytes: int) -> None:
        self._reserved_bytes -= size_bytes
