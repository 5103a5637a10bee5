import asyncio
import io
import threading

import pytest

from edge._native.batcher import Job
from edge.core.errors import Unavailable
from edge.core.inference import InferRequest
from edge.core.tensors import Tensor, TensorSpec
from edge.front.codec_threads import CodecThreads
from edge.wire.tables.columns import table_of
from edge.wire.tables.csv_table import CsvTable


def test_outputs_that_wait_to_be_encoded_are_bounded_and_give_their_room_back():
    job, gate = Job(InferRequest("m", "", []), None, 0.0), threading.Event()
    job.outputs = [Tensor("y", "UINT8", (100_000,), bytes(100_000))]

    async def scenario():
        threads = CodecThreads(1, max_output_bytes=250_000)
        first, second = threads.encode(job, gate.wait), threads.encode(job, gate.wait)
        with pytest.raises(Unavailable):
            threads.encode(job, gate.wait)
        second.cancel()
        await asyncio.sleep(0)
        third = threads.encode(job, lambda: "encoded")
        gate.set()
        assert [await first, await third] == [True, "encoded"]

    try:
        asyncio.run(scenario())
    finally:
        gate.set()


def test_long_work_holds_up_only_its_like():
    gate = threading.Event()

    async def scenario():
        threads = CodecThreads(1, max_output_bytes=0)
        long, next_long = threads.run(gate.wait, is_long=True), threads.run(gate.is_set, is_long=True)
        assert await threads.run(gate.is_set) is False
        gate.set()
        assert [await long, await next_long] == [True, True]

    try:
        asyncio.run(asyncio.wait_for(scenario(), 60))
    finally:
        gate.set()


def test_a_table_is_read_no_further_once_its_caller_has_left():
    begun, left, read = threading.Event(), threading.Event(), []

    def decode():
        table = CsvTable(io.BytesIO(b"x\n" + b"1\n" * 100_000), table_of((TensorSpec("x", "FP32", (-1,)),), ()))
        for block in table.blocks(100, 1 << 20, allows_gaps=False):
            read.append(block)
            begun.set()
            left.wait()

    async def scenario():
        threads = CodecThreads(1, max_output_bytes=0)
        decoding = threads.run(decode)
        decoding.add_done_callback(lambda _: left.set())
        await asyncio.to_thread(begun.wait)
        decoding.cancel()
        assert 0 < await threads.run(lambda: len(read)) < 10

    try:
        asyncio.run(asyncio.wait_for(scenario(), 60))
    finally:
        begun.set()
        left.set()
