"""A child process's link to the front: its messages, its row of the state table, and a life tied to the front's."""

import faulthandler
import os
import signal
import struct
from collections.abc import Sequence
from functools import partial

from edge._native.state_table import Row, die_with_parent

#: A child is this program, run with: CHILD_ARGUMENT role parent-pid socket-fd table-fd row-index [more fds].
CHILD_ARGUMENT = "_child"
#: Each message on the socket follows its length.
FRAME_LENGTH = struct.Struct("<I")


class Parent:
    def __init__(self, socket_fd: int, row: Row, fds: Sequence[int]) -> None:
        self.row = row
        #: Descriptors for the role. A model worker gets its input slot, then its output slot.
        self.fds = fds
        self._reader = open(socket_fd, "rb", closefd=False)  # noqa: SIM115
        self._socket_fd = socket_fd

    def receive(self) -> bytes | None:
        """Waits for the next message. None means that the front wants this process to finish and exit."""
        try:
            prefix = self._reader.read(FRAME_LENGTH.size)
            if len(prefix) < FRAME_LENGTH.size:
                return None
            (size,) = FRAME_LENGTH.unpack(prefix)
            message = self._reader.read(size)
        except ConnectionError:
            return None
        return message if len(message) == size else None

    def send(self, message: bytes) -> None:
        frame = FRAME_LENGTH.pack(len(message)) + message
        while frame:
            frame = frame[os.write(self._socket_fd, frame) :]


def join_parent(arguments: Sequence[str]) -> Parent:
    parent_pid, socket_fd, table_fd, row_index, *fds = map(int, arguments)
    die_with_parent()
    if os.getppid() != parent_pid:
        raise SystemExit(1)
    # A service manager signals every process at once, but only the front knows when the work is done.
    # SIG_IGN would be inherited, and a handler could then not end a program that it has started.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))
    faulthandler.enable()
    for fd in (socket_fd, table_fd, *fds):
        os.set_inheritable(fd, False)
    row = Row(table_fd, row_index)
    row.start_heartbeat()
    return Parent(socket_fd, row, fds)
