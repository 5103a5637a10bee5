"""Sends HTTP requests on a fixed schedule however slowly they are answered, which wrk cannot do."""

import asyncio
import math
import time
from typing import cast

import httptools
import msgspec
import uvloop

from bench.host import BenchError
from bench.process import HEADER_LENGTH, HOST
from bench.samples import Body

DRAIN_TIMEOUT_S = 30


class Outcome(msgspec.Struct, frozen=True):
    #: 0 where the connection was lost.
    status: int
    #: From when the request was due, so a late send counts against the server rather than for it.
    latency_s: float


class _Connection(asyncio.Protocol):
    def __init__(self, idle: "list[_Connection]", outcomes: list[Outcome]) -> None:
        self._idle, self._outcomes = idle, outcomes
        self._parser = httptools.HttpResponseParser(self)
        self._due: float | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, request: bytes, due: float) -> None:
        self._due = due
        self.transport.write(request)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._finish(self._parser.get_status_code())
        if self._parser.should_keep_alive():
            self._idle.append(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._finish(0)
        if self in self._idle:
            self._idle.remove(self)

    def _finish(self, status: int) -> None:
        if self._due is not None:
            self._outcomes.append(Outcome(status, time.perf_counter() - self._due))
            self._due = None


def send_at_rate(port: int, path: str, body: Body | None, rate: float, seconds: float) -> list[Outcome]:
    """Opens another connection whenever all are busy. A request that gets no reply makes the run invalid."""
    lines = [f"{'POST' if body else 'GET'} {path} HTTP/1.1", f"Host: {HOST}:{port}"]
    if body:
        lines.append(f"Content-Length: {len(body.content)}")
        lines += [f"{HEADER_LENGTH}: {body.header_bytes}"] if body.header_bytes else []
    request = "\r\n".join([*lines, "", ""]).encode() + (body.content if body else b"")
    count = math.ceil(rate * seconds)
    outcomes: list[Outcome] = uvloop.run(_send(port, request, rate, count))
    if lost := count - sum(1 for outcome in outcomes if outcome.status):
        raise BenchError(f"{lost} of {count} requests to {path} got no reply")
    return outcomes


async def _send(port: int, request: bytes, rate: float, count: int) -> list[Outcome]:
    loop = asyncio.get_running_loop()
    idle: list[_Connection] = []
    outcomes: list[Outcome] = []

    async def connect_and_send(due: float) -> None:
        try:
            _, connection = await loop.create_connection(lambda: _Connection(idle, outcomes), HOST, port)
        except OSError:
            outcomes.append(Outcome(0, 0))
        else:
            connection.send(request, due)

    start = time.perf_counter()
    async with asyncio.TaskGroup() as connecting:
        for index in range(count):
            due = start + index / rate
            while (early_s := due - time.perf_counter()) > 0:
                # uvloop's timers count whole milliseconds, and a shorter sleep would spin.
                await asyncio.sleep(max(early_s, 0.001))
            if idle:
                idle.pop().send(request, due)
            else:
                connecting.create_task(connect_and_send(due))
    deadline = time.perf_counter() + DRAIN_TIMEOUT_S
    while len(outcomes) < count and time.perf_counter() < deadline:
        await asyncio.sleep(0.01)
    for connection in list(idle):
        connection.transport.close()
    return outcomes
