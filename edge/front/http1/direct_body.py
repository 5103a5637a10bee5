"""Receives the rest of a large body from the socket straight into the `bytes` that will be decoded.

Through the parser, each piece would be copied three times: for the parser, by the parser, and to join the pieces.
"""

import asyncio
from collections.abc import Callable, Sequence

from edge._native.http_text import Unfilled


class DirectBody(asyncio.BufferedProtocol):
    """Stands in as a plain socket's protocol until `close`, and passes on every event but data."""

    def __init__(
        self, transport: asyncio.Transport, size_bytes: int, start: Sequence[bytes], on_bytes: Callable[[int], None]
    ) -> None:
        unfilled = Unfilled(size_bytes)
        self.size_bytes = size_bytes
        #: Nobody may read it before all of it has come.
        self.content = unfilled.content
        self._rest = unfilled.view()
        for chunk in start:
            self._rest[: len(chunk)] = chunk
            self._rest = self._rest[len(chunk) :]
        self._on_bytes = on_bytes
        self._transport = transport
        self._usual: asyncio.Protocol = transport.get_protocol()  # type: ignore[assignment]
        self._switch_to(self)

    def close(self) -> None:
        if not self._transport.is_closing():
            self._switch_to(self._usual)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._rest

    def buffer_updated(self, nbytes: int) -> None:
        self._rest = self._rest[nbytes:]
        self._on_bytes(nbytes)

    def eof_received(self) -> bool | None:
        return self._usual.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._usual.connection_lost(exc)

    def pause_writing(self) -> None:
        self._usual.pause_writing()

    def resume_writing(self) -> None:
        self._usual.resume_writing()

    def _switch_to(self, protocol: asyncio.BaseProtocol) -> None:
        # The transport chooses how to read when it starts to.
        was_reading = self._transport.is_reading()
        self._transport.pause_reading()
        self._transport.set_protocol(protocol)
        if was_reading:
            self._transport.resume_reading()
