"""What routes and transports are given, and the account of large bodies that they share."""

from msgspec import Struct

from edge.catalog.catalog import Catalog
from edge.core.call import Call
from edge.core.errors import Unavailable
from edge.core.settings import Settings
from edge.front.access import Access
from edge.front.codec_threads import CodecThreads
from edge.serving.engine import Engine
from edge.telemetry.metrics import Metrics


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
        """Whether a body may have all of its memory before it has come. A negative size gives that back.

        This has a small budget of its own, so that a caller who only announces a body takes nothing from the others.
        """
        if self._reserved_bytes + size_bytes > self._limit_bytes // 4:
            return False
        self._reserved_bytes += size_bytes
        return True


class Context(Struct, frozen=True):
    settings: Settings
    engine: Engine
    catalog: Catalog
    access: Access
    metrics: Metrics
    codec_threads: CodecThreads
    bodies: BodyBudget
