"""Picks the finished calls that a processor wants, and the parts of them that it may see."""

import base64
import itertools
import math
import os
import random
import re
from collections.abc import Sequence
from time import monotonic, time

from edge.inference import Headers, Outcome
from edge.logs import log
from edge.payloads.messages import Call
from edge.payloads.uri import ProcessorSpec
from edge.settings import Settings

_SECRET_NAME = re.compile(
    r"authoriz|authentic|cookie|token|secret|passw|credential|jwt|(api|admin|access)key|(^|[-_])(key|auth)($|[-_])"
)
# About what the objects around the data weigh.
_CALL_BYTES = 1024
_PART_BYTES = 200
_MAX_NAME_CHARS = 256
_MAX_ERROR_CHARS = 4096


class Selection:
    """`pick` runs for every batch that the server answers, so what it passes over must cost next to nothing."""

    __slots__ = ("_errors_only", "_log_of_miss", "_method", "_model", "_random", "_to_skip")

    def __init__(self, spec: ProcessorSpec) -> None:
        self._model, self._method, self._errors_only = spec.model, spec.method, spec.errors_only
        self._random = random.Random().random
        self._log_of_miss = math.log1p(-max(spec.sample, 1e-100)) if spec.sample < 1 else None
        self._to_skip = self._gap()

    def pick(self, outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
        if self._log_of_miss is not None:
            position, count = self._to_skip, len(outcomes)
            if position >= count:
                self._to_skip = position - count
                return ()
            sampled = []
            while position < count:
                sampled.append(outcomes[position])
                position += 1 + self._gap()
            outcomes, self._to_skip = sampled, position - count
        if self._errors_only:
            outcomes = [each for each in outcomes if each.error is not None]
        if self._model:
            outcomes = [each for each in outcomes if each.request.model == self._model]
        if self._method:
            outcomes = [each for each in outcomes if each.request.method == self._method]
        return outcomes

    def _gap(self) -> int:
        """How many calls would lose their own toss before one wins: one draw stands for them all."""
        return 0 if self._log_of_miss is None else int(math.log(1 - self._random()) / self._log_of_miss)


class Recorder:
    """Makes a Call of an outcome. Tensors are shared, not copied."""

    def __init__(self, settings: Settings) -> None:
        names = dict.fromkeys(name.strip().lower() for name in settings.payload_header)
        for name in filter(_SECRET_NAME.search, names):
            log.warning("--payload-header %s is ignored: keys and cookies never appear in payloads", name)
        self._names = [(os.fsencode(name), name) for name in names if not _SECRET_NAME.search(name)]
        self._keys = [key.encode() for key in (settings.api_key, settings.admin_key) if key]
        self._id_prefix = os.urandom(8).hex()
        self._numbers = itertools.count(1)
        self._made: dict[int, Call] = {}

    def record_shared(self, outcome: Outcome) -> Call:
        """The same Call, and so the same id, for each processor that asks before `end_batch`."""
        if (call := self._made.get(id(outcome))) is None:
            call = self._made[id(outcome)] = self.record(outcome)
        return call

    def end_batch(self, outcomes: Sequence[Outcome]) -> None:
        self._made.clear()

    def record(self, outcome: Outcome) -> Call:
        request, error, facts, now = outcome.request, outcome.error, outcome.facts, time()
        model, version, status, message = request.model, request.version, "OK", ""
        signature = None
        if error is not None:
            model, version = _clean(model, _MAX_NAME_CHARS), _clean(version, _MAX_NAME_CHARS)
            status, message = error.grpc_code, _clean(str(error), _MAX_ERROR_CHARS)
        elif request.outputs and facts and any(wanted.classification for wanted in request.outputs):
            signature = facts.signature
        return Call(
            f"{self._id_prefix}-{next(self._numbers)}",
            model,
            outcome.version,
            facts.content_hash if facts else "",
            request.method,
            status,
            message,
            now - (monotonic() - outcome.arrived),
            now,
            self._allowed(request.headers) if self._names else {},
            request.id,
            version,
            request.outputs,
            request.inputs,
            outcome.outputs,
            signature,
        )

    def _allowed(self, headers: Headers) -> dict[str, str]:
        allowed = {}
        for raw_name, name in self._names:
            value = headers.get(raw_name)
            if value is not None and not any(key in value for key in self._keys):
                allowed[name] = (base64.b64encode(value) if name.endswith("-bin") else value).decode(errors="replace")
        return allowed


def _clean(text: str, limit: int) -> str:
    return text[:limit].encode(errors="replace").decode()


def held_bytes(call: Call) -> int:
    """The memory that keeping a call keeps alive. A tensor that is a view holds the whole body that it came in."""
    size = _CALL_BYTES + len(call.request_id) + len(call.error)
    body = None
    for tensor in call.inputs + call.outputs:
        size += _PART_BYTES + len(tensor.name)
        data = tensor.data
        if not isinstance(data, memoryview):
            size += len(data)
        elif data.obj is not body:
            body = data.obj
            size += memoryview(body).nbytes
    for value in call.headers.values():
        size += _PART_BYTES + len(value)
    for wanted in call.requested_outputs:
        size += _PART_BYTES + len(wanted.name)
    if call.signature:
        # Shared in the front, but written out with each call, so it must count towards the size of a delivery.
        size += sum(16 * len(spec.classes or ()) for spec in call.signature.outputs)
    return size
