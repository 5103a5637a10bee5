"""Callers of `/v1/embeddings`, each on a connection of its own. They ask for base64, as OpenAI's client does."""

import base64
import http.client
import json
import random
import selectors
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from threading import Event

import numpy as np
from httptools import HttpResponseParser

from bench.host import BenchError
from bench.peers.session import Array
from bench.process import HOST

MODEL_NAME = "all-MiniLM-L6-v2"
_TIMEOUT_S = 300
_HEAD = (
    b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)


class Caller:
    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection(HOST, port, timeout=_TIMEOUT_S)

    def embed(self, texts: list[str]) -> list[Array]:
        self._connection.request("POST", "/v1/embeddings", _body(texts), {"Content-Type": "application/json"})
        reply = self._connection.getresponse()
        return _vectors(_checked(reply.status, reply.read()))

    def close(self) -> None:
        self._connection.close()


class _Reply:
    """What httptools reports of one connection's current reply."""

    def __init__(self) -> None:
        self.number = 0
        self.pieces: list[bytes] = []
        self.is_whole = False
        self.on_body = self.pieces.append

    def on_message_complete(self) -> None:
        self.is_whole = True


def embed_all(port: int, texts: list[str], callers: int, each: int) -> Array:
    """Every caller sends `each` of the texts at a time, until none is left.

    They share one thread and decode the replies at the end, since whatever they spend is taken from the server's cores.
    """
    bodies = [_body(texts[start : start + each]) for start in range(0, len(texts), each)]
    unsent = iter([(number, _HEAD % len(body) + body) for number, body in enumerate(bodies)])
    answers = [b""] * len(bodies)

    def send_next(connection: socket.socket, reply: _Reply) -> None:
        if (request := next(unsent, None)) is None:
            selector.unregister(connection)
        else:
            reply.number, reply.is_whole = request[0], False
            reply.pieces.clear()
            connection.sendall(request[1])

    with selectors.DefaultSelector() as selector, ExitStack() as opened:
        for _ in range(callers):
            connection, reply = opened.enter_context(socket.create_connection((HOST, port))), _Reply()
            selector.register(connection, selectors.EVENT_READ, (connection, reply, HttpResponseParser(reply)))
            send_next(connection, reply)
        while selector.get_map():
            if not (ready := selector.select(_TIMEOUT_S)):
                raise BenchError(f"/v1/embeddings gave no answer in {_TIMEOUT_S} s")
            for connection, reply, parser in (key.data for key, _ in ready):
                if not (received := connection.recv(1 << 16)):
                    raise BenchError("/v1/embeddings closed a connection")
                parser.feed_data(received)
                if reply.is_whole:
                    answers[reply.number] = _checked(parser.get_status_code(), b"".join(reply.pieces))
                    send_next(connection, reply)
    return np.array([vector for answer in answers for vector in _vectors(answer)])


def _body(texts: list[str]) -> bytes:
    return json.dumps({"model": MODEL_NAME, "input": texts, "encoding_format": "base64"}).encode()


def _checked(status: int, body: bytes) -> bytes:
    if status != 200:
        raise BenchError(f"/v1/embeddings answered {status}: {body[:300]!r}")
    return body


def _vectors(body: bytes) -> list[Array]:
    return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in json.loads(body)["data"]]


def lone_latencies_s(port: int, texts: list[str], query: str, callers: int, seconds: float) -> list[float]:
    """Of a query that is sent again and again, at random moments, while these callers share the texts without end."""
    is_over, chance, latencies_s = Event(), random.Random(0), []

    def call_in_bulk(number: int) -> None:
        with closing(Caller(port)) as caller:
            while not is_over.is_set():
                caller.embed(texts[number::callers])

    with ThreadPoolExecutor(callers) as threads, closing(Caller(port)) as lone:
        bulk, until = [threads.submit(call_in_bulk, number) for number in range(callers)], time.monotonic() + seconds
        try:
            while time.monotonic() < until:
                time.sleep(chance.uniform(0.005, 0.03))
                began = time.perf_counter()
                lone.embed([query])
                latencies_s.append(time.perf_counter() - began)
        finally:
            is_over.set()
        for each in bulk:
            each.result()
    return latencies_s
