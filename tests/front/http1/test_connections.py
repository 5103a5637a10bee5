"""Order, limits and timeouts on real sockets, in both lanes."""

import contextlib
import json
import re
import select
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

from tests.support import graphs
from tests.support.raw_http import read_reply, request
from tests.support.server import Server, tensor, wait_until

INFER = "/v2/models/echo/infer"
LANES = ["--express", "--no-express"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return graphs.save(graphs.identity(), tmp_path_factory.mktemp("models") / "echo.onnx")


@pytest.fixture(scope="module", params=LANES)
def server(request, model):
    with Server(model, request.param, "--max-body-bytes", 3_000_000) as server:
        yield server


@pytest.fixture(scope="module", params=LANES)
def impatient(request, model):
    with Server(model, request.param, "--http-read-timeout-secs", 1, "--http-idle-timeout-secs", 1) as server:
        yield server


@contextlib.contextmanager
def talk(server, data=b""):
    with server.connect() as connection, connection.makefile("rb") as replies:
        connection.sendall(data)
        yield connection, replies


def body(value):
    return json.dumps({"inputs": [tensor("x", np.float32([[value]]))]}).encode()


def echoed(replies):
    status, _, reply = read_reply(replies)
    return reply["outputs"][0]["data"][0] if status == 200 else status


def test_pipelined_calls_are_answered_in_order_whichever_lane_takes_them(server):
    calls = [request(INFER, body(1)), request("/nope", method="GET"), request(INFER, b"{"), request(INFER, body(2))]
    with talk(server, b"".join(calls * 20)) as (connection, replies):
        assert [echoed(replies) for _ in range(80)] == [1, 404, 400, 2] * 20
        connection.sendall(request(INFER, body(3)))
        assert echoed(replies) == 3


def test_a_long_pipeline_of_refusals_does_not_nest(server):
    with talk(server, request(INFER, body(1)) + request(INFER) * 1500) as (_, replies):
        assert [echoed(replies) for _ in range(1501)] == [1] + [400] * 1500


def test_a_pipeline_of_refusals_leaves_the_loop_to_other_callers(model):
    with Server(model, "--no-allow-grpc", "--access-log") as server, talk(server) as (other, other_replies):
        other.sendall(request("/v2", method="GET"))
        assert read_reply(other_replies)[0] == 200
        with talk(server) as (connection, replies):
            connection.sendall(request("/v2", method="GET"))
            assert read_reply(replies)[0] == 200
            # Both are waiting when the server next reads, and the pipeline is first.
            server.process.send_signal(signal.SIGSTOP)
            connection.sendall(b"POST /v2/models/no/infer HTTP/1.1\r\n\r\n" * 600)
            other.sendall(request("/v2/models/other/infer"))
            server.process.send_signal(signal.SIGCONT)
            assert [read_reply(replies)[0] for _ in range(600)] == [400] * 600
        assert read_reply(other_replies)[0] == 400
        server.wait_until(lambda: len(re.findall(r"POST '/v2/models/(\w+)", server.log)) == 601)
        assert re.findall(r"POST '/v2/models/(\w+)", server.log).index("other") < 300


def test_a_request_may_arrive_a_byte_at_a_time(server):
    with talk(server) as (connection, replies):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in request(INFER, body(5)):
            connection.sendall(bytes([byte]))
        assert echoed(replies) == 5


@pytest.mark.parametrize("earlier", [0, 5], ids=["first call", "later call"])
@pytest.mark.parametrize("values", [[1], [1, 2, 3]], ids=["alone", "pipelined"])
def test_a_caller_that_half_closes_gets_its_replies(server, earlier, values):
    with talk(server) as (connection, replies):
        for _ in range(earlier):
            connection.sendall(request(INFER, body(0)))
            assert echoed(replies) == 0
        connection.sendall(b"".join(request(INFER, body(value)) for value in values))
        connection.shutdown(socket.SHUT_WR)
        assert [echoed(replies) for _ in values] == values
        assert replies.read() == b""


@pytest.mark.parametrize("path", ["/v2", "/v2/models/echo", "/v2/models/echo/config", "/models", "/metrics", "/status"])
def test_head_is_a_get_with_no_body(server, path):
    with talk(server, request(path, method="HEAD", connection="close")) as (_, replies):
        head, _, rest = replies.read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200 ") and rest == b""
    assert int(re.search(rb"content-length: (\d+)", head)[1]) > 0


def test_an_http_1_0_caller_is_sent_no_100(server):
    with talk(server, request(INFER, body(6), expect="100-continue").replace(b"HTTP/1.1", b"HTTP/1.0")) as (_, replies):
        assert echoed(replies) == 6


def test_lengths_may_have_any_number_of_leading_zeros(server):
    text = b'{"id":"a",' + body(7)[1:]
    length = "0" * 5000 + str(len(text))
    with talk(server) as (connection, replies):
        for _ in range(5):
            connection.sendall(request(INFER, text, content_length=length, inference_header_content_length=length))
            assert echoed(replies) == 7


@pytest.mark.parametrize(("codings", "expected"), [("gzip, chunked", 501), ("Chunked", 8), ("gzip", 400)])
def test_chunked_is_the_only_transfer_coding(server, codings, expected):
    chunks = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body(8)), body(8))
    with talk(server, request(INFER, chunks, content_length=None, transfer_encoding=codings)) as (_, replies):
        assert echoed(replies) == expected


def test_an_offer_of_http2_is_declined_and_the_body_still_read(server):
    offer = request(INFER, body(4), connection="Upgrade, HTTP2-Settings", upgrade="h2c", http2_settings="AAE")
    with talk(server, offer * 2) as (_, replies):
        assert [echoed(replies), echoed(replies)] == [4, 4]


