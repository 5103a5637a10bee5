"""The threads that decode large bodies and encode large replies, so that the event loop stays quick."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

#: Bodies and replies above this are decoded, encoded and compressed off the event loop.
LARGE_BYTES = 64 * 1024

_Result = TypeVar("_Result")


class CodecThreads:
    """A small pool for work on bytes. Nothing that waits on a disk or a network belongs here."""

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, "codec", _give_way_to_the_loop)

    def run(self, work: Callable[[], _Result]) -> "asyncio.Future[_Result]":
        """Runs work on a thread. Its memory must be counted already, as a body's is by its transport."""
        # A cancelled item stays in the pool's queue until a thread reaches it, and must not keep its data that long.
        held = [work]
        result = asyncio.wrap_future(self._threads.submit(lambda: held[0]()))
        result.add_done_callback(lambda _: held.clear())
        return result


def _give_way_to_the_loop() -> None:
    # On Linux this is the thread's own.
    with contextlib.suppress(OSError):
        os.nice(5)
