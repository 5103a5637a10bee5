"""Writes traces as Triton's JSON files."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from msgspec import json

from edge.core.inference import GRPC_INFER, GRPC_STREAM_INFER
from edge.core.tensors import Tensor, to_array
from edge.telemetry.tracing.messages import ModelCall, Trace, TracedTensor

Record = dict[str, Any]


class TraceFiles:
    """Traces go to PATH, which is a whole JSON array after each write. When it is full it becomes PATH.0, PATH.1..."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd: int | None = None
        self._size_bytes = self._count = self._next_id = self._next_number = 0
        self._is_numbered = False
        self._exported = self._dropped = 0
        self._problem = ""

    def add(self, traces: list[Trace]) -> None:
        for trace in traces:
            try:
                self._write(json.encode(list(self._records(trace))))
            except OSError as error:
                self._dropped += 1
                self._problem = f"the trace file cannot be written: {error.strerror}"
                continue
            self._exported += 1
            self._is_numbered = trace.log_frequency > 0
            if trace.is_last or 0 < trace.log_frequency <= self._count:
                with contextlib.suppress(OSError):
                    self._set_aside()

    def settle(self) -> tuple[int, int, str]:
        settled = self._exported, self._dropped, self._problem
        self._exported, self._dropped, self._problem = 0, 0, ""
        return settled

    def close(self) -> None:
        if self._fd is not None and self._is_numbered:
            with contextlib.suppress(OSError):
                self._set_aside()

    def _write(self, array: bytes) -> None:
        if self._fd is not None and not os.path.exists(self._path):
            self._forget_file()
        if self._fd is None:
            # That of an earlier run is kept.
            self._set_aside()
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        # It goes over the closing bracket, which comes back if the disk is full.
        start = max(0, self._size_bytes - 1)
        data = memoryview(b",\n" + array[1:] if start else array)
        end = start + len(data)
        try:
            while data:
                data = data[os.pwrite(self._fd, data, end - len(data)) :]
        except OSError:
            os.ftruncate(self._fd, self._size_bytes)
            if start:
                os.pwrite(self._fd, b"]", start)
            raise
        self._size_bytes, self._count = end, self._count + 1

    def _set_aside(self) -> None:
        self._forget_file()
        while os.path.lexists(numbered := f"{self._path}.{self._next_number}"):
            self._next_number += 1
        with contextlib.suppress(FileNotFoundError):
            os.rename(self._path, numbered)

    def _forget_file(self) -> None:
        fd, self._fd, self._size_bytes, self._count = self._fd, None, 0, 0
        if fd is not None:
            os.close(fd)

    def _records(self, trace: Trace) -> Iterator[Record]:
        first_id = self._next_id + 1
        self._next_id += 1 + max((call.number for call in trace.calls), default=0)
        numbers = {call.number for call in trace.calls}
        if 0 not in numbers:
            yield {"id": first_id, "model_name": trace.model, "model_version": -1}
        for call in trace.calls:
            own = {"id": first_id + call.number}
            is_number = call.version.isascii() and call.version.isdecimal() and len(call.version) < 19
            named = {"model_name": call.model, "model_version": int(call.version) if is_number else call.version}
            request = {"request_id": trace.request_id} if trace.request_id else {}
            parent = {"parent_id": first_id + (call.caller if call.caller in numbers else 0)} if call.number else {}
            yield own | named | request | parent
            if trace.has_timestamps:
                yield own | _timestamps(_times_of_call(call))
            yield from (own | _tensor(tensor) for tensor in call.tensors)
        if trace.has_timestamps:
            yield {"id": first_id} | _timestamps(_times_of_request(trace))


def _times_of_request(trace: Trace) -> dict[str, float]:
    is_grpc = trace.method in (GRPC_INFER, GRPC_STREAM_INFER)
    receive, send = ("GRPC_WAITREAD", "GRPC_SEND") if is_grpc else ("HTTP_RECV", "HTTP_SEND")
    return {
        f"{receive}_START": trace.began,
        f"{receive}_END": trace.began + trace.decode_s,
        f"{send}_START": trace.ended - trace.encode_s,
        f"{send}_END": trace.ended,
    }


def _times_of_call(call: ModelCall) -> dict[str, float]:
    times, timeline = {"REQUEST_START": call.began}, call.timeline()
    if "run" in timeline:
        times["QUEUE_START"], times["COMPUTE_START"] = timeline["queue"]
        times["COMPUTE_INPUT_END"], times["COMPUTE_OUTPUT_START"] = timeline["run"]
        times["COMPUTE_END"] = call.ended
    return times | {"INFER_RESPONSE_COMPLETE": call.ended, "REQUEST_END": call.ended}


def _timestamps(times: dict[str, float]) -> Record:
    return {"timestamps": [{"name": name, "ns": round(time * 1e9)} for name, time in times.items()]}


def _tensor(traced: TracedTensor) -> Record:
    is_input, name, datatype, shape, data = traced
    # A request that was refused may have a shape that no array can have.
    values = to_array(Tensor(name, datatype, (-1,), data))
    if datatype == "BYTES":
        texts = [json.encode(value.decode(errors="backslashreplace")).decode() for value in values]
    else:
        texts = list(map(str, values.astype(int) if datatype == "BOOL" else values))
    tensor = {"name": name, "data": ",".join(texts), "shape": ",".join(map(str, shape)), "dtype": datatype}
    return {"activity": "TENSOR_QUEUE_INPUT" if is_input else "TENSOR_BACKEND_OUTPUT", "tensor": tensor}
