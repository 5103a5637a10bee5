"""The loads under which servers are compared."""

import msgspec

from bench.samples import Encoding

BATCH_SIZE = 32


class Workload(msgspec.Struct, frozen=True):
    name: str
    title: str
    model: str
    encoding: Encoding
    connections: int
    #: The samples differ in length, so all are sent in turn. Otherwise one is repeated, which costs wrk least.
    mixed: bool = False
    #: Each request's `traceparent` differs from the last one's, as behind a mesh. h2load cannot do that.
    traced: bool = True
    #: For gRPC: the calls that are open at once on each connection, and the requests in each call.
    calls: int = 0
    messages: int = 1

    @property
    def is_grpc(self) -> bool:
        return self.calls > 0


def trace_header(number: int) -> str:
    return f"00-{number:032x}-{number:016x}-01"


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("small-1", "small MLP, JSON, 1 connection", "small", "json", 1),
        Workload("small-64", "small MLP, JSON, 64 connections", "small", "json", 64),
        Workload("wide", "wide MLP, JSON, 64 connections", "wide", "json", 64),
        Workload("image-binary", "image, binary, 8 connections", "image", "binary", 8),
        Workload("image-json", "image, JSON, 8 connections", "image", "json", 8),
        Workload("minilm", "all-MiniLM-L6-v2, 4 to 16 tokens, binary, 64 connections", "minilm", "binary", 64, True),
        Workload("grpc-small", "small MLP, unary gRPC, 8 connections of 8 calls", "small", "binary", 8, calls=8),
        Workload("grpc-stream", "small MLP, gRPC, 4 streams", "small", "binary", 4, calls=1, messages=128),
        Workload("grpc-image", "image, unary gRPC, 8 connections", "image", "binary", 8, calls=1),
    )
}
