"""The front's end of a Python worker's two sockets. No method waits for the worker."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable
from itertools import islice

from edge._native.account import Account, Charge
from edge._native.http_text import Unfilled
from edge.core.errors import EdgeError
from edge.ipc.python_messages import MAX_MESSAGE_BYTES, PREFIX, Buffer, FromWorker, decode_from_worker

_READ_BYTES = 128 * 1024
#: The system takes at most 1024 pieces in one write.
_MOST_PIECES = 512
#: Other connections get their turn after this many reads or writes.
_STEPS_PER_TURN = 8

#: A message, then its tensor data or why there was no room for that.
OnMessage = Callable[[FromWorker, memoryview | EdgeError], None]


class Writer:
    """Writes frames in order, as fast as the worker reads them."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._unsent: deque[Buffer] = deque()
        #: Each with the count of pieces that have been sent when it ends.
        self._charges: deque[tuple[int, Charge]] = deque()
        self._sent_pieces = 0
        self._is_waiting = False

    def send(self, pieces: list[Buffer], charge: Charge | None = None) -> None:
        """`charge` is kept until the pieces have gone."""
        self._unsent += pieces
        if charge is not None:
            self._charges.append((self._sent_pieces + len(self._unsent), charge))
        if not self._is_waiting:
            self._flush()

    def close(self) -> None:
        self._unsent.clear()
        self._charges.clear()
        self._wait(False)

    def _flush(self) -> None:
        unsent = self._unsent
        for _ in range(_STEPS_PER_TURN):
            try:
                sent_bytes = self._socket.sendmsg(islice(unsent, _MOST_PIECES))
            except BlockingIOError:
                break
            except OSError:
                # The worker is dead, and its exit is on the way.
                return self.close()
            while unsent and sent_bytes >= len(unsent[0]):
                sent_bytes -= len(unsent.popleft())
                self._sent_pieces += 1
            if not unsent:
                break
            unsent[0] = memoryview(unsent[0])[sent_bytes:]
        while self._charges and self._charges[0][0] <= self._sent_pieces:
            self._charges.popleft()
        self._wait(bool(unsent))

    def _wait(self, should_wait: bool) -> None:
        if should_wait and not self._is_waiting:
            asyncio.get_running_loop().add_writer(self._socket.fileno(), self._flush)
        elif self._is_waiting and not should_wait:
            asyncio.get_running_loop().remove_writer(self._socket.fileno())
        self._is_waiting = should_wait


class Sockets:
    """Carries frames both ways. Large tensor data is read straight into its own block, once `reserve` allows that.

    `reserve` raises EdgeError if it does not, and the data is then read past. `on_error` gets what was raised while a
    message was taken. If making this raises OSError, nothing is left open.
    """

    def __init__(
        self,
        on_message: OnMessage,
        on_error: Callable[[Exception], None],
        account: Account,
        reserve: Callable[[Charge, int], None],
    ) -> None:
        self._on_message, self._on_error = on_message, on_error
        self._charge, self._reserve = Charge(account), reserve
        self._received = bytearray()
        #: The message whose data is arriving, where that goes, and how much of it is still to come.
        self._message: FromWorker | None = None
        self._data: Unfilled | EdgeError | None = None
        self._missing_bytes = 0
        self.is_closed = False
        with contextlib.ExitStack() as opened:
            self._socket, theirs = map(opened.enter_context, socket.socketpair())
            replies, their_replies = map(opened.enter_context, socket.socketpair())
            self._opened = opened.pop_all()
        #: What the worker inherits.
        self.fds = [theirs.fileno(), their_replies.fileno()]
        for ours in (self._socket, replies):
            ours.setblocking(False)
        self.batches, self.replies = Writer(self._socket), Writer(replies)
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self.collect)

    def finish(self) -> None:
        """Tells the worker that no more batches will come."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """No message is delivered after this."""
        if not self.is_closed:
            self.is_closed, self._data = True, None
            self._charge.set(0)
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self.batches.close()
            self.replies.close()
            self._opened.close()

    def collect(self) -> bool:
        """Takes what the worker has sent, for one turn. Returns whether there may be more."""
        try:
            return all(not self.is_closed and self._read() for _ in range(_STEPS_PER_TURN))
        except BlockingIOError:
            pass
        except Exception as error:
            self._on_error(error)
        return False

    def _read(self) -> bool:
        if self._message is None:
            data = self._socket.recv(_READ_BYTES)
            self._received += data
            self._take_frames()
            if not data:
                raise ValueError("its socket was shut")
            return len(data) == _READ_BYTES or self._message is not None
        if isinstance(self._data, Unfilled):
            read_bytes = self._socket.recv_into(self._data.view()[-self._missing_bytes :])
        else:
            read_bytes = len(self._socket.recv(min(self._missing_bytes, _READ_BYTES)))
        if not read_bytes:
            raise ValueError("its socket was shut")
        self._missing_bytes -= read_bytes
        if not self._missing_bytes:
            self._deliver_large()
        return True

    def _take_frames(self) -> None:
        received = self._received
        while len(received) >= PREFIX.size and not self.is_closed:
            message_bytes, data_bytes = PREFIX.unpack_from(received)
            if message_bytes > MAX_MESSAGE_BYTES:
                raise ValueError("it is too long")
            start = PREFIX.size + message_bytes
            end = start + data_bytes
            if len(received) < (start if data_bytes > _READ_BYTES else end):
                return
            message, data = decode_from_worker(received[PREFIX.size : start]), bytes(received[start:end])
            del received[:end]
            if data_bytes <= _READ_BYTES:
                self._on_message(message, memoryview(data))
            else:
                self._begin_large(message, data, data_bytes)

    def _begin_large(self, message: FromWorker, first: bytes, size_bytes: int) -> None:
        self._message, self._missing_bytes = message, size_bytes - len(first)
        try:
            self._reserve(self._charge, size_bytes)
        except EdgeError as error:
            self._data = error.with_traceback(None)
        else:
            self._data = Unfilled(size_bytes)
            self._data.view()[: len(first)] = first
        if not self._missing_bytes:
            self._deliver_large()

    def _deliver_large(self) -> None:
        message, data, self._message, self._data = self._message, self._data, None, None
        assert message is not None and data is not None
        # Whoever keeps the tensors charges for them.
        self._charge.set(0)
        self._on_message(message, memoryview(data.content) if isinstance(data, Unfilled) else data)
