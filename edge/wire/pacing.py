"""Keeps Python's long work on a thread from holding up the event loop, and ends it when nobody waits for it."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from edge.core.errors import Cancelled

# Any sleep long enough for another thread to wake and take the GIL.
_PAUSE_S = 1e-5
_Result = TypeVar("_Result")


class _Thread(threading.local):
    is_wanted: Callable[[], bool] | None = None


_this_thread = _Thread()


def run_paced(work: Callable[[], _Result], is_wanted: Callable[[], bool]) -> _Result:
    """Runs work on this thread, where `give_way` then takes effect."""
    _this_thread.is_wanted = is_wanted
    try:
        return work()
    finally:
        _this_thread.is_wanted = None


def give_way() -> None:
    """Call it after each fraction of a millisecond's work. Raises Cancelled once the work is not wanted.

    The loop lets go of the GIL at every system call, and would wait out a 5 ms switch interval each time.
    """
    if (is_wanted := _this_thread.is_wanted) is not None:
        if not is_wanted():
            raise Cancelled("the caller left")
        time.sleep(_PAUSE_S)
