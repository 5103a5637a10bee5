"""Callers that send unique inputs and check every reply, among others that send bad requests or hang up."""

import asyncio
import itertools
import json
import random
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path

import onnx
from onnx import helper

from bench.process import HEADER_LENGTH, HOST
from bench.samples import Model, Sample, Tensor, encode_request

MODEL = "chaos"
INFER_PATH = f"/v2/models/{MODEL}/infer"
REPLY_TIMEOUT_S = 90
CALLERS = 16
FAULTS = ("wrong answers", "failed valid requests", "broken connections")
_TABLE_ROWS = 16
_WIDTH = 4
#: What a connection that breaks, stalls or carries something other than HTTP raises.
BROKEN = (OSError, EOFError, ValueError)


def build_model(folder: Path) -> Model:
    """y = 2x + table[index], exact in FP32. An index past the table fails the whole batch inside the worker."""
    floats, integers = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
    nodes = [
        helper.make_node("Gather", ["table", "index"], ["found"]),
        helper.make_node("Sum", ["x", "x", "found"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, floats, ["n", _WIDTH]) for name in "xy")
    index = helper.make_tensor_value_info("index", integers, ["n"])
    table = helper.make_tensor("table", floats, [_TABLE_ROWS, _WIDTH], list(range(_TABLE_ROWS * _WIDTH)))
    graph = helper.make_graph(nodes, MODEL, [x, index], [y], [table])
    path = folder / "model.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return Model(str(path), (_sample(0, [0]),))


def _sample(serial: int, indices: list[int]) -> Sample:
    """No other serial number, and no other row, has the same answer."""
    shape = (len(indices), _WIDTH)
    x = [100 * value for row in range(len(indices)) for value in (*divmod(serial, 10_000), row, 1)]
    y = [2 * value + indices[at // _WIDTH] * _WIDTH + at % _WIDTH for at, value in enumerate(x)]
    inputs = (
        Tensor("x", "FP32", shape, array("f", x).tobytes()),
        Tensor("index", "INT64", shape[:1], array("q", indices).tobytes()),
    )
    return Sample(inputs, Tensor("y", "FP32", shape, array("f", y).tobytes()))


def _post(content: bytes, header_bytes: int = 0) -> bytes:
    extra = f"{HEADER_LENGTH}: {header_bytes}\r\n" if header_bytes else ""
    head = f"POST {INFER_PATH} HTTP/1.1\r\nHost: {HOST}\r\n{extra}Content-Length: {len(content)}\r\n\r\n"
    return head.encode() + content


def _is_right(sample: Sample, content: bytes, json_bytes: int) -> bool:
    try:
        (output,) = json.loads(content[: json_bytes or None])["outputs"]
        raw = content[json_bytes:] if json_bytes else array("f", output["data"]).tobytes()
        return (tuple(output["shape"]), raw) == (sample.output.shape, sample.output.raw)
    except (ValueError, LookupError, TypeError):
        return False


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer

    @classmethod
    async def open(cls, port: int) -> "Connection":
        return cls(*await asyncio.open_connection(HOST, port))

    async def exchange(self, request: bytes) -> tuple[int, bytes, int]:
        """The status, the body, and the length of its JSON part if binary tensors follow."""
        self.writer.write(request)
        async with asyncio.timeout(REPLY_TIMEOUT_S):
            first, *lines = (await self._reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
            headers = dict(line.split(": ", 1) for line in lines)
            content = await self._reader.readexactly(int(headers["content-length"]))
        return int(first.split()[1]), content, int(headers.get(HEADER_LENGTH.lower(), 0))

    def close(self) -> None:
        self.writer.close()


class Traffic:
    """Nothing is sent twice, so every failure shows."""

    def __init__(self, port: int, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        #: The first few wrong answers and failures.
        self.examples: list[str] = []
        self._port = port
        self._random = random.Random(seed)
        self._serials = itertools.count(1)

    async def run(self, callers: int, is_over: Callable[[], bool]) -> None:
        async def repeat(call: Callable[[Connection], Awaitable[None]]) -> None:
            while not is_over():
                try:
                    with closing(await Connection.open(self._port)) as connection:
                        while not is_over():
                            await call(connection)
                except BROKEN as error:
                    self._note("broken connections", repr(error))
                    await asyncio.sleep(0.1)

        await asyncio.gather(
            *map(repeat, [*[self.send_valid] * callers, self._send_bad, self._send_bad, self._hang_up])
        )

    async def send_valid(self, connection: Connection) -> None:
        sample, request = self._next_request(is_valid=True)
        status, content, json_bytes = await connection.exchange(request)
        if status != 200:
            self._note("failed valid requests", f"{status} {content[:300]!r}")
        elif _is_right(sample, content, json_bytes):
            self.counts["right answers"] += 1
        else:
            self._note("wrong answers", f"{content[:300]!r} in place of {sample.output.values()}")

    async def _send_bad(self, connection: Connection) -> None:
        malformed = [b'{"inputs": [{"name": "x', b"[" * 5000, b"\xff\xfe", b'{"inputs": []}', b""]
        reaches_model = self._random.random() < 0.5
        request = self._next_request(is_valid=False)[1] if reaches_model else _post(self._random.choice(malformed))
        status, content, _ = await connection.exchange(request)
        if status == 400:
            self.counts["bad requests refused"] += 1
        else:
            self._note("wrong answers", f"{status} {content[:300]!r} to a bad request")
        await asyncio.sleep(0.005)

    async def _hang_up(self, _: Connection) -> None:
        request = self._next_request(is_valid=True)[1]
        with closing(await Connection.open(self._port)) as connection:
            connection.writer.write(
                request[: self._random.choice([len(request), self._random.randrange(len(request))])]
            )
            await asyncio.sleep(self._random.choice([0, 0.001, 0.02]))
        self.counts["disconnects"] += 1
        await asyncio.sleep(0.01)

    def _next_request(self, is_valid: bool) -> tuple[Sample, bytes]:
        indices = [self._random.randrange(_TABLE_ROWS) for _ in range(self._random.randint(1, 4))]
        if not is_valid:
            indices[-1] += _TABLE_ROWS
        sample = _sample(next(self._serials), indices)
        body = encode_request(sample, "json" if self._random.random() < 0.5 else "binary")
        return sample, _post(body.content, body.header_bytes)

    def _note(self, fault: str, example: str) -> None:
        self.counts[fault] += 1
        if len(self.examples) < 10:
            self.examples.append(f"{fault}: {example}")
