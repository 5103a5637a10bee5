"""Callers that ask for too much, read too little or stay too long. Each blocks, and returns how it was answered."""

import gzip
import json
import selectors
import socket
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from http.client import HTTPResponse
from threading import Event

from tritonclient.grpc import service_pb2

from bench.chaos.calls import FILL_BYTES, TIMEOUT_S, Answer, Call, infer_path, read_answer, send_file
from bench.chaos.grpc_caller import GrpcCaller
from bench.chaos.models import MANY_TENSORS
from bench.host import allow_many_sockets
from bench.memory_cap import MIB
from bench.process import HOST
from bench.samples import Body

_TRICKLE_EVERY_S = 0.25
#: More than can trickle in before the caller gives up.
_WITHHELD_BYTES = 4096


def fill_message(model: str, size_bytes: int) -> bytes:
    return _message(model, "size", "INT64", 1, (size_bytes // 4).to_bytes(8, "little"))


def stall_streams(port: int, model: str, streams: int, reply_bytes: int) -> list[Answer]:
    """Each stream asks for 300 replies and reads none, until the server ends it."""
    with closing(GrpcCaller(port)) as caller:
        calls = []
        for _ in range(streams):
            calls.append(caller.call("ModelStreamInfer", [fill_message(model, reply_bytes)] * 300))
            caller.ping()
        return [caller.ending(call) for call in calls]


def send_gzip_calls(port: int, model: str) -> list[Answer]:
    """200 gRPC calls at once, each of 60 KiB that hold 60 MiB."""

    def checked(call: int) -> Answer:
        reply, ending = caller.next_reply(call), caller.ending(call)
        contents = list(service_pb2.ModelInferResponse.FromString(reply or b"").raw_output_contents)
        return Answer("wrong") if ending.status == "OK" and contents != [FILL_BYTES] else ending

    message = _gzip_message(model)
    with closing(GrpcCaller(port)) as caller:
        calls = []
        for _ in range(200):
            calls.append(caller.call("ModelInfer", [message], is_gzip=True))
            caller.allow(calls[-1])
        return list(map(checked, calls))


def trickle_uploads(port: int, model: str, size_bytes: int) -> list[Answer]:
    """Eight uploads that are nearly complete at once, and then go on a byte at a time."""

    def upload(_: int) -> Answer:
        head = f"POST {infer_path(model)} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {size_bytes}\r\n\r\n"
        with socket.create_connection((HOST, port), TIMEOUT_S) as caller, selectors.DefaultSelector() as selector:
            selector.register(caller, selectors.EVENT_READ)
            deadline = time.monotonic() + TIMEOUT_S
            # A refusal may come before all of this has gone.
            with suppress(OSError):
                caller.sendall(head.encode())
                caller.sendall(most)
                while not selector.select(_TRICKLE_EVERY_S):
                    if time.monotonic() > deadline:
                        return Answer("broken", f"still allowed to trickle after {TIMEOUT_S} s")
                    caller.sendall(b" ")
            return read_answer(partial(_begin_reply, caller), lambda _: False)

    most = b" " * (size_bytes - _WITHHELD_BYTES)
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(upload, range(8)))


@contextmanager
def idle_connections(port: int) -> Iterator[None]:
    """Holds 1,100 connections that send nothing."""
    allow_many_sockets()
    with ExitStack() as held:
        for _ in range(1100):
            held.enter_context(socket.create_connection((HOST, port), TIMEOUT_S))
        yield


def hang_among_six(port: int, model: str) -> list[Answer]:
    """Six files to the handler, of which the third never ends."""
    waits = [send_file(port, model, _sleep(1e6 if number == 2 else 0)) for number in range(6)]
    return [wait() for wait in waits]


def send_slow_files(port: int, model: str) -> list[Answer]:
    """Eight files to the handler, 20 ms apart, that take 0.3 s each."""
    waits = []
    for _ in range(8):
        waits.append(send_file(port, model, _sleep(0.3)))
        time.sleep(0.02)
    return [wait() for wait in waits]


def ask_beside_busy(port: int, busy_model: str, other_model: str) -> list[Answer]:
    """Asks one handler once, while four callers leave another no idle moment. The first answer is that one's."""

    def keep_busy() -> list[Answer]:
        answers = []
        while not is_over.is_set():
            answers.append(send_file(port, busy_model, _sleep(0.05))())
            is_busy.set()
        return answers

    is_busy, is_over = Event(), Event()
    with ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(keep_busy) for _ in range(4)]
        try:
            is_busy.wait(TIMEOUT_S)
            other = send_file(port, other_model, _sleep(0))()
        finally:
            is_over.set()
    return [other, *(answer for caller in callers for answer in caller.result())]


def name_every_output(port: int, model: str) -> Answer:
    def is_right(reply: HTTPResponse) -> bool:
        found = {output["name"]: output["data"] for output in json.load(reply)["outputs"]}
        return found == {f"y{n}": [-n] for n in range(MANY_TENSORS)}

    inputs = [{"name": f"x{n}", "shape": [1], "datatype": "FP32", "data": [n]} for n in range(MANY_TENSORS)]
    body = json.dumps({"inputs": inputs, "outputs": [{"name": f"y{n}"} for n in range(MANY_TENSORS)]})
    return Call(port, infer_path(model), Body(body.encode())).answer(is_right)


def _sleep(duration_s: float) -> str:
    """Never the same twice, since the server remembers an input that hung."""
    return f"sleep {duration_s} {uuid.uuid4().hex}"


def _begin_reply(caller: socket.socket) -> HTTPResponse:
    reply = HTTPResponse(caller)
    reply.begin()
    return reply


def _message(model: str, name: str, datatype: str, count: int, data: bytes) -> bytes:
    inputs = [{"name": name, "datatype": datatype, "shape": [count]}]
    request = service_pb2.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=[data])
    return bytes(request.SerializeToString())


@cache
def _gzip_message(model: str) -> bytes:
    return gzip.compress(_message(model, "x", "FP32", 15 * MIB, bytes(60 * MIB - 4) + FILL_BYTES))
