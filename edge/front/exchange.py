"""The one lifecycle of an inference call, whatever its transport and dialect."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from edge._native.account import Charge
from edge._native.batcher import Job
from edge._native.clock import monotonic
from edge.core.call import Call, Endpoint, Reply
from edge.core.errors import AccessDenied, Cancelled, EdgeError, InternalError
from edge.core.inference import InferRequest, ModelFacts, Partial
from edge.core.spec import ModelSpec
from edge.front.client_memory import Transfer
from edge.front.codec_threads import LARGE_BYTES
from edge.front.context import Context
from edge.front.decoding import LargeBody
from edge.front.encoding import classifies, encode, encode_large, output_bytes
from edge.host.logs import log
from edge.telemetry.tracing.recording import Recording
from edge.wire.regions import SharedInput, SharedOutput

# No dialect takes long to decode this much.
_TINY_BYTES = 4096


class Exchange:
    """Takes one call through: resolve the model, decode, submit, encode, respond, and record what the caller got.

    `respond` is called once, on the loop and perhaps before `start` returns, unless `cancel` comes first. A small call
    runs on callbacks alone. A step that is large or must wait is a future, and at most one is pending.
    Such a step is charged to the account of memory first, and the last charge goes to the transport with the reply.
    """

    def __init__(self, context: Context, endpoint: Endpoint, call: Call, respond: Callable[[Call, Reply], None]):
        self._context = context
        self._engine = self._context.engine
        self._tracer = self._context.tracer
        self._endpoint = endpoint
        self._call = call
        self._respond = respond
        self._job: Job | None = None
        self._pending: asyncio.Future[Any] | None = None
        self._on_answer: Callable[[Call, int], None] | None = None
        #: Takes a decoupled model's responses. A transport that can send several sets it before `start`.
        self.on_partial: Callable[[Partial], None] | None = None
        self._is_parked = False
        self._postponed: InferRequest | None = None
        #: The version by whose signature the body is decoded, which must then be the one that runs it.
        self._chosen = ""
        #: Both are kept for their charges.
        self._large_body: LargeBody | None = None
        self._outputs: Charge | None = None
        #: Set if the request has tensors in a client's shared memory.
        self._transfer: Transfer | None = None
        #: When it began, was first submitted, and began its reply. The first is 0 again once its end is reported.
        self._began = self._decoded = self._encoding_since = 0.0
        self._recording: Recording | None = None

    def start(self, on_answer: Callable[[Call, int], None] | None = None) -> None:
        """`on_answer` is for a transport that replies in order and at its reader's pace. It is told the size of the
        model's answer, which then waits for `resume` and counts as cancelled if that never comes. Errors do not wait.
        """
        call, self._on_answer, self._is_parked = self._call, on_answer, False
        self._began = monotonic()
        if call.error is not None:
            self._fail(call.error)
        elif self._endpoint.needs_model(call):
            self._resolve(call.take_body())
        else:
            self._decode(call.take_body(), None)

    def defer(self) -> None:
        """For a call that will be started later. It counts as cancelled if `cancel` comes first."""
        self._is_parked = True

    def decoding(self) -> "asyncio.Future[Any] | None":
        """After `start`: the work of a thread on its request, if any. Added callbacks follow its submission."""
        return self._pending if self._job is None else None

    def encode_partial(self, response: Partial) -> Reply:
        """One that cannot be encoded gives an error in its place."""
        assert self._job is not None
        return self._endpoint.encode_partial(self._call, self._job, response)

    def resume(self, error: EdgeError | None = None) -> None:
        """Encodes and sends an answer that waits, if there is one, or sends `error` in its place."""
        if self._is_parked and self._job is not None:
            self._is_parked = False
            if error is None:
                self._answer(self._job)
            else:
                self._fail(error)

    def postpone(self) -> None:
        """Takes the request out of its model's queue until `proceed`, if it is still there."""
        job = self._job
        if job is not None and job.owner is not None and job.owner.withdraw(job):
            self._job, self._postponed, self._decoded = None, job.request, self._decoded or job.arrived

    def proceed(self) -> None:
        request, self._postponed = self._postponed, None
        if request is not None:
            self._submit(request)

    def shared_bytes(self) -> int:
        """The size of the inputs that it takes from a client's shared memory."""
        return 0 if self._transfer is None else self._transfer.input_bytes

    def cancel(self) -> None:
        """The caller has left. After the reply, this does nothing."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.cancel()
        if pending is not None or self._is_parked or self._postponed is not None:
            self._is_parked, self._postponed = False, None
            self._record(Cancelled("the caller left"))
        elif self._job is not None:
            self._engine.cancel(self._job)
            if self._began:
                self._report(self._job, Cancelled("the caller left"), monotonic())

    def _resolve(self, body: bytes) -> None:
        call = self._call
        try:
            servable = self._engine.choose(call.model, call.version, self._chosen)
        except EdgeError as error:
            self._fail(error)
            return
        self._chosen = servable.spec.version
        if servable.facts is None:
            loading = asyncio.ensure_future(self._context.engine.describe(call.model, call.version, self._chosen))
            self._after(loading, partial(self._on_loaded, body))
        else:
            self._decode(body, (servable.spec, servable.facts))

    def _on_loaded(self, body: bytes, _: object) -> None:
        self._resolve(body)

    def _decode(self, body: bytes, model: tuple[ModelSpec, ModelFacts] | None) -> None:
        call = self._call
        try:
            if (
                call.content_encoding
                or len(body) > LARGE_BYTES
                or (model is not None and len(body) > _TINY_BYTES and self._endpoint.is_slow_to_decode(body, model[0]))
            ):
                request = self._decode_large(body, model)
            else:
                request = self._endpoint.decode(call, body, model)
        except Exception as error:
            self._fail(error)
        else:
            if request is not None:
                self._submit(request)

    def _decode_large(self, body: bytes, model: tuple[ModelSpec, ModelFacts] | None) -> InferRequest | None:
        """None if a thread does it."""
        large = self._large_body = LargeBody(self._context, self._endpoint, self._call)
        if large.is_quick(body):
            return large.decode_now(body, model)
        decoding = large.decode_on_thread(body, model)
        self._after(decoding, self._submit if model is None else partial(self._submit_if_current, body, model))
        return None

    def _submit_if_current(self, body: bytes, model: tuple[ModelSpec, ModelFacts], request: InferRequest) -> None:
        """A reload or an unload can come while a thread decodes, and the body is then read again."""
        try:
            is_current = self._engine.find(request.model, self._chosen).spec is model[0]
        except EdgeError:
            is_current = False
        if is_current:
            self._submit(request)
        else:
            self._resolve(body)

    def _read_shared(self, request: InferRequest) -> None:
        try:
            transfer = self._transfer = self._context.client_memory.begin(request)
            if not transfer.is_quick_to_read:
                self._after(self._context.client_memory.run(transfer.read), self._submit)
                return
            transfer.read()
        except Exception as error:
            self._fail(error)
        else:
            self._submit(request)

    def _submit(self, request: InferRequest) -> None:
        if self._transfer is None and _names_regions(request):
            self._read_shared(request)
            return
        request.method = self._endpoint.method
        request.headers = self._call.headers
        if self._tracer.rules.is_on and not self._decoded:
            self._recording = self._tracer.begin(request.model, request.headers)
        try:
            trace = None if self._recording is None else self._recording.first_call()
            job = self._engine.submit(request, self._on_done, trace, self._chosen)
        except Exception as error:
            self._fail(error)
        else:
            self._job, job.on_partial = job if job.error is None else None, self.on_partial

    def _on_done(self, job: Job) -> None:
        self._job = job
        if job.error is not None:
            reply = self._endpoint.encode_error(self._call, job.error)
            job.error, reply.version = reply.error, job.version
            self._report(job, job.error, monotonic())
            self._send_error(reply)
        elif self._on_answer is None:
            self._answer(job)
        else:
            self._hold(job)
            self._is_parked = True
            self._on_answer(self._call, self._charge_outputs(output_bytes(job)).size_bytes)

    def _answer(self, job: Job) -> None:
        self._encoding_since = monotonic()
        try:
            size_bytes = output_bytes(job)
            if self._transfer is not None and not self._write_shared(self._transfer, job, size_bytes):
                return
            if size_bytes > LARGE_BYTES or classifies(job.request):
                self._hold(job)
                work = partial(encode_large, self._endpoint, self._call, job, self._charge_outputs(size_bytes))
                self._after(self._context.codec_threads.encode(job, work), self._send)
                return
            reply = encode(self._endpoint, self._call, job)
        except Exception as error:
            self._hold(job)
            self._fail(error)
        else:
            self._send(reply)

    def _charge_outputs(self, size_bytes: int) -> Charge:
        """They exist already: the link has seen to it that there was room."""
        charge = self._outputs = self._outputs or Charge(self._context.account)
        charge.set(size_bytes)
        return charge

    def _write_shared(self, transfer: Transfer, job: Job, size_bytes: int) -> bool:
        """False if a thread does it, and then makes the reply too."""
        if transfer.is_quick_to_write(size_bytes):
            transfer.write(job.outputs)
            return True
        self._hold(job)
        work = partial(self._write_and_encode, transfer, job, self._charge_outputs(size_bytes))
        self._after(self._context.client_memory.run(work), self._send)
        return False

    def _write_and_encode(self, transfer: Transfer, job: Job, charge: Charge) -> Reply:
        transfer.write(job.outputs)
        return encode_large(self._endpoint, self._call, job, charge)

    def _send(self, reply: Reply) -> None:
        self._large_body = self._outputs = self._transfer = None
        job, now = self._job, monotonic()
        if job is not None:
            job.encode_s = now - self._encoding_since
            self._report(job, None, now)
        try:
            self._respond(self._call, reply)
        finally:
            if self._job is not None and self._job.is_held:
                self._engine.outcomes.release(self._job, None)

    def _send_error(self, reply: Reply) -> None:
        # On a stream the error may wait for its turn, and must not keep the request's body that long.
        self._job = None
        self._send(reply)

    def _report(self, job: Job, error: EdgeError | None, now: float) -> None:
        """The call has ended. `error` is what its caller gets."""
        began, self._began = self._began, 0.0
        if began:
            job.decode_s = (self._decoded or job.arrived) - began
            if self._recording is not None or now - began > self._tracer.slow_s:
                self._tracer.end(self._recording, job, error, began, now)

    def _hold(self, job: Job) -> None:
        """Keeps the outcome from being recorded until it is known what the caller got."""
        if not job.is_held:
            self._engine.outcomes.hold(job)

    def _after(self, pending: "asyncio.Future[Any]", then: Callable[[Any], None]) -> None:
        self._pending = pending
        pending.add_done_callback(partial(self._continue, then))

    def _continue(self, then: Callable[[Any], None], done: "asyncio.Future[Any]") -> None:
        error = None if done.cancelled() else done.exception()
        if self._pending is done:
            self._pending = None
            if error is None:
                then(done.result())
            else:
                self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, EdgeError):
            log.error("an inference call failed", exc_info=error)
            error = InternalError()
        reply = self._endpoint.encode_error(self._call, error)
        reply.version = self._chosen if self._job is None else self._job.version
        self._record(reply.error or error)
        self._send_error(reply)

    def _record(self, error: EdgeError) -> None:
        """For a failure outside the engine: before the request was submitted, or while its answer was held."""
        call = self._call
        if self._job is None:
            request = InferRequest(call.model, call.version, [], call.id, method=self._endpoint.method)
            request.headers = call.headers
            self._engine.refuse(request, error, self._chosen)
            if self._began and not isinstance(error, AccessDenied):
                if self._tracer.rules.is_on and not self._decoded and self._recording is None:
                    self._recording = self._tracer.begin(call.model, call.headers)
                self._report(Job(request, None, monotonic()), error, monotonic())
        else:
            self._report(self._job, error, monotonic())
            self._engine.outcomes.release(self._job, error)


def _names_regions(request: InferRequest) -> bool:
    for tensor in request.inputs:
        if type(tensor) is SharedInput:
            return True
    for output in request.outputs:  # noqa: SIM110 (a generator would cost every request an allocation)
        if type(output) is SharedOutput:
            return True
    return False
