"""Answers request bodies for the peers that leave the wire format to their user, as quickly as msgspec can."""

import math

import msgspec
import numpy as np

from bench.peers.session import DTYPES, Array, Feed, Session


class Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: list[float] | None = None


class Request(msgspec.Struct):
    inputs: list[Input]


DECODER = msgspec.json.Decoder(Request)


def answer(session: Session, bodies: list[bytes]) -> list[bytes]:
    """Each reply has its request's encoding."""
    requests = [_decode(body) for body in bodies]
    outputs = session.run_together([feed for feed, _ in requests])
    return [_encode(session.output_name, output, binary) for output, (_, binary) in zip(outputs, requests, strict=True)]


def _decode(body: bytes) -> tuple[Feed, bool]:
    offset = header_bytes = body.index(b"\n") + 1
    feed: Feed = {}
    for tensor in DECODER.decode(memoryview(body)[:header_bytes]).inputs:
        dtype, count = DTYPES[tensor.datatype], math.prod(tensor.shape)
        if tensor.data is None:
            values = np.frombuffer(body, dtype, count, offset)
            offset += values.nbytes
        else:
            values = np.fromiter(tensor.data, dtype, count)
        feed[tensor.name] = values.reshape(tensor.shape)
    return feed, offset > header_bytes


def _encode(name: str, output: Array, binary: bool) -> bytes:
    tensor = {"name": name, "datatype": "FP32", "shape": output.shape}
    if binary:
        return msgspec.json.encode({"outputs": [tensor]}) + b"\n" + output.tobytes()
    return msgspec.json.encode({"outputs": [tensor | {"data": output.ravel().tolist()}]})
