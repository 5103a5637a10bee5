"""Sends ready-made HTTP requests to a loopback port, in a closed loop or on a schedule, and times the replies."""

import asyncio
import contextlib
import ctypes
import itertools
import math
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic
from typing import cast

import httptools
import uvloop
from msgspec import Struct

HOST = "127.0.0.1"
NO_REPLY = "no reply"
_BUSY_SHARE = 0.9
_LATE_S = 0.001
_READY_CONNECTIONS = 16
_TFD_TIMER_ABSTIME = 1


class Point(Struct, frozen=True, kw_only=True):
    """One level of load. The times are those of successful replies, and None if there were none."""

    #: In a closed loop.
    connections: int | None = None
    #: At a fixed rate.
    offered_per_s: float | None = None
    replies: int
    replies_per_s: float
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None
    #: By HTTP status, or NO_REPLY.
    errors: dict[str, int] = {}
    #: The generator was never idle, or its own late sends made up most of the p99.
    generator_limited: bool = False

    def meets(self, target_ms: float) -> bool:
        return not self.errors and self.p99_ms is not None and self.p99_ms <= target_ms


class Timings(Struct, frozen=True):
    #: Of the successful replies, in rising order.
    latencies_s: list[float]
    errors: dict[str, int]
    elapsed_s: float
    generator_limited: bool

    def point(self, *, connections: int | None = None, offered_per_s: float | None = None) -> Point:
        p50, p90, p99 = (round(_rank(self.latencies_s, share) * 1e3, 3) or None for share in (0.5, 0.9, 0.99))
        return Point(
            connections=connections,
            offered_per_s=offered_per_s,
            replies=len(self.latencies_s),
            replies_per_s=round(len(self.latencies_s) / self.elapsed_s, 3),
            p50_ms=p50,
            p90_ms=p90,
            p99_ms=p99,
            errors=self.errors,
            generator_limited=self.generator_limited,
        )


class Target(Struct, frozen=True):
    port: int
    #: Whole HTTP requests, sent in turn.
    requests: Sequence[bytes]
    #: How long after the end of the load a reply may come.
    patience_s: float


def closed_loop(target: Target, connections: int, seconds: float) -> Timings:
    """Each connection sends its next request when the last is answered."""

    async def measure() -> Timings:
        with contextlib.closing(_Traffic(target, connections)) as traffic:
            await traffic.begin(connections)
            traffic.repeat_until = traffic.started + seconds
            traffic.expected = connections
            for _ in range(connections):
                traffic.offer(monotonic())
            await traffic.finish(seconds)
            return traffic.timings(seconds)

    return uvloop.run(measure())


def fixed_rate(target: Target, rate: float, seconds: float, most_connections: int) -> Timings:
    """Times each request from when it was due, so one that a stalled server holds up counts against the server."""
    count = max(1, math.ceil(rate * seconds))

    async def measure() -> Timings:
        def send_due() -> None:
            now, sent = monotonic(), len(traffic.lateness_s)
            while sent < count and (due := traffic.started + sent / rate) <= now:
                traffic.lateness_s.append(now - due)
                traffic.offer(due)
                sent += 1
            alarm.set(due) if sent < count else alarm.stop()

        with (
            contextlib.closing(_Traffic(target, most_connections)) as traffic,
            contextlib.closing(Alarm(send_due)) as alarm,
        ):
            await traffic.begin(min(_READY_CONNECTIONS, most_connections))
            traffic.expected = count
            send_due()
            await traffic.finish(seconds)
            return traffic.timings(count / rate)

    return uvloop.run(measure())


