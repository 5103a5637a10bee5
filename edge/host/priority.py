"""Lets a child process with work that can wait give way to those that answer requests."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

_NICENESS = 10


@contextlib.contextmanager
def give_way() -> Iterator[None]:
    """Unless the block raises, this thread and those that the block has started have a lower priority after it."""
    # The heartbeat keeps its priority: on a busy box, a starved process must not be taken for a frozen one.
    heartbeat = _thread_ids() - {threading.get_native_id()}
    yield
    for thread_id in _thread_ids() - heartbeat:
        with contextlib.suppress(OSError):
            niceness = os.getpriority(os.PRIO_PROCESS, thread_id) + _NICENESS
            os.setpriority(os.PRIO_PROCESS, thread_id, niceness)
    # Where the kernel shares the cores out by session, a thread's niceness counts only within this process's own.
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


def _thread_ids() -> set[int]:
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return {threading.get_native_id()}
