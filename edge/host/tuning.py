"""Sets the front process up for serving: its descriptor limit, its allocator and its garbage collector."""

import asyncio
import contextlib
import ctypes
import gc
import resource
from typing import Any

from edge.core.settings import MIB

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TRIM_EVERY_S = 10.0


def before_starting() -> None:
    # Starting makes objects that live for ever, and no garbage.
    gc.disable()
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))


def once_started(memory_limit_bytes: int) -> None:
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        # By default glibc gives a large body's memory back at once, and faulting it in again for the next one costs
        # more than all the copies do. So it is kept, as far as a small box can spare it, and given back on a timer.
        libc.mallopt(_M_MMAP_THRESHOLD, min(32 * MIB, memory_limit_bytes // 256))
        libc.mallopt(_M_TRIM_THRESHOLD, min(128 * MIB, memory_limit_bytes // 64))
        _trim(libc)


def _trim(libc: Any) -> None:
    libc.malloc_trim(0)
    asyncio.get_running_loop().call_later(_TRIM_EVERY_S, _trim, libc)
