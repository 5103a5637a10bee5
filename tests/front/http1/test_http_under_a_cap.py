"""Huge replies, slow readers, slow senders and idle crowds, against a server in 1 GiB."""

import gzip
import http.client
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier

import numpy as np
import psutil
import pytest

from bench.chaos import abuses, calls, models
from bench.chaos.calls import SERVED, Call, fill_body, infer_path
from bench.memory_cap import GIB, MIB
from bench.process import HEADER_LENGTH
from tests.support.capped import CappedServer
from tests.support.puppets import worker_of
from tests.support.server import outputs_of

READ_TIMEOUT_S = 2
#: 0, 1, 2 and so on, so that a piece that is lost, repeated or misplaced shows.
COUNT = """(int64[1] size) => (int64[n] y) <int64 zero = {0}, int64 one = {1}> {
    end = Squeeze(size)  y = Range(zero, end, one) }"""
NUMBERS = 2_000_000
#: The path, the body and the headers of each way to ask for them.
FORMS = {
    "json": (infer_path("count"), fill_body(4 * NUMBERS).content, {}),
    "gzip": (infer_path("count"), fill_body(4 * NUMBERS).content, {"accept-encoding": "gzip"}),
    "binary": (infer_path("count"), fill_body(4 * NUMBERS, is_binary=True).content, {}),
    "predictions": ("/predictions/count", json.dumps([NUMBERS]), {}),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    graphs = {"fill": models.FILL, "count": COUNT, "largest": models.LARGEST, "strings": models.STRINGS}
    for name, graph in graphs.items():
        models.add_model(repository, name, graph)
    return repository


@pytest.fixture(scope="module")
def shared(repository):
    with CappedServer(GIB, repository, "--http-read-timeout-secs", READ_TIMEOUT_S) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    shared.check()


def connect(server):
    """With a small buffer, so that what is not read stays with the server."""
    connection = http.client.HTTPConnection(server.address, timeout=60)
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * 1024)
    return closing(connection)


@pytest.mark.parametrize("size_mib", [250, 500])
def test_a_tiny_request_for_a_huge_json_reply_is_served_whole_or_refused(server, size_mib):
    answer = calls.ask_fill(server.http, "fill", size_mib * MIB)
    assert answer == SERVED or answer.is_memory_refusal, answer
    assert calls.ask_fill(server.http, "fill", 8) == SERVED
    assert not server.lost_workers("fill")


def test_another_models_large_call_ends_while_huge_json_replies_are_being_written(server):
    def is_right(reply):
        begun.wait()
        assert reply.chunked
        return calls.is_filled(reply, 16 * MIB)

    begun = Barrier(3, timeout=60)
    with ThreadPoolExecutor(2) as threads:
        huge = [
            threads.submit(Call(server.http, infer_path("fill"), fill_body(64 * MIB)).answer, is_right) for _ in "12"
        ]
        begun.wait()
        other = server.infer("count", size=[50_000])
        have_ended = [each.done() for each in huge]
    assert [each.result() for each in huge] == [SERVED] * 2
    assert have_ended == [False] * 2
    assert np.array_equal(outputs_of(other)["y"], np.arange(50_000))


@pytest.fixture(scope="module")
def slow_reads(shared):
    """By form, the future of a reply and its body. All are read at once, for longer than a stall may last."""

    def read(path, body, headers):
        with connect(shared) as connection:
            connection.request("POST", path, body, headers)
            reply, pieces = connection.getresponse(), []
            for _ in range(15 * READ_TIMEOUT_S):
                pieces.append(reply.read(64 * 1024))
                time.sleep(0.1)
            return reply, b"".join([*pieces, reply.read()])

    with ThreadPoolExecutor(len(FORMS)) as threads:
        return {form: threads.submit(read, *request) for form, request in FORMS.items()}


@pytest.mark.parametrize("form", FORMS)
def test_a_large_reply_that_is_read_slowly_arrives_whole_and_right(server, slow_reads, form):
    reply, body = slow_reads[form].result()
    assert reply.status == 200, body
    assert reply.chunked or form == "binary"
    if form == "binary":
        numbers = np.frombuffer(body[int(reply.getheader(HEADER_LENGTH)) :], np.int64)
    elif form == "predictions":
        numbers = json.loads(body)
    else:
        (output,) = json.loads(gzip.decompress(body) if form == "gzip" else body)["outputs"]
        numbers = np.reshape(output["data"], output["shape"])
    assert np.array_equal(numbers, np.arange(NUMBERS))


def test_a_reader_that_stalls_is_closed_and_cannot_take_its_reply_for_whole(server):
    def is_open():
        return any(each.raddr[1:] == (port,) for each in psutil.Process(server.process.pid).net_connections("tcp"))

    with connect(server) as connection:
        port = connection.sock.getsockname()[1]
        connection.request("POST", infer_path("fill"), fill_body(32 * MIB).content)
        reply = connection.getresponse()
        assert reply.status == 200 and is_open()
        server.wait_until(lambda: not is_open(), "the close")
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            reply.read()


def test_uploads_that_trickle_get_a_408_however_much_came_before_and_leave_room(server):
    answers = abuses.trickle_uploads(server.http, "largest", 32 * MIB)
    assert {each.status for each in answers if not each.is_memory_refusal} == {"408"}, answers
    assert calls.ask_largest(server.http, "largest", 60 * MIB) == SERVED


def test_strings_are_charged_by_their_number_as_well_as_their_bytes(server):
    answer = calls.ask_empty_strings(server.http, "strings", 3_000_000)
    assert answer == SERVED or answer.is_memory_refusal, answer
    # As many bytes as the body that the trickling uploads leave room for.
    answer = calls.ask_empty_strings(server.http, "strings", 15 * MIB)
    assert answer.status == "413" and answer.is_memory_refusal, answer
    assert calls.ask_empty_strings(server.http, "strings", 100_000) == SERVED
    assert not server.lost_workers("strings")


@pytest.mark.parametrize("port", ["http", "grpc"])
def test_idle_connections_leave_descriptors_for_liveness_and_for_a_new_worker(repository, port):
    def ask_on(connection):
        connection.request("POST", infer_path("fill"), fill_body(8).content)
        return calls.read_answer(connection.getresponse, lambda reply: calls.is_filled(reply, 2))

    # No timeout may make the room.
    flags = ["--http-read-timeout-secs", 600, "--http-idle-timeout-secs", 600]
    with CappedServer(GIB, repository / "fill", *flags, descriptors=1024) as server, connect(server) as kept:
        worker = worker_of(server, "fill")
        assert ask_on(kept) == SERVED
        with abuses.idle_connections(server.ports[port]):
            assert Call(server.http, "/v2/health/live").answer() == SERVED
            os.kill(worker, signal.SIGKILL)
            server.wait_until(lambda: set(server.worker_pids("fill")) - {worker}, "a new worker")
            assert ask_on(kept) == SERVED
            assert Call(server.http, "/v2/health/live").answer() == SERVED
            if port == "http":
                assert calls.ask_fill(server.http, "fill", 8).status == "503"
        server.wait_until(lambda: calls.ask_fill(server.http, "fill", 8) == SERVED, "room for a new caller")
