"""The Servable in front of a text model, which feeds long lists of texts to it a batch at a time."""

import string
import struct
from collections import deque
from collections.abc import Awaitable
from functools import partial
from time import monotonic

from msgspec import structs

from edge._native.account import Account, Charge
from edge._native.batcher import Job
from edge.core.errors import BadRequest, Cancelled, EdgeError, Rejected, TooLarge, Unavailable
from edge.core.inference import ModelFacts
from edge.core.spec import DEFAULT_BATCH_SIZE
from edge.core.task import TASK_INPUT, Task
from edge.core.tensors import Tensor, pack_strings, unpack_strings
from edge.core.texts import (
    MAX_CHUNKS,
    MAX_QUERY_BYTES,
    OPTIONS_INPUT,
    TEXT_SIGNATURE,
    TOO_LONG,
    TextTooLong,
    check_count,
    decode_options,
)
from edge.serving.outcomes import Outcomes
from edge.serving.servable import ModelSnapshot, Servable
from edge.serving.wrapper import Wrapper
from edge.wire.validate import check_request

#: Turns punctuation into a full stop, and each byte of a character beyond ASCII into a plus.
_KINDS = bytes.maketrans(string.punctuation.encode() + bytes(range(128, 256)), b"." * 32 + b"+" * 128)
_SAMPLE_BYTES = 1024
#: Texts that are shorter than this share of `maxBatchTokens` cost too little padding to be kept apart.
_SHORTEST_GROUP = 64
#: However few tokens are read of them, a part takes no more texts once it has this much.
_PART_BYTES = 256 * 1024
#: JSON can write a byte of a query as six.
_MAX_OPTIONS_BYTES = 7 * MAX_QUERY_BYTES
_LENGTH = struct.Struct("<I")


