"""Replies that are written in pieces, on every kind of connection."""

import contextlib
import http.client
import json
import socket
import ssl

import pytest
from onnx.helper import make_node

from tests.support import graphs
from tests.support.certificates import make_certificate
from tests.support.puppets import add_model
from tests.support.scrape import metric
from tests.support.server import NO_TRUST, Server

COUNT = 700_000


@pytest.fixture(scope="module", params=["--express", "--no-express", "tls"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    nodes, inputs = [make_node("Range", ["zero", "count", "one"], ["y"])], [graphs.value("count", [], "INT64")]
    add_model(folder, "count", graphs.build(nodes, inputs, [graphs.value("y", ["n"], "INT64")], zero=0, one=1))
    flags, tls = [request.param], None
    if request.param == "tls":
        certificate, key = make_certificate(tmp_path_factory.mktemp("tls"))
        flags, tls = ["--tls-cert", certificate, "--tls-key", key], ssl.create_default_context(cafile=certificate)
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))"
    with Server(folder, *flags, "--memory-limit", 1 << 30, prelude=prelude, verify=tls or NO_TRUST) as server:
        server.tls = tls
        yield server


def connect(server):
    return server.tls.wrap_socket(server.connect(), server_hostname="127.0.0.1") if server.tls else server.connect()


def request(count, version="1.1", **parameters):
    inputs = [{"name": "count", "datatype": "INT64", "shape": [], "data": [count]}]
    body = json.dumps({"inputs": inputs, "id": '],"data":[]', "parameters": parameters})
    head = f"POST /v2/models/count/infer HTTP/{version}\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


class Replies:
    """Gives `http.client` one buffered reader for all the replies of a connection."""

    def __init__(self, connection):
        self._file = connection.makefile("rb")

    def __getattr__(self, name):
        return (lambda *_: self) if name in ("makefile", "close") else getattr(self._file, name)

    def read_one(self):
        reply = http.client.HTTPResponse(self)
        reply.begin()
        return reply.headers, reply.read()


def values(body):
    return json.loads(body)["outputs"][0]["data"]


def test_long_and_short_replies_keep_their_order_on_one_connection(server):
    with connect(server) as connection:
        connection.sendall(request(COUNT) + request(3) + request(COUNT, binary_data_output=True) + request(2))
        replies = Replies(connection)
        (long_head, long), (_, short), (binary_head, binary), (_, last) = (replies.read_one() for _ in range(4))
    assert (long_head["transfer-encoding"], long_head["content-length"]) == ("chunked", None)
    assert values(long) == list(range(COUNT)) and (values(short), values(last)) == ([0, 1, 2], [0, 1])
    data = binary[int(binary_head["inference-header-content-length"]) :]
    assert memoryview(data).cast("q").tolist() == list(range(COUNT)) and binary_head["content-length"]


def test_http_10_gets_no_chunks_and_the_connection_marks_the_end(server):
    with connect(server) as connection:
        connection.sendall(request(COUNT, "1.0"))
        head, body = Replies(connection).read_one()
    assert head["transfer-encoding"] is None and values(body) == list(range(COUNT))


def test_a_reply_that_ends_its_connection_arrives_whole_with_calls_still_in_the_pipeline(server):
    kept = request(COUNT, "1.0").replace(b"Host:", b"Connection: keep-alive\r\nHost:")
    with connect(server) as connection:
        connection.sendall(kept * 2)
        replies = Replies(connection)
        assert replies.peek(1)
        connection.sendall(kept)
        assert values(replies.read_one()[1]) == list(range(COUNT))


def test_a_reply_is_charged_while_it_waits_and_shows_in_the_status_and_the_metrics(server):
    def budget():
        return server.client.get("/status").json()

    with connect(server) as connection:
        connection.sendall(request(4_000_000))
        assert connection.recv(12) == b"HTTP/1.1 200"
        status = budget()
        assert status["memory"]["limit_bytes"] == metric(server, "edge_memory_limit_bytes") == 1 << 30
        assert status["memory"]["request_bytes"] >= 32_000_000
        assert metric(server, "edge_memory_budget_bytes", use="request") >= 32_000_000
        model_bytes = metric(server, "edge_model_budget_bytes", model="count", use="model")
        assert status["models"][0]["model_bytes"] == status["memory"]["model_bytes"] == model_bytes > 0
    server.wait_until(lambda: budget()["memory"]["request_bytes"] == 0, "the charge to go with the caller")


def test_connections_that_never_speak_leave_descriptors_for_a_health_check(server):
    with contextlib.ExitStack() as silent:
        sockets = [silent.enter_context(server.connect()) for _ in range(500)]
        with connect(server) as connection:
            connection.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert sockets[300].recv(1, socket.MSG_PEEK) == b"", "the oldest of the surplus were closed"