class _Connection(asyncio.Protocol):
    def __init__(self, traffic: "_Traffic") -> None:
        self._traffic = traffic
        self._parser = httptools.HttpResponseParser(self)
        #: Of the request in flight; 0 for none.
        self.due = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._traffic.connected.add(self)
        self._traffic.free(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.transport.abort()

    def on_message_complete(self) -> None:
        due, self.due = self.due, 0.0
        if not due:
            return
        if self._parser.should_keep_alive():
            self._traffic.free(self)
        else:
            self.transport.close()
        self._traffic.record(due, self._parser.get_status_code())

    def connection_lost(self, error: Exception | None) -> None:
        self._traffic.lose(self)


class _Traffic:
    """Gives each request to an idle connection, or to the next one that comes free or is opened."""

    def __init__(self, target: Target, most_connections: int) -> None:
        self._target = target
        self._requests = itertools.cycle(target.requests)
        self._room = most_connections
        self._idle: list[_Connection] = []
        self._waiting: deque[float] = deque()
        self._opening: set[asyncio.Task[None]] = set()
        self._done = asyncio.Event()
        self._latencies_s: list[float] = []
        self._errors: Counter[str] = Counter()
        self.connected: set[_Connection] = set()
        self.lateness_s: list[float] = []
        #: Requests that have not ended, those still to be sent included.
        self.expected = 0
        #: Until then, each request that ends is followed by another.
        self.repeat_until = 0.0

    async def begin(self, connections: int) -> None:
        for _ in range(connections):
            self._open()
        await asyncio.wait(self._opening, timeout=self._target.patience_s)
        self.started, self._busy_before_s = monotonic(), _busy_s()

    def offer(self, due: float) -> None:
        if self._idle:
            connection = self._idle.pop()
            connection.due = due
            connection.transport.write(next(self._requests))
        else:
            self._waiting.append(due)
            self._open()

    def free(self, connection: _Connection) -> None:
        self._idle.append(connection)
        if self._waiting:
            self.offer(self._waiting.popleft())

    def record(self, due: float, status: int) -> None:
        if self._done.is_set():
            return
        now = monotonic()
        if status == 200:
            self._latencies_s.append(now - due)
        else:
            self._errors[str(status or NO_REPLY)] += 1
        if now < self.repeat_until:
            self.offer(now)
        else:
            self.expected -= 1
            if not self.expected:
                self._done.set()

    def lose(self, connection: _Connection) -> None:
        self.connected.discard(connection)
        if connection in self._idle:
            self._idle.remove(connection)
        self._vacate(connection.due)

    async def finish(self, seconds: float) -> None:
        try:
            await asyncio.wait_for(self._done.wait(), seconds + self._target.patience_s)
        except TimeoutError:
            self._errors[NO_REPLY] += self.expected

    def timings(self, least_s: float) -> Timings:
        elapsed_s, busy_s = max(monotonic() - self.started, least_s), _busy_s() - self._busy_before_s
        latencies_s = sorted(self._latencies_s)
        late = _rank(sorted(self.lateness_s), 0.99) > max(_LATE_S, _rank(latencies_s, 0.99) / 2)
        return Timings(latencies_s, dict(self._errors), elapsed_s, late or busy_s > _BUSY_SHARE * elapsed_s)

    def close(self) -> None:
        self._done.set()
        for connection in list(self.connected):
            connection.transport.abort()

    def _open(self) -> None:
        if self._room and not self._done.is_set():
            self._room -= 1
            self._opening.add(task := asyncio.create_task(self._connect()))
            task.add_done_callback(self._opening.discard)

    async def _connect(self) -> None:
        try:
            await asyncio.get_running_loop().create_connection(lambda: _Connection(self), HOST, self._target.port)
        except OSError:
            self._vacate(self._waiting.popleft() if self._waiting else 0)

    def _vacate(self, unanswered_due: float) -> None:
        self._room += 1
        if unanswered_due:
            self.record(unanswered_due, 0)
        if self._waiting:
            self._open()


def _rank(ordered: Sequence[float], share: float) -> float:
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else 0


def _busy_s() -> float:
    """The time that this thread has spent running or, where the kernel counts it, waiting for a core."""
    try:
        return time.thread_time() + int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return time.thread_time()


class Alarm:
    """A timer for the event loop that is good to microseconds, where uvloop's own count whole milliseconds.

    Each time that it rings, `on_ring` must set it again or stop it.
    """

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
