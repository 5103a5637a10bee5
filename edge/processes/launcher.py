"""Gives each `Child` its process, from a fork server or by running the program again, and reaps orphans."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
from collections.abc import Sequence
from time import monotonic

from msgspec import Struct

from edge._native.state_table import adopt_orphans
from edge.host.logs import log
from edge.host.program import FORK_SERVER_ARGUMENT
from edge.processes.child import Child
from edge.processes.fork_server import PACKET, UNFIT
from edge.processes.policy import FROZEN_S, death_of

# A fork server outlives its role's last process by this much, since one model is often unloaded for the next.
_LINGER_S = 5.0
# Linux's __WNOTHREAD: only the calling thread's children. Orphans go to the main thread, which runs the loop.
_THIS_THREAD_ONLY = 0x20000000


class Order(Struct, frozen=True):
    """A process that is wanted. Its descriptors stay open until the child has a process or is killed."""

    child: Child
    role: str
    row_index: int
    fds: Sequence[int]
    since: float


class Launcher:
    """Starts every child of the loop's thread. Those of one role are forked, so they start sooner and share memory.

    The fork server is started by an order, and ended when the role has no process. Any order that it fails to answer
    is executed, so nothing depends on it.
    """

    def __init__(self, table_fd: int, forked_role: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._table_fd = table_fd
        self._forked_role: str | None = forked_role
        self._children: set[Child] = set()
        self._fork_server: tuple[Child, socket.socket] | None = None
        #: By number.
        self._unanswered: dict[int, Order] = {}
        self._numbers = itertools.count()
        self._needed_at = 0.0
        self._last_problem = ""

    def launch(self, order: Order) -> None:
        """A failure comes later, through the child's `on_exit`."""
        self._children.add(order.child)
        if order.role == self._forked_role:
            number, fds = next(self._numbers), [*order.child.ends, self._table_fd, *order.fds]
            with contextlib.suppress(OSError):
                self._fork_server = _, connection = self._fork_server or self._start_fork_server(order.role)
                socket.send_fds(connection, [PACKET.pack(number, order.row_index)], fds)
                self._unanswered[number], self._needed_at = order, order.since
                return
        self._execute(order)

    def check(self, now: float, roles_in_use: set[str]) -> None:
        if self._forked_role in roles_in_use:
            self._needed_at = now
        if self._unanswered:
            self._read_answers()
        if any(now - order.since >= FROZEN_S for order in self._unanswered.values()):
            self._stop_fork_server(f"did not answer within {FROZEN_S:g} s")
        elif now - self._needed_at >= _LINGER_S:
            self._stop_fork_server()
        # Until its order is answered, a forked process cannot be told from an orphan.
        if not self._unanswered:
            self._reap_orphans()

    async def close(self, deadline: float) -> None:
        """Ends the fork server and reaps it, which a container's first process might never do."""
        child = self._fork_server[0] if self._fork_server else None
        self._stop_fork_server()
        while child and child.pid and monotonic() < deadline:
            await asyncio.sleep(0.002)

    def _execute(self, order: Order) -> None:
        if order.child.is_killed:
            order.child.abandon(-signal.SIGKILL)
        else:
            table_fd = self._table_fd
            order.child.execute([order.role], [table_fd, order.row_index, *order.fds], [table_fd, *order.fds])

    def _reap_orphans(self) -> None:
        """A descendant that loses its parent comes to this process, which is a subreaper and may be PID 1."""
        self._children = {child for child in self._children if child.pid}
        with contextlib.suppress(OSError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _THIS_THREAD_ONLY):
                if any(child.pid == ended.si_pid for child in self._children):
                    return
                os.waitpid(ended.si_pid, 0)

    def _start_fork_server(self, role: str) -> tuple[Child, socket.socket]:
        adopt_orphans()
        connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(connection)
            child = Child(lambda _: None, lambda _: None, lambda line: log.info("fork server: %s", line), self._exited)
            child.execute([role, FORK_SERVER_ARGUMENT], [theirs.fileno()], [theirs.fileno()])
            on_failure.pop_all()
        self._children.add(child)
        connection.setblocking(False)
        self._loop.add_reader(connection.fileno(), self._read_answers)
        return child, connection

    def _read_answers(self) -> None:
        assert self._fork_server
        _, connection = self._fork_server
        while True:
            try:
                packet = connection.recv(PACKET.size)
            except BlockingIOError:
                return
            except ConnectionResetError:  # It died with orders unread. The answers that were sent come next.
                continue
            if not packet:
                self._loop.remove_reader(connection.fileno())
                return
            number, pid = PACKET.unpack(packet)
            self._unanswered.pop(number).child.adopt(pid)
            self._last_problem = ""

    def _exited(self, child: Child, outcome: int | OSError) -> None:
        if self._fork_server and self._fork_server[0] is child:
            if outcome == UNFIT:
                self._forked_role = None
            self._stop_fork_server("cannot be used" if outcome == UNFIT else death_of(outcome).detail)

    def _stop_fork_server(self, problem: str = "") -> None:
        if not self._fork_server:
            return
        child, connection = self._fork_server
        # An answer is now either waiting or refused, so no order gets two processes.
        connection.shutdown(socket.SHUT_RD)
        self._read_answers()
        self._loop.remove_reader(connection.fileno())
        connection.close()
        child.kill()
        if problem and problem != self._last_problem:
            log.warning("the fork server %s; a process that starts without it takes more time and memory", problem)
        self._fork_server, self._last_problem = None, problem
        for number in list(self._unanswered):
            self._execute(self._unanswered.pop(number))
