"""The messages between the front and a Python model's worker, and their frames.

Such a model may keep its inputs, answer from any thread and call other models, so it has sockets in place of slots.
On the first, the front sends each `Execute` and the worker sends all that it has to say. The second carries the
front's replies to `Call` and `Ask`, so that any thread can wait for one.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct, msgpack

from edge.core.inference import SequenceStep
from edge.core.tensors import ALIGNMENT_BYTES, Datatype, Shape, Tensor
from edge.ipc.messages import Failed

#: A frame starts with the sizes of its message and of the tensor data that follows that.
PREFIX = struct.Struct("<IQ")
MAX_MESSAGE_BYTES = 64 << 20
#: What holding one response costs, besides its data.
RESPONSE_OVERHEAD_BYTES = 1024

#: A tensor without its data: name, datatype, shape and size in bytes.
Head = tuple[str, Datatype, Shape, int]
#: The codes of `TritonError`, in the order of their numbers.
ErrorCode = Literal[
    "UNKNOWN", "INTERNAL", "NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED", "ALREADY_EXISTS", "CANCELLED"
]
Question = Literal["wanted", "room", "ready", "loading"]
Buffer = bytes | memoryview
_PADDING = bytes(ALIGNMENT_BYTES)


class Request(Struct, array_like=True, gc=False):
    #: Given by its sender, and repeated in each response.
    number: int
    model: str
    version: str
    tensors: list[Head]
    id: str
    outputs: list[str]
    sequence: SequenceStep | None
    timeout_us: int
    parameters: dict[str, str | int | float | bool]


class Execute(Struct, tag=True, array_like=True, gc=False):
    """One batch. Each of its requests gets responses, and the batch `Executed`."""

    requests: list[Request]


class Response(Struct, tag=True, array_like=True, gc=False):
    """To a request of a batch, or to a `Call`. With neither tensors nor an error it only ends a decoupled request."""

    number: int
    tensors: list[Head] | None = None
    error: tuple[ErrorCode, str] | None = None
    is_final: bool = True


class Executed(Struct, tag=True, array_like=True, gc=False):
    """`execute` has returned, or has failed for the batch as a whole."""

    run_s: float
    failure: Failed | None = None


class Call(Struct, tag=True, array_like=True, gc=False):
    """The model's own request to another model."""

    request: Request
    #: The caller can take several responses, and sends `Taken` for each.
    is_streamed: bool
    #: The batch in hand cannot end before it does.
    holds_worker: bool


class Taken(Struct, tag=True, array_like=True, gc=False):
    """The model has read one more response to a streamed call, or with `is_last` wants no more."""

    number: int
    is_last: bool = False


class Ask(Struct, tag=True, array_like=True, gc=False):
    """A question, which is answered with `Told`.

    `wanted`: whether anybody still waits for that request. `room`: the same, but only once its reader has caught up.
    `ready`: whether that model can infer. `loading`: whether it is on its first load.
    """

    number: int
    question: Question
    request_number: int = 0
    model: str = ""
    version: str = ""


class Told(Struct, tag=True, array_like=True, gc=False):
    number: int
    answer: bool


FromWorker = Response | Executed | Call | Taken | Ask
decode_from_worker = msgpack.Decoder(FromWorker).decode
decode_execute = msgpack.Decoder(Execute).decode
decode_reply = msgpack.Decoder(Response | Told).decode


def heads_of(tensors: Iterable[Tensor]) -> list[Head]:
    return [(tensor.name, tensor.datatype, tensor.shape, len(tensor.data)) for tensor in tensors]


def frame(message: Struct, tensors: Iterable[Tensor] = ()) -> list[Buffer]:
    """Its pieces. The tensors are those of the message's heads, in order, and are not copied."""
    text, data, size_bytes = msgpack.encode(message), list[Buffer](), 0
    for tensor in tensors:
        data.append(tensor.data)
        if padding_bytes := -len(tensor.data) % ALIGNMENT_BYTES:
            data.append(_PADDING[:padding_bytes])
        size_bytes += len(tensor.data) + padding_bytes
    return [PREFIX.pack(len(text), size_bytes) + text, *data]


def tensors_in(data: memoryview, heads: Iterable[Head]) -> Iterator[Tensor]:
    """Views of a frame's data. Nothing has checked that they hold their shapes."""
    offset = 0
    for name, datatype, shape, size_bytes in heads:
        yield Tensor(name, datatype, shape, data[offset : offset + size_bytes])
        offset += size_bytes + -size_bytes % ALIGNMENT_BYTES
