"""Callers of `/v1/embeddings`, each on a connection of its own. They ask for base64, as OpenAI's client does."""

import base64
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import Empty, SimpleQueue
from threading import Event

import numpy as np

from bench.host import BenchError
from bench.peers.session import Array
from bench.process import HOST

MODEL_NAME = "all-MiniLM-L6-v2"


class Caller:
    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection(HOST, port, timeout=300)

    def embed(self, texts: list[str]) -> list[Array]:
        body = json.dumps({"model": MODEL_NAME, "input": texts, "encoding_format": "base64"}).encode()
        self._connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
        reply = self._connection.getresponse()
        if reply.status != 200:
            raise BenchError(f"/v1/embeddings answered {reply.status}: {reply.read()[:300]!r}")
        return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in json.load(reply)["data"]]

    def close(self) -> None:
        self._connection.close()


def embed_all(port: int, texts: list[str], callers: int, each: int) -> Array:
    """Every caller sends `each` of the texts at a time, until none is left."""
    starts: SimpleQueue[int] = SimpleQueue()
    for start in range(0, len(texts), each):
        starts.put(start)
    answers: dict[int, list[Array]] = {}

    def call(_: int) -> None:
        with closing(Caller(port)) as caller:
            while True:
                try:
                    start = starts.get_nowait()
                except Empty:
                    return
                answers[start] = caller.embed(texts[start : start + each])

    with ThreadPoolExecutor(callers) as threads:
        list(threads.map(call, range(callers)))
    return np.array([vector for start in sorted(answers) for vector in answers[start]])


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