@pytest.mark.parametrize(
    "data", [request(INFER, body(6), connection="close"), request(INFER, body(6)).replace(b"HTTP/1.1", b"HTTP/1.0")]
)
def test_a_connection_that_is_not_kept_alive_is_closed_after_its_reply(server, data):
    with talk(server, data) as (_, replies):
        assert (echoed(replies), replies.read()) == (6, b"")


def test_chunks_end_an_http_1_0_connection(server):
    head = b"POST %b HTTP/1.0\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked\r\n\r\n" % INFER.encode()
    with talk(server, head + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body(6)), body(6))) as (_, replies):
        assert (echoed(replies), replies.read()) == (6, b"")


def test_a_body_in_tiny_chunks_takes_memory_for_its_bytes_alone(server):
    content = body(7) + b" " * 1_000_000
    chunks = b"".join(b"2\r\n%b\r\n" % content[at : at + 2].ljust(2) for at in range(0, len(content), 2))
    head = b"POST %b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" % INFER.encode()
    status = Path(f"/proc/{server.process.pid}/status")
    status.with_name("clear_refs").write_text("5")  # Its peak starts again from what it holds now.
    before_kb = int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])
    with talk(server, head + chunks + b"0\r\n\r\n") as (_, replies):
        assert echoed(replies) == 7
    # An object for each chunk would take 28 MB.
    assert int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) - before_kb < 10_000


def test_head_gets_no_body(server):
    with talk(server, request("/ping", method="HEAD") + request(INFER, body(7), connection="close")) as (_, replies):
        first, second, _ = replies.read().split(b"\r\n\r\n")
        assert first.startswith(b"HTTP/1.1 200") and second.startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01 not HTTP\r\n\r\n",
        request(INFER, content_length=-1),
        request(INFER, b"0\r\n\r\n", transfer_encoding="chunked"),
        request("localhost:1", method="CONNECT"),
        request("/v2/models/é/ready", method="GET"),
        request("no-slash", method="GET"),
    ],
)
def test_what_is_not_http_gets_a_400_and_is_closed(server, data):
    with talk(server, data) as (_, replies):
        assert (echoed(replies), replies.read()) == (400, b"")


@pytest.mark.parametrize(
    "data",
    [
        request(INFER, cookie="a" * 20_000_000),
        request(INFER, cookie="a" * 70_000),
        request("/" + "a" * 70_000),
        request(INFER, **{f"h{n}": "a" for n in range(20_000)}),
        request(INFER, b"1\r\na\r\n0\r\nt: " + b"a" * 2_000_000, content_length=None, transfer_encoding="chunked"),
    ],
    ids=["20 MB", "70 kB", "URL", "many", "trailer"],
)
def test_oversized_headers_get_a_431(server, data):
    with talk(server, data) as (_, replies):
        assert (echoed(replies), replies.read()) == (431, b"")


def test_a_body_announced_as_too_large_is_refused_before_it_is_sent(server):
    with talk(server, request(INFER, content_length=10**12, expect="100-continue")) as (_, replies):
        assert echoed(replies) == 413


def test_large_bodies_share_a_budget_that_small_ones_and_health_do_not_need(server):
    large = body(8).ljust(2_000_000)

    def status_of_another():
        response = server.client.post(INFER, content=large)
        assert response.status_code == 200 or response.headers["retry-after"]
        return response.status_code

    with contextlib.ExitStack() as uploads:

        def is_refused_beside_an_unfinished_upload():
            # Whichever of the two crosses the budget is refused, and that may be the upload.
            uploads.enter_context(talk(server, request(INFER, large)[:-1]))
            return status_of_another() == 503

        wait_until(is_refused_beside_an_unfinished_upload)
        assert server.is_ready() and server.client.post(INFER, content=body(1)).status_code == 200
    wait_until(lambda: status_of_another() == 200, "the budget to be given back")


@pytest.mark.parametrize("start", [b"POST /v2/models/echo/infer HTTP/1.1\r\nx: ", request(INFER, content_length=9000)])
def test_a_trickle_of_headers_or_body_gets_a_408(impatient, start):
    with talk(impatient, start) as (connection, replies):
        for _ in range(300):
            if select.select([connection], [], [], 0.1)[0]:
                break
            connection.sendall(b"a")
        else:
            pytest.fail("the server kept listening")
        assert echoed(replies) == 408


@pytest.mark.parametrize("first", [b"", request(INFER, body(1))])
def test_an_idle_connection_is_closed(impatient, first):
    with talk(impatient, first) as (_, replies):
        assert replies.read().count(b"HTTP/1.1 200") == bool(first)


def test_a_caller_that_does_not_read_its_reply_is_cut_off(impatient):
    data = bytes(32_000_000)
    entry = {
        "name": "x",
        "datatype": "FP32",
        "shape": [1, len(data) // 4],
        "parameters": {"binary_data_size": len(data)},
    }
    head = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    with talk(impatient, request(INFER, head + data, inference_header_content_length=len(head))) as (connection, _):
        assert connection.recv(12) == b"HTTP/1.1 200"

        def is_cut_off():
            try:
                connection.send(b"\n")
            except OSError:
                return True

        wait_until(is_cut_off)


def test_over_the_connection_limit_inference_gets_503_but_health_is_answered(model):
    with Server(model, "--max-connections", 2) as server, talk(server, request(INFER, body(1))) as (kept, kept_replies):
        assert echoed(kept_replies) == 1
        with talk(server, request(INFER, body(1))) as (_, replies):
            assert (echoed(replies), replies.read()) == (503, b"")
        with talk(server, request("/ping", method="GET")) as (_, replies):
            assert read_reply(replies)[0] == 200
        kept.sendall(request(INFER, body(2)))
        assert echoed(kept_replies) == 2
