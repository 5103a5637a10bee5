"""Writes a long reply a piece at a time, at the pace of its reader."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from edge.front.codec_threads import CodecThreads

# Shorter pieces are joined, and TLS is given no more at once.
_PIECE_BYTES = 256 * 1024
# In one turn. What compresses well gives few bytes for much work.
_MOST_PIECES = 8


class PieceWriter:
    """Makes the next piece only while the transport has room. Replies take turns on the codec threads that way."""

    def __init__(self, transport: asyncio.Transport, threads: CodecThreads) -> None:
        self._transport = transport
        self._threads = threads
        #: Written so far, and as of the last `take_count`.
        self.size_bytes = self._counted_bytes = 0
        #: The connection clears this while the transport's buffer is full.
        self.has_room = asyncio.Event()
        self.has_room.set()

    def take_count(self) -> int:
        """The bytes written since the last call."""
        size_bytes, self._counted_bytes = self.size_bytes - self._counted_bytes, self.size_bytes
        return size_bytes

    async def write_made(self, pieces: Iterator[bytes], is_chunked: bool) -> None:
        while (joined := await self._threads.run(partial(_take, pieces))) and not self._transport.is_closing():
            if size_bytes := sum(map(len, joined)):
                await self._write([b"%x\r\n" % size_bytes, *joined, b"\r\n"] if is_chunked else joined)
        if is_chunked:
            await self._write([b"0\r\n\r\n"])

    async def write_whole(self, chunks: Sequence[bytes | memoryview]) -> None:
        for chunk in chunks:
            for start in range(0, len(chunk), _PIECE_BYTES):
                await self._write([memoryview(chunk)[start : start + _PIECE_BYTES]])
                await asyncio.sleep(0)

    async def _write(self, chunks: Sequence[bytes | memoryview]) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(chunks)
            self.size_bytes += sum(map(len, chunks))
            await self.has_room.wait()


def _take(pieces: Iterator[bytes]) -> list[bytes]:
    taken, size_bytes = [], 0
    for piece in islice(pieces, _MOST_PIECES):
        taken.append(piece)
        if (size_bytes := size_bytes + len(piece)) >= _PIECE_BYTES:
            break
    return taken
