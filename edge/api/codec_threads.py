"""The threads that decode large bodies and encode large replies, so that the event loop stays quick."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from edge._native.batcher import Job
from edge.errors import Unavailable

#: Bodies and replies above this are decoded, encoded and compressed off the event loop.
LARGE_BYTES = 64 * 1024

_Result = TypeVar("_Result")


def output_bytes(job: Job) -> int:
    size_bytes = 0
    for tensor in job.outputs:
        size_bytes += len(tensor.data)
    return size_bytes


def is_slow_to_encode(job: Job) -> bool:
    wanted = job.request.outputs
    return output_bytes(job) > LARGE_BYTES or (bool(wanted) and any(output.classification for output in wanted))


class CodecThreads:
    """Nothing that waits on a disk or a network belongs here."""

    def __init__(self, count: int, max_output_bytes: int) -> None:
        self._threads = ThreadPoolExecutor(count, "codec", _give_way_to_the_loop)
        self._max_output_bytes = max_output_bytes
        self._output_bytes = 0

    def run(self, work: Callable[[], _Result]) -> "asyncio.Future[_Result]":
        """For work whose memory is counted already, as a body's is by its transport."""
        return asyncio.wrap_future(self._threads.submit(work))

    def encode(self, job: Job, work: Callable[[], _Result]) -> "asyncio.Future[_Result]":
        """Raises Unavailable, because a model can make outputs faster than they can be written. One always fits."""
        size_bytes = output_bytes(job)
        if self._output_bytes and self._output_bytes + size_bytes > self._max_output_bytes:
            raise Unavailable("too many large replies wait to be written (--max-body-bytes)")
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
