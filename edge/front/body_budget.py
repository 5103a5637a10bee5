"""The account of request bodies against `--max-body-bytes`."""

import threading

from edge.core.call import Call
from edge.core.errors import Unavailable
from edge.front.codec_threads import LARGE_BYTES

_NO_ROOM = "the server holds too many large requests (--max-body-bytes)"


class BodyBudget:
    """Bounds the large bodies that are held at once, over all transports, from their first byte to their reply.

    Small bodies are bounded by the count of connections, and never wait behind large ones.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._held_bytes = self._reserved_bytes = 0
        #: The sizes of inflated bodies, and their sum. Threads change these two, under the lock.
        self._inflated: dict[Call, int] = {}
        self._inflated_bytes = 0
        self._lock = threading.Lock()

    def hold(self, call: Call) -> None:
        """Counts a body as far as it has come, or raises Unavailable. One body by itself always fits."""
        self._held_bytes += call.size_bytes - call.held_bytes
        call.held_bytes = call.size_bytes
        if self._held_bytes + self._inflated_bytes > max(self._limit_bytes, call.held_bytes):
            raise Unavailable(_NO_ROOM)

    def release(self, call: Call) -> None:
        self._held_bytes -= call.held_bytes
        call.held_bytes = 0

    def expect_inflated(self, call: Call) -> None:
        """Allows one `hold_inflated`, until `release_inflated`. A thread can outlive the call that it works for."""
        self.release_inflated(call)
        self._inflated[call] = 0

    def hold_inflated(self, call: Call, body: bytes) -> bytes:
        """Counts and returns a body, or raises Unavailable. For the thread that inflated it: the loop may be busy."""
        with self._lock:
            if len(body) > LARGE_BYTES and call in self._inflated:
                total_bytes = self._held_bytes + self._inflated_bytes + len(body)
                if total_bytes > max(self._limit_bytes, call.size_bytes + len(body)):
                    raise Unavailable(_NO_ROOM)
                self._inflated[call] = len(body)
                self._inflated_bytes += len(body)
        return body

    def release_inflated(self, call: Call) -> None:
        with self._lock:
            self._inflated_bytes -= self._inflated.pop(call, 0)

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
