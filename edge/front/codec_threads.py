"""The threads that decode large bodies and encode large replies, so that the event loop stays quick."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from edge._native.batcher import Job
from edge.core.errors import Unavailable, quoted
from edge.host.logs import FloodGuard
from edge.wire.pacing import run_paced

#: Bodies and replies above this are decoded, encoded and compressed off the event loop.
LARGE_BYTES = 64 * 1024

_NO_ROOM = "too many large replies wait to be written (--max-body-bytes)"
_Result = TypeVar("_Result")


class CodecThreads:
    """A small pool for work on bytes. Nothing that waits on a disk or a network belongs here."""

    def __init__(self, count: int, max_output_bytes: int) -> None:
        self._threads = ThreadPoolExecutor(count, "codec", _give_way_to_the_loop)
        self._long_threads = ThreadPoolExecutor(count, "codec-long", _give_way_to_the_loop)
        self._max_output_bytes = max_output_bytes
        self._output_bytes = 0
        self._guard = FloodGuard()

    def run(self, work: Callable[[], _Result], *, is_long: bool = False) -> "asyncio.Future[_Result]":
        """Runs work on a thread. Its memory must be counted already, as a body's is by its transport.

        Work that `is_long`, and so may take seconds, has threads of its own and holds up only its like.
        If the future is cancelled, work that has begun ends at its next `give_way`.
        """
        # A cancelled item stays in the pool's queue until a thread reaches it, and must not keep its data that long.
        held = [work]
        threads = self._long_threads if is_long else self._threads
        result = asyncio.wrap_future(threads.submit(run_paced, lambda: held[0](), lambda: bool(held)))
        result.add_done_callback(lambda _: held.clear())
        return result

    def encode(self, job: Job, work: Callable[[], _Result]) -> "asyncio.Future[_Result]":
        """`run` for a job's outputs, which a model can make faster than they are written. Raises Unavailable."""
        size_bytes = sum(len(tensor.data) for tensor in job.outputs)
        if size_bytes > LARGE_BYTES and self._output_bytes and self._output_bytes + size_bytes > self._max_output_bytes:
            self._guard.log(logging.WARNING, "503 for %s, after its run: %s", quoted(job.request.model), _NO_ROOM)
            raise Unavailable(_NO_ROOM)
        self._output_bytes += size_bytes
        encoded = self.run(work)
        encoded.add_done_callback(lambda _: self._release(size_bytes))
        return encoded

    def _release(self, size_bytes: int) -> None:
        self._output_bytes -= size_bytes


def _give_way_to_the_loop() -> None:
    # On Linux this is the thread's own.
    with contextlib.suppress(OSError):
        os.nice(5)
