"""Accepts TLS connections, and counts each at once. The loop's own listener shows one only after its handshake."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from typing import Any

from edge.front.descriptors import Descriptors


class _Handshake:
    """A connection that has no protocol yet."""

    def __init__(self, accepted: socket.socket) -> None:
        self.socket = accepted

    def is_answering(self) -> bool:
        return False

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class TlsListener:
    """Takes over a socket that listens already."""

    def __init__(
        self,
        bound: socket.socket,
        new_connection: Callable[[], Any],
        tls: ssl.SSLContext,
        timeout_s: float,
        descriptors: Descriptors,
    ) -> None:
        self._socket = bound
        self._new_connection = new_connection
        #: For the connections that are accepted from now on.
        self.tls = tls
        self._timeout_s = timeout_s
        self._descriptors = descriptors
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        bound.setblocking(False)
        self._loop.add_reader(bound.fileno(), self._accept)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            handshake = _Handshake(self._socket.accept()[0])
            self._descriptors.add(handshake, False)
            self._tasks.add(task := self._loop.create_task(self._shake_hands(handshake)))
            task.add_done_callback(self._tasks.discard)

    async def _shake_hands(self, handshake: _Handshake) -> None:
        try:
            await self._loop.connect_accepted_socket(
                self._new_connection, handshake.socket, ssl=self.tls, ssl_handshake_timeout=self._timeout_s
            )
        except OSError:
            pass
        finally:
            self._descriptors.discard(handshake)
