"""A connection that carries one request after another, and what interrupts that."""

import contextlib
import json
import re
import signal
import socket
import ssl
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support import graphs
from tests.support.certificates import make_certificate
from tests.support.raw_http import read_reply, request
from tests.support.scrape import metric
from tests.support.server import Server, tensor

KEY = {"authorization": "Bearer key"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    graphs.save(graphs.gather(), folder / "gather.onnx")
    graphs.save(graphs.identity(), folder / "echo.onnx")
    graphs.save(graphs.affine(shape=("n",)), folder / "waits/model.onnx")
    (folder / "waits/model-config.yaml").write_text("maxBatchDelay: 50000\nbatchSize: 2")
    return folder


@pytest.fixture(scope="module")
def server(models):
    with Server(models, "--api-key", "key", headers=KEY) as server:
        yield server


def lookup(index, id="id-0", **headers):
    body = f'{{"id":"{id}","inputs":[{{"name":"x","datatype":"INT64","shape":[1],"data":[{index}]}}]}}'
    return request("/v2/models/gather/infer", body.encode(), **KEY | headers)


def single(value):
    return request("/v2/models/waits/infer", json.dumps({"inputs": [tensor("x", np.float32([value]))]}).encode(), **KEY)


def is_read_directly(server, connection):
    """Whether the server's end is in an epoll set that is not the loop's, which has the listener."""
    sockets = {each.raddr[1:]: each.fd for each in psutil.Process(server.process.pid).net_connections()}
    for path in Path(f"/proc/{server.process.pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            watched = set(map(int, re.findall(r"tfd: *(\d+)", path.read_text())))
            if sockets[connection.getsockname()[1:]] in watched and sockets[()] not in watched:
                return True
    return False


@contextlib.contextmanager
def caller(server):
    with server.connect() as connection, connection.makefile("rb") as replies:

        def ask(data, count=1):
            connection.sendall(data)
            return [read_reply(replies) for _ in range(count)]

        ask(request("/v2/health/live", method="GET"))
        ask(request("/v2/health/live", method="GET"))
        server.wait_until(lambda: is_read_directly(server, connection))
        yield ask


def first_values(replies):
    return [body["outputs"][0]["data"][0] if status == 200 else status for status, _, body in replies]


def waiting(server):
    return metric(server, "nv_inference_pending_request_count", model="waits")


def test_each_reply_has_its_own_values_and_ids(server):
    with caller(server) as ask:
        replies = [ask(lookup(n % 10, f"id-{n * n}"))[0] for n in range(200)]
    assert first_values(replies) == [n % 10 * 4 for n in range(200)]
    assert [body["id"] for _, _, body in replies] == [f"id-{n * n}" for n in range(200)]
    assert len({headers["x-request-id"] for _, headers, _ in replies}) == 200
    assert len({frozenset(headers) for _, headers, _ in replies}) == 1


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (lookup(99), [400]),
        (lookup(1.5), [400]),
        (lookup(1, authorization="Bearer kex"), [401]),
        (lookup(2, id="é"), [8]),
        (lookup(2) + lookup(3), [8, 12]),
    ],
    ids=["rejected", "malformed", "wrong key", "unusual id", "pipelined"],
)
def test_an_unusual_request_gets_its_own_answer_and_spoils_no_other(server, other, expected):
    with caller(server) as ask:
        for _ in range(2):
            assert [first_values(ask(lookup(1))) for _ in range(5)] == [[4]] * 5
            assert first_values(ask(other, len(expected))) == expected


def test_a_request_sent_behind_one_in_flight_is_answered_after_it(server):
    with caller(server) as ask:
        ask(single(10), count=0)
        server.wait_until(lambda: waiting(server) == 1)
        ask(lookup(3), count=0)
        server.infer("waits", x=np.float32([0]))
        assert first_values(ask(b"", count=2)) == [21, 12]


@pytest.mark.parametrize("unread", [0, 1], ids=["closes", "resets"])
def test_a_caller_that_leaves_takes_its_request_with_it(server, unread):
    def cancelled():
        return metric(server, "nv_inference_request_failure", model="waits", reason="CANCELED")

    before = cancelled()
    with caller(server) as ask:
        # Closing with a reply unread sends a reset.
        ask(request("/v2/health/live", method="GET") * unread + single(10), count=0)
        server.wait_until(lambda: waiting(server) == 1)
    server.wait_until(lambda: cancelled() == before + 1)
    assert waiting(server) == 0


def test_a_caller_that_half_closes_keeps_its_place_until_it_really_leaves(server):
    def half_close(connection):
        connection.sendall(single(10))
        connection.shutdown(socket.SHUT_WR)
        # The server has seen the end of the input once the reply has begun.
        assert connection.recv(1, socket.MSG_PEEK) == b"H"
        assert waiting(server) == 1

    with server.connect() as connection, connection.makefile("rb") as replies:
        half_close(connection)
        server.infer("waits", x=np.float32([0]))
        assert first_values([read_reply(replies)]) == [21]
    with server.connect() as connection:
        half_close(connection)
    server.wait_until(lambda: waiting(server) == 0)


def test_replies_that_outgrow_the_socket_arrive_whole_and_in_order(server):
    def long_reply(value):
        head = b'{"inputs":[{"name":"x","datatype":"FP32","shape":[1,3500],"parameters":{"binary_data_size":14000}}]}'
        body = head + np.full(3500, value + 0.015625, np.float32).tobytes()
        return request("/v2/models/echo/infer", body, inference_header_content_length=len(head), **KEY)

    def is_answered(count):
        # Giving up too soon only makes the test gentler.
        give_up_at = time.monotonic() + 1
        while metric(server, "nv_inference_request_success", model="echo") < count:
            if time.monotonic() > give_up_at:
                return False
        return True

    with caller(server) as ask:
        sent = 0
        while is_answered(sent):
            ask(long_reply(sent), count=0)
            sent += 1
        values = [np.float32(body["outputs"][0]["data"]) for _, _, body in ask(b"", count=sent)]
    np.testing.assert_array_equal(values, np.repeat(np.arange(sent) + 0.015625, 3500).reshape(sent, 3500))


def test_over_tls_repeated_requests_are_answered_inside_it(models, tmp_path):
    certificate, key = make_certificate(tmp_path)
    context = ssl.create_default_context(cafile=certificate)
    with (
        Server(models / "gather.onnx", "--tls-cert", certificate, "--tls-key", key, verify=context) as server,
        context.wrap_socket(server.connect(), server_hostname="127.0.0.1") as connection,
        connection.makefile("rb") as replies,
    ):
        for index in range(10):
            connection.sendall(lookup(index))
            assert first_values([read_reply(replies)]) == [index * 4]


def test_a_busy_connection_is_not_idle_and_is_closed_by_its_reply_at_shutdown(models):
    flags = "--http-idle-timeout-secs", 2, "--shutdown-delay-secs", 20
    with Server(models / "gather.onnx", *flags) as server, caller(server) as ask:
        dates = set()
        while len(dates) < 5:
            dates.add(ask(lookup(1))[0][1]["date"])
        server.process.send_signal(signal.SIGTERM)
        server.wait_until(lambda: ask(lookup(1))[0][1].get("connection") == "close")
