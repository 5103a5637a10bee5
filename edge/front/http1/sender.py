"""The sending half of an HTTP/1.1 connection: its writes, the memory that they hold, and the pace of their reader."""

import asyncio

from edge._native.account import Charge
from edge._native.sockets import send_now
from edge.core.call import Reply
from edge.front.http1.pieces import PieceWriter
from edge.front.server import Server
from edge.host.logs import log

_WHOLE_TLS_BYTES = 1 << 20


class Sender:
    """Writes to one transport. `plain_fd` is its socket if that may be written directly, or else -1."""

    def __init__(self, server: Server, transport: asyncio.Transport, plain_fd: int) -> None:
        self._server, self._context = server, server.context
        self._transport, self._is_closing, self._plain_fd = transport, transport.is_closing, plain_fd
        self.is_paused = self._may_have_queued = False
        #: As of the last sweep: what is held for a caller that is behind, the part of it in the transport's buffer, and
        #: by when the caller must have taken more.
        self.unsent_bytes = self.buffered_bytes = 0
        self.send_by = 0.0
        #: For the transport's buffer or the reply that it comes from.
        self._unsent: Charge | None = None
        self._writer: PieceWriter | None = None
        self._large_bytes = 0

    def write(self, text: bytes) -> None:
        """Sends straight to a plain socket that has nothing queued. The transport gets what is left, and any error."""
        # Once the transport is closing, the descriptor may be another connection's.
        if self._is_closing():
            return
        sent_bytes = 0
        if self._plain_fd >= 0 and not (self._may_have_queued and self._transport.get_write_buffer_size()):
            sent_bytes = send_now(self._plain_fd, text)
        self._may_have_queued = sent_bytes < len(text)
        if self._may_have_queued:
            self._transport.write(text[sent_bytes:])

    def begin_large(self, head: bytes, reply: Reply) -> PieceWriter | None:
        """A writer, if it must go on with `write_pieces`. TLS would otherwise make its own copy of it all at once."""
        self._may_have_queued = True
        # The end of the last reply may still be in the buffer, and keep all of that in memory.
        earlier_bytes = self._large_bytes if self._transport.get_write_buffer_size() else 0
        self._unsent = reply.charge or Charge(self._context.account)
        self._large_bytes = self._unsent.size_bytes
        self._unsent.set(self._large_bytes + earlier_bytes)
        if reply.pieces is None and (self._plain_fd >= 0 or reply.size_bytes() <= _WHOLE_TLS_BYTES):
            self._transport.writelines([head, *reply.chunks])
            self._charge_unsent()
            return None
        writer = self._writer = PieceWriter(self._transport, self._context.codec_threads)
        self._transport.write(head)
        return writer

    async def write_pieces(self, writer: PieceWriter, reply: Reply, is_chunked: bool) -> None:
        try:
            if reply.pieces is None:
                await writer.write_whole(reply.chunks)
            else:
                await writer.write_made(reply.pieces, is_chunked)
        except Exception:
            log.exception("a reply could not be finished")
            self._transport.abort()
        self.release()

    def is_writing_pieces(self) -> bool:
        return self._writer is not None

    def release(self) -> None:
        self._writer = self._unsent = None

    def pause(self) -> None:
        self.is_paused = True
        if self._writer is not None:
            self._writer.has_room.clear()

    def resume(self) -> None:
        self.is_paused = False
        if self._writer is not None:
            self._writer.has_room.set()
        else:
            self._charge_unsent()

    def sweep(self, now: float, stall_s: float) -> None:
        unsent_bytes = self._transport.get_write_buffer_size()
        if self._writer is None and (unsent_bytes or self._unsent is not None):
            self._charge_unsent()
        moved_bytes = abs(self.buffered_bytes - unsent_bytes + (self._writer.take_count() if self._writer else 0))
        if not self.buffered_bytes:
            self.send_by = now + stall_s
        elif moved_bytes:
            self.send_by = min(now + stall_s, self.send_by + moved_bytes / self._server.least_rate(self.unsent_bytes))
        self.buffered_bytes = unsent_bytes
        self.unsent_bytes = self._unsent.size_bytes if unsent_bytes and self._unsent is not None else 0

    def _charge_unsent(self) -> None:
        """A large reply's memory is freed only with its last byte."""
        if not (size_bytes := self._transport.get_write_buffer_size()):
            self._unsent = None
        else:
            self._unsent = self._unsent or Charge(self._context.account)
            self._unsent.set(max(size_bytes, self._unsent.size_bytes))
