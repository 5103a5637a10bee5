"""Keeps connections from taking the descriptors that workers and health checks need."""

import resource
from collections.abc import Callable
from typing import Protocol

from edge.host.logs import log

#: Connections over a limit get one answer, so that health checks still do. Past this many, the oldest of them goes.
MAX_SURPLUS = 1024
# What the front holds for a child. A few more children are always allowed for, as for a reload.
_PER_PROCESS, _SPARE_PROCESSES = 16, 6
# For listeners, files and downloads.
_OTHERS = 64


class Closable(Protocol):
    def is_answering(self) -> bool: ...

    def abort(self) -> None: ...


class Descriptors:
    """Counts the connections of all ports against what the process's limit leaves for them."""

    def __init__(self, count_processes: Callable[[], int], reserved: int = 0) -> None:
        self._count_processes = count_processes
        self._limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._reserved = reserved
        self._has_warned = False
        #: Both oldest first.
        self._served: dict[Closable, None] = {}
        self._surplus: dict[Closable, None] = {}

    def add(self, connection: Closable, is_surplus: bool) -> bool:
        """Returns whether it is one too many, here or by its server's own count."""
        room = self._room()
        if len(self._served) >= room - min(room // 8, MAX_SURPLUS):
            is_surplus = True
            if not self._has_warned:
                self._has_warned = True
                log.warning("the limit of %d descriptors leaves room for only %d connections", self._limit, room)
        (self._surplus if is_surplus else self._served)[connection] = None
        while len(self._surplus) > max(1, min(MAX_SURPLUS, room - len(self._served))):
            self._close(next(iter(self._surplus)))
        return is_surplus

    def discard(self, connection: Closable) -> None:
        self._served.pop(connection, None)
        self._surplus.pop(connection, None)

    def shed(self) -> None:
        """Closes idle connections whose room has gone to new workers."""
        if (excess := len(self._served) - self._room()) > 0:
            for connection in [each for each in self._served if not each.is_answering()][:excess]:
                self._close(connection)

    def _room(self) -> int:
        kept = _OTHERS + self._reserved + _PER_PROCESS * (self._count_processes() + _SPARE_PROCESSES)
        return max(self._limit - kept, 16)

    def _close(self, connection: Closable) -> None:
        self.discard(connection)
        connection.abort()
