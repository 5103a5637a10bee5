"""Keeps one connection's native lane supplied with stencils, and passes on what does not fit them."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from edge._native.batcher import Job
from edge._native.express import Lane
from edge.api.http.call import Call
from edge.api.http.stencils import cut_reply, cut_request

if TYPE_CHECKING:
    from edge.api.http.connection import Connection
    from edge.api.http.server import HttpServer

# Cutting a stencil costs as much as a few requests, so a caller whose messages keep changing seldom pays for one.
_MISSES_BETWEEN_CUTS = 64


class Express:
    def __init__(self, connection: Connection, server: HttpServer, transport: asyncio.Transport) -> None:
        self.lane = Lane(self, server, transport)
        #: The infer calls that the connection has begun during the latest read.
        self.begun: list[Call] = []
        self._connection = connection
        self._transport = transport
        self._max_input_bytes = server.max_input_bytes
        self._pattern: Call | None = None
        self._missed_requests = self._missed_replies = 0

    def read(self, data: bytes) -> None:
        was_at_rest, self.lane.is_open = self.lane.is_open, False
        self.begun.clear()
        self._connection.read(data)
        if was_at_rest and len(self.begun) == 1:
            (call,) = self.begun
            self._missed_requests += 1
            # The second request is the first sign that a caller keeps its connection.
            is_due = self._missed_requests % _MISSES_BETWEEN_CUTS == 2
            if is_due and call.keep_alive and (stencil := cut_request(data, call, self._max_input_bytes)):
                self.lane.requests, self.lane.replies, self._pattern, self._missed_replies = stencil, None, call, 0
                self.lane.plain_fd = _plain_fd(self._transport)

    def adopt(self, job: Job) -> None:
        pattern, headers = self._pattern, dict(job.request.headers)
        assert pattern is not None
        call = Call(pattern.method, pattern.target, headers, headers[b"x-request-id"], keep_alive=True)
        self.lane.is_open = False
        self._connection.take_over(call, job)
        if job.done and job.error is None:
            self._missed_replies += 1
            if self._missed_replies % _MISSES_BETWEEN_CUTS == 1:
                self.lane.replies = cut_reply(job, b"HTTP/1.1 200 OK\r\n" + call.connection_line(keep_alive=True))


def _plain_fd(transport: asyncio.Transport) -> int:
    if transport.is_closing() or transport.get_extra_info("sslcontext") is not None:
        return -1
    return int(transport.get_extra_info("socket").fileno())
