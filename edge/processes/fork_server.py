"""The fork server: a child that does a role's imports once, and forks a process for each order of the front's.

It forks twice and the process between exits, so the kernel hands the new process to the front, which is a subreaper.
The front then waits for it, kills it and takes it along in death like any child, and the fork server has no part in it.
"""

import contextlib
import fcntl
import gc
import os
import signal
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from edge.ipc.parent import follow_parent

#: An order is its number and a row of the state table, with descriptors. The answer is its number and a process id.
PACKET = struct.Struct("<QI")
#: The exit code of a fork server that may not fork, and whose successor would do no better.
UNFIT = 78
#: In `ps` and `top`. The kernel keeps 15 characters.
PROCESS_NAME = "edge-forkserver"
# As many as Linux lets one packet carry.
_MOST_FDS = 253


class Ends(NamedTuple):
    """The descriptors that tie a child to the front."""

    socket: int
    output: int
    #: Only the front keeps this pipe open.
    lifeline_reader: int
    lifeline_writer: int

    def kill_on_close(self, group: int) -> None:
        """Has the kernel kill a process group when the front dies, even by SIGKILL.

        The parent-death signal reaches the child but not what the child has started. Closing one end of a pipe signals
        the owner of the other, and here the signal is SIGKILL. Both ends are armed, since either may close first.
        """
        with contextlib.suppress(OSError):  # A sandbox may lack it.
            for fd in (self.lifeline_reader, self.lifeline_writer):
                fcntl.fcntl(fd, fcntl.F_SETOWN, -group)
                fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)


def serve(role: str, preload: Callable[[], None], front_pid: int, socket_fd: int, orders_fd: int) -> list[int]:
    """Returns only in a new process, with the arguments of `join_parent`.

    On any failure it exits, and the front starts what it had ordered without it.
    """
    follow_parent(front_pid)
    _set_name(PROCESS_NAME)
    gc.disable()
    try:
        preload()
        # A thread's locks would be copied without the thread that releases them.
        if len(os.listdir("/proc/self/task")) > 1:
            raise RuntimeError("an import has started a thread, as numpy does if OPENBLAS_NUM_THREADS is over 1")
    except Exception as error:
        print(error, flush=True)
        os._exit(UNFIT)
    # A collection writes to every object that it visits, which would give each process its own copy of them all.
    gc.freeze()
    with socket.socket(fileno=orders_fd) as orders:
        while True:
            packet, fds, flags, _ = socket.recv_fds(orders, PACKET.size, _MOST_FDS)
            if not packet or flags & socket.MSG_CTRUNC:
                os._exit(1)
            if _fork_for(front_pid):
                break
            for fd in fds:
                os.close(fd)
        number, row_index = PACKET.unpack(packet)
        os.setsid()
        try:
            orders.send(PACKET.pack(number, os.getpid()))
        except OSError:  # The front has given the order to another process.
            os._exit(1)
    ends, (table_fd, *others) = Ends(*fds[:4]), fds[4:]
    # The front does this too, but it may be slow to read the answer.
    ends.kill_on_close(os.getpid())
    os.dup2(ends.output, 1)
    os.dup2(ends.output, 2)
    for fd in (socket_fd, ends.output, ends.lifeline_reader, ends.lifeline_writer):
        os.close(fd)
    _set_name(f"edge-{role}")
    return [front_pid, ends.socket, table_fd, row_index, *others]


def _fork_for(front_pid: int) -> bool:
    """Returns True in the new process, once it is the front's child, and False in this one."""
    try:
        if between := os.fork():
            if os.waitpid(between, 0)[1]:
                os._exit(1)
            return False
        between = os.getpid()
        if os.fork():
            os._exit(0)
    except OSError:
        os._exit(1)
    while os.getppid() == between:
        time.sleep(0.0002)
    if os.getppid() != front_pid:
        os._exit(1)
    return True


def _set_name(name: str) -> None:
    """A forked process keeps the fork server's command line, so only its name tells the two apart."""
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(name)
