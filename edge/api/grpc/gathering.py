"""Lets unary calls that arrive one after another reach the batcher together."""

import asyncio
from collections.abc import Callable
from time import monotonic

#: A turn of the loop that takes longer than this had something to do.
EMPTY_TURN_S = 8e-6
#: About what gRPC's own thread needs to hand over a call that it has ready.
IDLE_S = 60e-6
LONGEST_S = 0.002


class Gathering:
    """grpc.aio hands over one call at a time, more slowly than a small model answers, however many are waiting.

    So no queue forms, and each call pays for a trip to the worker. Calls are held here for as long as the loop has
    other work. The loop is polled meanwhile, because its timers count whole milliseconds.
    """

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._held: list[asyncio.Future[None]] = []
        self._first_at = self._busy_at = self._turn_at = 0.0

    def hold(self) -> "asyncio.Future[None]":
        """Calls are let go in the order in which they came."""
        if not self._held:
            self._first_at = self._busy_at = self._turn_at = self._clock()
            self._loop.call_soon(self._turn)
        self._held.append(released := self._loop.create_future())
        return released

    def _turn(self) -> None:
        now = self._clock()
        if now - self._turn_at > EMPTY_TURN_S:
            self._busy_at = now
        self._turn_at = now
        if now - self._busy_at < IDLE_S and now - self._first_at < LONGEST_S:
            self._loop.call_soon(self._turn)
            return
        for released in self._held:
            if not released.done():
                released.set_result(None)
        self._held.clear()
