"""Large bodies of known length, which are received into one block and not through the parser."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from edge.core.settings import MIB
from tests.support import graphs
from tests.support.raw_http import read_reply, request
from tests.support.server import Server, tensor, wait_until

INFER = "/v2/models/echo/infer"


@pytest.fixture(scope="module", params=["--express", "--no-express"])
def server(request, tmp_path_factory):
    model = graphs.save(graphs.identity(), tmp_path_factory.mktemp("models") / "echo.onnx")
    with Server(model, request.param, "--no-allow-grpc", "--http-read-timeout-secs", 2) as server:
        yield server


@contextlib.contextmanager
def talk(server, data):
    with server.connect() as connection, connection.makefile("rb") as replies:
        connection.sendall(data)
        yield connection, replies


def call(count, **headers):
    return request(
        INFER, json.dumps({"inputs": [tensor("x", np.arange(count, dtype=np.float32)[None])]}).encode(), **headers
    )


def echoed(replies):
    status, _, reply = read_reply(replies)
    return reply["outputs"][0]["data"] if status == 200 else status


def test_what_follows_a_large_body_is_the_next_request(server):
    counts = [200_000, 1, 90_000, 200_001, 2]
    data = b"".join(map(call, counts[:-1])) + call(counts[-1], connection="close")
    with talk(server, b"") as (connection, replies), ThreadPoolExecutor() as threads:
        threads.submit(connection.sendall, data)
        assert [echoed(replies) for _ in counts] == [list(range(count)) for count in counts]
        assert replies.read() == b""


@pytest.mark.parametrize("headers", [{}, {"connection": "close"}])
def test_a_caller_may_half_close_after_it(server, headers):
    with talk(server, call(200_000, **headers)) as (connection, replies):
        connection.shutdown(socket.SHUT_WR)
        assert echoed(replies) == list(range(200_000))


def test_announced_bodies_take_bounded_room_until_they_stall_or_leave(server):
    front = psutil.Process(server.process.pid)
    before = front.memory_info()

    def blocks():
        return round((front.memory_info().vms - before.vms) / (60 * MIB))

    announcement = request(INFER, b"{", content_length=60 * MIB)
    with contextlib.ExitStack() as callers:
        stalled = [callers.enter_context(talk(server, announcement))[1] for _ in range(5)]
        assert server.is_ready()
        assert blocks() == 2
        assert front.memory_info().rss - before.rss < 30 * MIB
        assert [echoed(replies) for replies in stalled] == [408] * 5
    wait_until(lambda: blocks() == 0)
    with talk(server, announcement):
        wait_until(lambda: blocks() == 1)
    wait_until(lambda: blocks() == 0)
