"""What the front and a processor's process say to each other."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from edge.core.inference import RequestedOutput, SequenceStep
from edge.core.tensors import Datatype, Shape, Signature
from edge.payloads.uri import ProcessorSpec

if TYPE_CHECKING:
    from edge.core.tensors import Tensor as SentTensor
else:

    class SentTensor(Struct, frozen=True, gc=False):
        """A Tensor as it is decoded: msgspec writes `bytes | memoryview`, but cannot read it."""

        name: str
        datatype: Datatype
        shape: Shape
        data: bytes


class Call(Struct, frozen=True, gc=False, array_like=True):
    """A request and its response, which are kept, dropped and stored together."""

    id: str
    model: str
    version: str
    content_hash: str
    method: str
    status: str
    error: str
    request_time: float
    response_time: float
    headers: dict[str, str]
    request_id: str
    requested_version: str
    requested_outputs: Sequence[RequestedOutput]
    inputs: list[SentTensor]
    outputs: list[SentTensor]
    #: Only where the caller asked for a classification, which needs the labels.
    signature: Signature | None = None
    #: The caller's own, and its place in a sequence. Both can decide the answer.
    parameters: dict[str, str | int | float | bool] = {}
    sequence: SequenceStep | None = None


class Start(Struct, frozen=True):
    """The first message."""

    spec: ProcessorSpec
    log_format: str
    log_level: str


class Piece(Struct, frozen=True, tag=True):
    """Part of the data of a call too large for one message. The delivery that follows has that call alone."""

    #: Counts through the inputs and then the outputs.
    position: int
    data: memoryview


class Delivery(Struct, frozen=True, tag=True):
    calls: list[Call]
    #: It is the last of its interval.
    flush: bool


class Ready(Struct, frozen=True, tag=True):
    pass


class CannotStart(Struct, frozen=True, tag=True):
    reason: str


class Taken(Struct, frozen=True, tag=True):
    """The answer to each piece and each delivery."""


class Tally(Struct, tag=True):
    """What has happened since the last one."""

    delivered: int = 0
    dropped: int = 0
    failed: int = 0
    spooled_bytes: int | None = None


class Notice(Struct, frozen=True, tag=True):
    level: int
    text: str


Report = Ready | CannotStart | Taken | Tally | Notice

encode = msgspec.msgpack.encode
decode_start = msgspec.msgpack.Decoder(Start).decode
decode_order = msgspec.msgpack.Decoder(Piece | Delivery).decode
decode_report = msgspec.msgpack.Decoder(Report).decode
