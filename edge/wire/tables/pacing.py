"""Keeps Python's work on a long table from holding up the event loop."""

import threading
import time

# Any sleep long enough for another thread to wake and take the GIL.
_PAUSE_S = 1e-5


def give_way() -> None:
    """Call it after each fraction of a millisecond's work.

    The loop lets go of the GIL at every system call, and would wait out a 5 ms switch interval each time.
    """
    if threading.current_thread() is not threading.main_thread():
        time.sleep(_PAUSE_S)