class TextRequest:
    """One request's texts: those still to be sent, and the answers so far."""

    def __init__(self, job: Job) -> None:
        """Raises EdgeError."""
        texts, options = check_request(job.request, TEXT_SIGNATURE)
        check_count(texts.shape[0])
        if options.shape != (1,):
            raise BadRequest(f"{OPTIONS_INPUT} must have one element")
        if len(options.data) > _MAX_OPTIONS_BYTES:
            raise TooLarge(f"{OPTIONS_INPUT} is over {_MAX_OPTIONS_BYTES} bytes")
        self.job = job
        #: Its parts that the model has, each with the places of its texts in the request.
        self.parts: dict[Job, list[int]] = {}
        self.has_begun = False
        self._options = bytes(options.data)
        chosen = decode_options(self._options[_LENGTH.size :])
        self._chunks = MAX_CHUNKS if chosen.is_chunked else 1
        self._elements = _elements(texts.data)
        query_tokens = _guess_tokens(memoryview((chosen.query or "").encode()))
        self._guesses = [_guess_tokens(each[_LENGTH.size :]) + query_tokens + 2 for each in self._elements]
        #: Taken from the end. The longest go first, so that one that is too long is found before much has run.
        self.unsent = sorted(range(len(self._elements)), key=lambda place: (self._guesses[place], -place))
        self._unanswered = len(self._elements)
        self._values, self._tokens = bytearray(), [0] * len(self._elements)
        self._charge: Charge | None = None

    def cut_part(self, facts: ModelFacts | None) -> list[int]:
        """The places of the next batch of texts. They are of like length, so little of it is padding."""
        places = [self.unsent.pop()]
        if facts is None or facts.task is None or facts.task.problem:
            return places
        tokens = self._tokens_read(places[0], facts.task)
        rows = min(facts.batching.size or DEFAULT_BATCH_SIZE, facts.task.max_batch_tokens // tokens)
        size_bytes = len(self._elements[places[0]]) + len(self._options)
        while self.unsent and len(places) < rows:
            size_bytes += len(self._elements[self.unsent[-1]]) + len(self._options)
            if size_bytes > _PART_BYTES:
                break
            places.append(self.unsent.pop())
        return places

    def group(self, places: list[int], facts: ModelFacts | None) -> int:
        """The same for parts whose longest texts are within a factor of two, so that those batch with each other."""
        if facts is None or facts.task is None or facts.task.problem:
            return 0
        return (self._tokens_read(places[0], facts.task) * _SHORTEST_GROUP // facts.task.max_batch_tokens).bit_length()

    def inputs(self, places: list[int]) -> list[Tensor]:
        shape = (len(places),)
        return [
            Tensor(TASK_INPUT, "BYTES", shape, b"".join([self._elements[place] for place in places])),
            Tensor(OPTIONS_INPUT, "BYTES", shape, self._options * len(places)),
        ]

    def take_answer(self, places: list[int], outputs: list[Tensor], account: Account) -> list[Tensor] | None:
        """Gives the request's outputs once it has them all. Raises EdgeError for a text that has no answer."""
        values, tokens, problems = outputs
        counts, count = memoryview(tokens.data).cast("i"), len(self._elements)
        for place, used, problem in sorted(zip(places, counts, unpack_strings(problems.data), strict=True)):
            if problem:
                error = TextTooLong if used == TOO_LONG else Rejected
                raise error(f"text {place}: {problem.decode()}" if count > 1 else problem.decode())
            self._tokens[place] = used
        width = values.shape[1]
        row_bytes = 4 * width
        if not self._values:
            if len(places) < count:
                self._charge = Charge(account)
                self._charge.take(count * row_bytes, "its outputs")
            self._values = bytearray(count * row_bytes)
        for row, place in enumerate(places):
            at = row * row_bytes
            self._values[place * row_bytes : (place + 1) * row_bytes] = values.data[at : at + row_bytes]
        self._unanswered -= len(places)
        if self._unanswered:
            return None
        return [
            Tensor(values.name, "FP32", (count, width), memoryview(self._values).toreadonly()),
            Tensor(tokens.name, "INT32", (count,), struct.pack(f"<{count}i", *self._tokens)),
            Tensor(problems.name, "BYTES", (count,), pack_strings([b""]) * count),
        ]

    def free(self) -> None:
        self.unsent, self._elements, self._values, self._charge = [], [], bytearray(), None

    def _tokens_read(self, place: int, task: Task) -> int:
        return min(self._guesses[place], task.max_tokens * self._chunks)


class TextSplitter(Wrapper):
    """A request that fits one batch goes straight to the model's queue, where it shares a batch with others.

    Longer ones wait here and take turns, and the model has only as many of their parts as it has workers. So a short
    request waits for the batch that is running, and never for a list. Requests for tensors pass through.
    """

    def __init__(self, inner: Servable, outcomes: Outcomes, account: Account) -> None:
        super().__init__(inner, outcomes)
        self._account = account
        self._requests: dict[Job, TextRequest] = {}
        #: The long requests that have texts to send, next first, and the count of their parts that the model has.
        self._turns: deque[TextRequest] = deque()
        self._long_parts = 0
        self._is_feeding = False

    def admit(self, job: Job) -> None:
        inputs = job.request.inputs
        if not inputs or inputs[0].name != TASK_INPUT:
            self.inner.admit(job)
            return
        job.owner, job.version, job.facts = self, self.spec.version, self.facts
        request = TextRequest(job)
        places = request.cut_part(self.facts)
        if request.unsent and len(self._turns) >= self.spec.settings.job_queue_size:
            raise Unavailable(f"Exceeds maximum queue size: {len(self._turns)} requests wait for '{self.spec.name}'")
        self._requests[job] = request
        if request.unsent:
            request.unsent += reversed(places)
            self._turns.append(request)
            self._feed()
        else:
            self._send(request, places, is_long=False)

    def cancel(self, job: Job, error: EdgeError) -> None:
        if job.owner is not self:
            self.inner.cancel(job, error)
            return
        self._forget(job)
        self.outcomes.fail(job, error, self.counters)

    def withdraw(self, job: Job) -> bool:
        return job.owner is not self and self.inner.withdraw(job)

    def status(self) -> ModelSnapshot:
        status = self.inner.status()
        waiting = sum([not request.parts for request in self._turns])
        return structs.replace(status, queued_requests=status.queued_requests + waiting)

    def close(self, reason: str, at_once: bool) -> Awaitable[None]:
        # Otherwise the model is never without a part until all are answered, so it waits for them.
        if at_once:
            waiting, self._turns = self._turns, deque()
            for request in waiting:
                self.cancel(request.job, Unavailable(reason))
        return self.inner.close(reason, at_once)

    def _feed(self) -> None:
        """A part that is refused ends at once and calls this again, which must not nest as deep as the queue."""
        if self._is_feeding:
            return
        self._is_feeding = True
        try:
            while self._turns and self._long_parts < self._most_long_parts():
                request = self._turns.popleft()
                if error := self._expiry(request):
                    self.cancel(request.job, error)
                    continue
                places = request.cut_part(self.facts)
                if request.unsent:
                    self._turns.append(request)
                self._long_parts += 1
                self._send(request, places, is_long=True)
        finally:
            self._is_feeding = False

    def _most_long_parts(self) -> int:
        """One more while the model may grow, since a standing queue is what gets it another worker."""
        limit = self.spec.settings.worker_limit
        return 1 if limit == 1 else min(limit, self.inner.status().loaded_workers + 1)

    def _expiry(self, request: TextRequest) -> EdgeError | None:
        waited_ms, limit_ms = (monotonic() - request.job.arrived) * 1000, self.spec.settings.queue_timeout_ms
        if request.has_begun or not 0 < limit_ms < waited_ms:
            return None
        return Unavailable(f"Request timeout expired after {waited_ms:.0f} ms in the queue")

    def _send(self, request: TextRequest, places: list[int], *, is_long: bool) -> None:
        job, now = request.job, monotonic()
        # Each part's wait in the queue counts from now.
        inner_request = structs.replace(job.request, inputs=request.inputs(places), outputs=())
        part = Job(inner_request, partial(self._on_part, request, is_long), now)
        part.group = request.group(places, self.facts)
        request.parts[part] = places
        self.admit_part(job, part)

    def _on_part(self, request: TextRequest, is_long: bool, part: Job) -> None:
        job, places = request.job, request.parts.pop(part)
        self._long_parts -= is_long
        if job not in self._requests:
            self._feed()
            return
        if not request.has_begun:
            request.has_begun, job.queue_s = True, part.arrived - job.arrived + part.queue_s
        job.facts = part.facts
        job.input_s += part.input_s
        job.run_s += part.run_s
        job.output_s += part.output_s
        job.preprocess_s += part.preprocess_s
        job.postprocess_s += part.postprocess_s
        job.batch_rows, job.worker = part.batch_rows, part.worker
        error, outputs = part.error, None
        try:
            outputs = None if error else request.take_answer(places, part.outputs, self._account)
        except EdgeError as refusal:
            error = refusal
        if error or outputs:
            self._forget(job)
        # The worker gets its next batch before a reply is written.
        self._feed()
        if error:
            self.outcomes.fail(job, error, self.counters)
        elif outputs:
            self.outcomes.succeed(job, outputs, self.counters)

    def _forget(self, job: Job) -> None:
        if (request := self._requests.pop(job, None)) is None:
            return
        if request in self._turns:
            self._turns.remove(request)
        request.free()
        for part in list(request.parts):
            self.inner.cancel(part, Cancelled("its request has ended"))


def _guess_tokens(text: memoryview) -> int:
    """The front has no tokenizer. For English this is within about 8% of WordPiece; the worker counts exactly."""
    kinds = bytes(text[:_SAMPLE_BYTES]).translate(_KINDS)
    tokens = kinds.count(b".") + 0.6 * kinds.count(b" ") + 0.2 * kinds.count(b"+") + len(kinds) / 10
    return round(max(tokens / max(1, len(kinds)), 1 / 6) * len(text))


def _elements(data: bytes | memoryview) -> list[memoryview]:
    """Views of a BYTES tensor's elements, each with its length before it."""
    elements, view, at = [], memoryview(data), 0
    while at < len(view):
        end = at + _LENGTH.size + _LENGTH.unpack_from(view, at)[0]
        elements.append(view[at:end])
        at = end
    return elements
