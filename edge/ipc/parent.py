"""A child process's link to the front: its messages, its row of the state table, and a life tied to the front's."""

import faulthandler
import os
import select
import signal
import struct
from collections.abc import Sequence
from functools import partial
from time import monotonic

from edge._native.state_table import Row, die_with_parent

#: Each message on the socket follows its length.
FRAME_LENGTH = struct.Struct("<I")
_READ_BYTES = 64 * 1024


class Parent:
    """The front, as a child sees it: a socket for messages, a row of the state table, and inherited descriptors."""

    def __init__(self, socket_fd: int, row: Row, fds: Sequence[int]) -> None:
        self.row = row
        #: Descriptors for the role. A model worker gets its channel's, then pairs of an input and an output slot.
        self.fds = fds
        self._socket_fd = socket_fd
        self._received = bytearray()
        # A blocked read would also be woken, for nothing, each time that the front takes a message.
        self._readable = select.poll()
        self._readable.register(socket_fd, select.POLLIN)

    def receive(self) -> bytes | None:
        """Waits for the next message. None means that the front wants this process to finish and exit."""
        received = self._received
        while True:
            if len(received) >= FRAME_LENGTH.size:
                end = FRAME_LENGTH.size + FRAME_LENGTH.unpack_from(received)[0]
                if len(received) >= end:
                    message = bytes(received[FRAME_LENGTH.size : end])
                    del received[:end]
                    return message
            self._readable.poll()
            try:
                data = os.read(self._socket_fd, _READ_BYTES)
            except ConnectionError:
                return None
            if not data:
                return None
            received += data

    def stays_silent(self, until: float) -> bool:
        """Waits until this time on `monotonic`'s clock, unless there is something for `receive` first."""
        return not self._received and not self._readable.poll(max(0.0, until - monotonic()) * 1000)

    def fileno(self) -> int:
        return self._socket_fd

    def send(self, message: bytes) -> None:
        frame = FRAME_LENGTH.pack(len(message)) + message
        while frame:
            frame = frame[os.write(self._socket_fd, frame) :]


def follow_parent(parent_pid: int) -> None:
    """From now on this process dies with the front, and is deaf to the signals that ask the front to stop."""
    die_with_parent()
    if os.getppid() != parent_pid:
        raise SystemExit(1)
    # A service manager signals every process at once, but only the front knows when the work is done.
    # SIG_IGN would be inherited, and a handler could then not end a program that it has started.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))


def join_parent(parent_pid: int, socket_fd: int, table_fd: int, row_index: int, *fds: int) -> Parent:
    """Takes the numbers that follow the role on a child's command line."""
    follow_parent(parent_pid)
    faulthandler.enable()
    for fd in (socket_fd, table_fd, *fds):
        os.set_inheritable(fd, False)
    row = Row(table_fd, row_index)
    row.start_heartbeat()
    return Parent(socket_fd, row, fds)
