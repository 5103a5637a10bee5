"""A timer for the event loop that is good to microseconds, where uvloop's own count whole milliseconds."""

import asyncio
import ctypes
import os
import time
from collections.abc import Callable

_TFD_TIMER_ABSTIME = 1


class Alarm:
    """Each time that it rings, `on_ring` must set it again or stop it."""

    def __init__(self, on_ring: Callable[[], None]) -> None:
        # `os.timerfd_create` needs Python 3.13.
        libc = ctypes.CDLL(None, use_errno=True)
        self._settime = libc.timerfd_settime
        self._fd = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # An itimerspec: the interval, then the expiry, each as seconds and nanoseconds.
        self._times = (ctypes.c_long * 4)()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._fd, on_ring)

    def set(self, when: float) -> None:
        """`when` is on the clock of `time.monotonic`."""
        self._times[2], self._times[3] = divmod(int(when * 1e9), 10**9)
        self._settime(self._fd, _TFD_TIMER_ABSTIME, self._times, None)

    def stop(self) -> None:
        self.set(0)

    def close(self) -> None:
        self._loop.remove_reader(self._fd)
        os.close(self._fd)
