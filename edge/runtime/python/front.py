"""The front, as a Python model's worker sees it: batches come in, and any thread may send or ask."""

import contextlib
import itertools
import select
import socket
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import BinaryIO

import numpy as np

from edge.ipc.python_messages import PREFIX, Ask, Buffer, Question, Response, Told, decode_reply, frame

_JOINED_BYTES = 128 * 1024

#: Takes a reply and its data, which is None if there was no memory for it.
OnReply = Callable[[Response | Told, memoryview | None], None]


class Front:
    """The worker's end of its two sockets. The thread that reads replies starts with the first call or question."""

    def __init__(self, fds: Sequence[int]) -> None:
        self._socket, replies = (socket.socket(fileno=fd) for fd in fds)
        self._batches, self._replies = self._socket.makefile("rb"), replies.makefile("rb")
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._sending, self._starting = threading.Lock(), threading.Lock()
        #: From finalisers, which can run in a thread that is in the middle of sending.
        self._postponed: SimpleQueue[list[Buffer]] = SimpleQueue()
        self._numbers = itertools.count(1)
        self._awaited: dict[int, OnReply] = {}
        self._reader: threading.Thread | None = None
        #: The thread that is in `execute` or the load, if any, and whether all others work for it.
        self.busy_thread: int | None = None
        self.is_decoupled = False

    @property
    def holds_worker(self) -> bool:
        """Whether the worker can take no batch while the calling thread waits."""
        return self.busy_thread == threading.get_ident() or (self.busy_thread is not None and not self.is_decoupled)

    def has_batch(self, timeout_s: float) -> bool:
        return bool(self._readable.poll(timeout_s * 1000))

    def receive(self) -> tuple[bytes, memoryview | None, int] | None:
        """Waits for a batch: its message, its data as for `OnReply`, and that's size. None says to exit."""
        return _read_frame(self._batches)

    def send(self, pieces: list[Buffer]) -> None:
        with self._sending:
            self._write(pieces)
        self._send_postponed()

    def send_soon(self, pieces: list[Buffer]) -> None:
        """As `send`, for a finaliser."""
        self._postponed.put(pieces)
        with contextlib.suppress(OSError):
            self._send_postponed()

    def expect(self, on_reply: OnReply) -> int:
        """The number for a call or a question. Its replies go to `on_reply`, on the reading thread."""
        with self._starting:
            if self._reader is None:
                reader = threading.Thread(target=self._read_replies, name="edge-replies", daemon=True)
                reader.start()
                self._reader = reader
        self._awaited[number := next(self._numbers)] = on_reply
        return number

    def ask(self, question: Question, request_number: int = 0, model: str = "", version: str = "") -> bool:
        replies: SimpleQueue[Response | Told] = SimpleQueue()
        number = self.expect(lambda reply, _: replies.put(reply))
        self.send(frame(Ask(number, question, request_number, model, version)))
        return replies.get() == Told(number, True)

    def _send_postponed(self) -> None:
        while not self._postponed.empty() and self._sending.acquire(blocking=False):
            try:
                while not self._postponed.empty():
                    self._write(self._postponed.get())
            finally:
                self._sending.release()

    def _write(self, pieces: list[Buffer]) -> None:
        for piece in [b"".join(pieces)] if sum(map(len, pieces)) <= _JOINED_BYTES else pieces:
            self._socket.sendall(piece)

    def _read_replies(self) -> None:
        while received := _read_frame(self._replies):
            reply = decode_reply(received[0])
            is_last = isinstance(reply, Told) or reply.is_final
            (self._awaited.pop(reply.number) if is_last else self._awaited[reply.number])(reply, received[1])
            del received


def _read_frame(file: BinaryIO) -> tuple[bytes, memoryview | None, int] | None:
    if len(prefix := file.read(PREFIX.size)) < PREFIX.size:
        return None
    message_bytes, data_bytes = PREFIX.unpack(prefix)
    message = file.read(message_bytes)
    try:
        data = np.empty(data_bytes, np.uint8).data
    except MemoryError:
        for start in range(0, data_bytes, _JOINED_BYTES):
            file.read(min(_JOINED_BYTES, data_bytes - start))
        return message, None, data_bytes
    file.readinto(data)  # type: ignore[attr-defined]
    return message, data, data_bytes
