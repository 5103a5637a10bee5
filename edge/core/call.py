"""What a transport and a dialect hand each other: a `Call` in, a `Reply` out, and the `Endpoint` that translates."""

from collections.abc import Iterator, Sequence
from typing import Any

from edge.core.errors import EdgeError
from edge.core.inference import Headers, InferRequest, ModelFacts, Outcome, Partial
from edge.core.spec import ModelSpec


class Call:
    """One request as its transport read it."""

    def __init__(self, headers: Headers, model: str, version: str) -> None:
        self.headers = headers
        #: From the path, or else from the body as far as it has been decoded. An empty version is the default one.
        self.model = model
        self.version = version
        #: The id that the body gives the request, where an error reply needs it.
        self.id = ""
        #: The body, in the pieces in which it came.
        self.chunks: list[bytes] = []
        self.size_bytes = 0
        #: The body's `Charge` on the account of memory, unless it is small and came at once.
        self.charge: Any = None
        #: How the body is compressed, and how the reply may be, as HTTP's two headers spell it.
        self.content_encoding = self.accept_encoding = b""
        #: Why the transport refuses it. It is then answered with this, and goes no further.
        self.error: EdgeError | None = None
        #: Whatever `Endpoint.decode` leaves for the reply, such as the form in which the request was written.
        self.memo: Any = None
        #: On `time.monotonic`, and set only for the access log.
        self.started = 0.0

    def header(self, name: bytes) -> bytes | None:
        return self.headers.get(name)

    def take_body(self) -> bytes:
        chunks, self.chunks = self.chunks, []
        return chunks[0] if len(chunks) == 1 else b"".join(chunks)


class Reply:
    """What a transport writes. `header_lines` each end in CRLF, and leave out the length, the date and the id."""

    def __init__(
        self, status: int, header_lines: bytes, chunks: Sequence[bytes | memoryview], error: EdgeError | None = None
    ) -> None:
        self.status = status
        self.header_lines = header_lines
        self.chunks = chunks
        #: The failure that it reports, as the caller sees it.
        self.error = error
        #: Of an inference: its wait in the queue, and its batch's run. Negative for any other reply.
        self.queue_s = self.run_s = -1.0
        #: Of an inference: the version that answered or failed it. Such names are ASCII, and safe in a header.
        self.version = ""
        #: In place of `chunks`, a long body that is made as it is sent. Any one thread at a time may take the next.
        self.pieces: Iterator[bytes] | None = None
        #: The `Charge` for its memory, if it is large. A transport keeps it for as long as it keeps that.
        self.charge: Any = None

    def size_bytes(self) -> int:
        total = 0
        for chunk in self.chunks:
            total += len(chunk)
        return total


class Endpoint:
    """One dialect's translation of a call into an `InferRequest`, and of the outcome into a reply.

    It keeps no state, raises only EdgeError, and `decode` and `encode` may run on any thread. A dialect implements
    those two and `encode_error`. The last four methods are hints that most can leave as they are.
    """

    def __init__(self, method: str) -> None:
        #: The dialect's name in payloads and logs, as `InferRequest.method`.
        self.method = method

    def decode(self, call: Call, body: bytes, model: tuple[ModelSpec, ModelFacts] | None) -> InferRequest:
        """`body` has been decompressed. `model` is given if `needs_model` asked for it."""
        raise NotImplementedError

    def encode(self, call: Call, outcome: Outcome) -> Reply:
        raise NotImplementedError

    def encode_error(self, call: Call, error: EdgeError) -> Reply:
        raise NotImplementedError

    def encode_partial(self, call: Call, outcome: Outcome, response: Partial) -> Reply:
        """Only for a dialect that has several replies to a request. It raises nothing."""
        raise NotImplementedError

    def needs_model(self, call: Call) -> bool:
        """Whether the body can be read only with the model's signature, which may mean waiting for a load."""
        return False

    def decoding_bytes(self, call: Call, body: bytes) -> int:
        """For a large body: the most that decoding can take besides. By default, eight bytes for every two, twice."""
        return 8 * len(body)

    def is_slow_to_decode(self, body: bytes, spec: ModelSpec) -> bool:
        """Where the model is needed: whether kilobytes of this take milliseconds. A large body gives only its start."""
        return False

    def is_quick_to_decode(self, call: Call, body: bytes) -> bool:
        """For a large body: whether it is mostly tensors that are used where they lie, and so needs no thread."""
        return False
