"""Blocking HTTP calls to the models of `models.py`. Each checks its reply, without holding a large one whole."""

import http.client
import json
import math
import re
import struct
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPResponse

from msgspec import Struct

from bench.chaos.models import FILL_VALUE
from bench.memory_cap import MIB
from bench.process import HEADER_LENGTH, HOST
from bench.samples import Body

TIMEOUT_S = 60
FILL_BYTES = struct.pack("<f", FILL_VALUE)
_REFUSALS = ("413", "503", "RESOURCE_EXHAUSTED", "UNAVAILABLE")
_MEMORY_LIMITS = re.compile("--memory-limit|memoryLimitMB|--max-body-bytes")


class Answer(Struct, frozen=True):
    #: HTTP's number or gRPC's name; "wrong" for a success with the wrong content; "broken" for no whole answer.
    status: str
    message: str = ""

    @property
    def is_memory_refusal(self) -> bool:
        return self.status in _REFUSALS and _MEMORY_LIMITS.search(self.message) is not None


SERVED = Answer("200")


class Call:
    """A request that has been sent, on a connection of its own. Without a body it is a GET."""

    def __init__(self, port: int, path: str, body: Body | None = None) -> None:
        self._connection = http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_S)
        headers = {HEADER_LENGTH: str(body.header_bytes)} if body and body.header_bytes else {}
        # A refusal may come before the whole body has gone.
        with suppress(OSError):
            self._connection.request("POST" if body else "GET", path, body.content if body else None, headers)

    def answer(self, is_right: Callable[[HTTPResponse], bool] = lambda _: True) -> Answer:
        if self._connection.sock is None:
            return Answer("broken", "cannot connect")
        with closing(self._connection):
            return read_answer(self._connection.getresponse, is_right)


def read_answer(begin: Callable[[], HTTPResponse], is_right: Callable[[HTTPResponse], bool]) -> Answer:
    try:
        with begin() as reply:
            if reply.status != 200:
                return Answer(str(reply.status), reply.read().decode(errors="replace"))
            return SERVED if is_right(reply) else Answer("wrong")
    except (OSError, http.client.HTTPException) as error:
        return Answer("broken", repr(error))
    except (ValueError, LookupError) as error:
        return Answer("wrong", repr(error))


def infer_path(model: str) -> str:
    return f"/v2/models/{model}/infer"


def fill_body(size_bytes: int, *, is_binary: bool = False) -> Body:
    inputs = [{"name": "size", "shape": [1], "datatype": "INT64", "data": [size_bytes // 4]}]
    return Body(json.dumps({"inputs": inputs, "parameters": {"binary_data_output": is_binary}}).encode())


def binary_body(datatype: str, count: int, data: bytes) -> Body:
    inputs = [{"name": "x", "shape": [count], "datatype": datatype, "parameters": {"binary_data_size": len(data)}}]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return Body(header + data, len(header))


def ask_fill(port: int, model: str, size_bytes: int, *, is_binary: bool = False) -> Answer:
    call, count = Call(port, infer_path(model), fill_body(size_bytes, is_binary=is_binary)), size_bytes // 4
    return call.answer(lambda reply: is_repeated(reply, FILL_BYTES, count) if is_binary else is_filled(reply, count))


def ask_scratch(port: int, model: str, size_bytes: int) -> Answer:
    call = Call(port, infer_path(model), fill_body(size_bytes, is_binary=True))
    return call.answer(lambda reply: is_repeated(reply, FILL_BYTES, 1))


def ask_largest(port: int, model: str, size_bytes: int) -> Answer:
    body = binary_body("FP32", size_bytes // 4, bytes(size_bytes - 4) + FILL_BYTES)
    return Call(port, infer_path(model), body).answer(lambda reply: is_repeated(reply, FILL_BYTES, 1))


def ask_empty_strings(port: int, model: str, count: int) -> Answer:
    call = Call(port, infer_path(model), binary_body("BYTES", count, bytes(4 * count)))
    return call.answer(lambda reply: is_repeated(reply, bytes(4), count))


def send_file(port: int, model: str, text: str) -> Callable[[], Answer]:
    """To the handler. Returns what waits for the answer."""
    call = Call(port, f"/predictions/{model}", Body(text.encode()))
    return lambda: call.answer(lambda reply: reply.read() == text.encode())


def is_repeated(reply: HTTPResponse, element: bytes, count: int) -> bool:
    """Whether a binary reply's one output is that many of this element."""
    (output,) = json.loads(reply.read(int(reply.getheader(HEADER_LENGTH, "0"))))["outputs"]
    return output["shape"] == [count] and _read_repeats(reply, element, count) and not reply.read()


def is_filled(reply: HTTPResponse, count: int) -> bool:
    """Whether a JSON reply's one output is that many of FILL_VALUE, for a count of two or more."""
    head, first = _read_through(reply, b'"data":['), _read_through(reply, b",")
    if not math.isclose(float(first[:-1]), FILL_VALUE, rel_tol=1e-7) or not _read_repeats(reply, first, count - 2):
        return False
    (output,) = json.loads(head + reply.read())["outputs"]
    return bool(output["shape"] == [count] and output["data"] == [float(first[:-1])])


def _read_through(reply: HTTPResponse, end: bytes) -> bytes:
    text = b""
    while not text.endswith(end):
        if len(text) > 1000 or not (byte := reply.read(1)):
            raise ValueError(f"no {end!r} in {text!r}")
        text += byte
    return text


def _read_repeats(reply: HTTPResponse, unit: bytes, count: int) -> bool:
    block = unit * min(count, MIB // len(unit))
    for left_bytes in range(count * len(unit), 0, -len(block) or -1):
        if reply.read(min(left_bytes, len(block))) != block[:left_bytes]:
            return False
    return True
