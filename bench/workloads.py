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
    #: Each request has a trace header of its own.
    traced: bool = False


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("small-1", "small MLP, JSON, 1 connection", "small", "json", 1),
        Workload("small-64", "small MLP, JSON, 64 connections", "small", "json", 64),
        Workload("small-traced", "small MLP, JSON, 64 connections, changing headers", "small", "json", 64, traced=True),
        Workload("wide", "wide MLP, JSON, 64 connections", "wide", "json", 64),
        Workload("image-binary", "image, binary, 8 connections", "image", "binary", 8),
        Workload("image-json", "image, JSON, 8 connections", "image", "json", 8),
        Workload("minilm", "all-MiniLM-L6-v2, 4 to 16 tokens, binary, 64 connections", "minilm", "binary", 64, True),
    )
}
