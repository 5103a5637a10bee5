"""The `http(s)://` processor: every call goes to the spool, and a thread posts from there until each is accepted."""

import base64
import logging
import os
import random
import threading
import traceback
from collections.abc import Iterator
from time import monotonic
from urllib.parse import unquote_to_bytes, urlsplit

import msgspec
from msgspec import structs

from edge import __version__
from edge.core.inference import InferRequest
from edge.core.tensors import Signature, TensorSpec
from edge.host.http_client import HttpClient
from edge.payloads.messages import Call, Notice, Tally
from edge.payloads.records import NewerFormat, from_line, to_line
from edge.payloads.sinks import Front, Sink
from edge.payloads.spool import Cursor, Spool
from edge.payloads.uri import ProcessorSpec
from edge.wire.outputs import select_outputs
from edge.wire.protobuf import request_message, response_message

_FIRST_DELAY_S = 0.1
_MAX_DELAY_S = 10.0
# These are about the payload, and sending it again cannot help. A 401 or a 404 is the operator's to mend, and can wait.
_REFUSALS = (400, 409, 413, 422)
# A 500 may be an outage or this payload's doing. It is the payload's if other calls go through, this many times over.
_PROOFS_OF_POISON = 3
_REPORT_EVERY_S = 0.1


class _Failure(Exception):
    def __init__(self, reason: str, status: int = 0) -> None:
        super().__init__(reason)
        self.status = status


class _Closing(Exception):
    pass


class ForwardingSink(Sink):
    def __init__(self, spec: ProcessorSpec, front: Front) -> None:
        self._front = front
        url = urlsplit(spec.target)
        self._client = HttpClient(f"{url.scheme}://{url.netloc.rpartition('@')[2]}", spec.timeout_s)
        self._path = url.path + (f"?{url.query}" if url.query else "")
        self._headers = {"Content-Type": "application/json", "User-Agent": f"edge/{__version__}"}
        if url.username is not None:
            secret = unquote_to_bytes(f"{url.username}:{url.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(secret).decode()}"
        try:
            self._spool = Spool(spec.folder, spec.max_bytes, front.warn)
        except NewerFormat as error:
            raise ValueError(f"the spool in {spec.folder} {error}") from None
        #: Guards the spool and the tally, and is never held while posting.
        self._changed = threading.Condition()
        self._tally, self._reported_at = Tally(), 0.0
        self._closing = threading.Event()
        #: The id and kind of each payload that was accepted, until its call leaves the spool.
        self._accepted: set[tuple[str, str]] = set()
        self._trouble = ""
        self._thread = threading.Thread(target=self._run, name="post", daemon=True)
        self._thread.start()

    def take(self, call: Call) -> None:
        line = to_line(_as_returned(call))
        with self._changed:
            self._tally.dropped += not self._spool.add(line)

    def flush(self) -> None:
        with self._changed:
            self._changed.notify()
            self._spool.sync()
            self._report()

    def close(self) -> None:
        """Goes on sending until the receiver fails. The front ends this process at its deadline."""
        with self._changed:
            self._closing.set()
            self._changed.notify()
        self._thread.join()
        self._spool.close()

    def _run(self) -> None:
        try:
            while True:
                self._forward(*self._next())
        except _Closing:
            return
        except BaseException as error:
            # The supervisor starts another process, which reads the spool afresh.
            self._front.warn(traceback.format_exception_only(error)[-1].strip())
            os._exit(1)

    def _next(self) -> tuple[bytes, Cursor]:
        with self._changed:
            while (found := self._spool.oldest()) is None:
                self._report()
                if self._closing.is_set():
                    raise _Closing
                self._changed.wait()
            return found

    def _forward(self, line: bytes, place: Cursor) -> None:
        try:
            call = from_line(line)
        except ValueError as error:
            problem = f"a spooled call is damaged and was left out: {error}"
        else:
            if self._spool.request_sent:
                self._accepted.add((call.id, "request"))
            problem = self._insist(call, place)
            self._accepted -= {(call.id, "request"), (call.id, "response")}
        if problem:
            self._front.warn(problem)
        with self._changed:
            self._spool.mark_done(place)
            self._tally.failed += bool(problem)
            self._tally.delivered += not problem
            if monotonic() - self._reported_at >= _REPORT_EVERY_S:
                self._report()

    def _insist(self, call: Call, place: Cursor) -> str:
        """Posts the oldest call until it is accepted, or says why it was given up."""
        delay_s, proofs, others = _FIRST_DELAY_S, 0, self._spool.after(place)
        while True:
            was_closing = self._closing.is_set()
            try:
                self._post(call, "request")
                with self._changed:
                    self._spool.mark_request_sent()
                self._post(call, "response")
            except _Failure as failure:
                if failure.status in _REFUSALS or (failure.status == 500 and proofs >= _PROOFS_OF_POISON):
                    return f"call {call.id} was given up: {failure}"
                self._note_trouble(str(failure))
                if was_closing:
                    raise _Closing from None
                if failure.status == 500 and delay_s > _FIRST_DELAY_S:
                    if (other := self._next_unsent(others)) is None:
                        others = self._spool.after(place)
                    else:
                        proofs += self._goes_through(other)
            else:
                self._note_trouble("")
                return ""
            with self._changed:
                self._report()
            self._closing.wait(delay_s * random.uniform(0.5, 1))
            delay_s = min(_MAX_DELAY_S, delay_s * 2)

    def _next_unsent(self, lines: Iterator[bytes]) -> Call | None:
        with self._changed:
            for line in lines:
                try:
                    call = from_line(line)
                except ValueError:
                    continue
                if (call.id, "response") not in self._accepted:
                    return call
        return None

    def _goes_through(self, call: Call) -> bool:
        try:
            self._post(call, "request")
            self._post(call, "response")
        except _Failure:
            return False
        return True

    def _post(self, call: Call, kind: str) -> None:
        if (call.id, kind) in self._accepted:
            return
        try:
            body = _modelmesh_body(call, kind)
        except Exception as error:
            raise _Failure(f"its {kind} cannot be written as protobuf: {error}", _REFUSALS[0]) from None
        try:
            status = self._client.request("POST", self._path, body, self._headers, needs_body=False).status
        except OSError as error:
            raise _Failure(f"the receiver cannot be reached ({error.strerror or error})") from None
        if not 200 <= status < 300:
            raise _Failure(f"the receiver answered {status}", status)
        self._accepted.add((call.id, kind))

    def _note_trouble(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            if trouble:
                self._front.warn(f"{trouble}; calls wait in the spool")
            else:
                self._front.tell(Notice(logging.INFO, "the receiver accepts calls again"))

    def _report(self) -> None:
        self._tally.spooled_bytes = self._spool.waiting_bytes
        self._front.tell(self._tally)
        self._tally, self._reported_at = Tally(), monotonic()


def _as_returned(call: Call) -> Call:
    if not (call.requested_outputs and call.outputs):
        return call
    signature = call.signature or Signature((), tuple(TensorSpec(t.name, t.datatype, t.shape) for t in call.outputs))
    request = InferRequest(call.model, call.version, [], outputs=call.requested_outputs)
    return structs.replace(call, outputs=select_outputs(request, call.outputs, signature))


def _modelmesh_body(call: Call, kind: str) -> bytes:
    """JSON around base64 protobuf. The call's outputs must be those that the caller got.

    Contents are typed, because TrustyAI misreads raw ones.
    """
    data = b""
    if kind == "request":
        request = InferRequest(call.model, call.requested_version, call.inputs, call.request_id, call.requested_outputs)
        data = request_message(request).SerializeToString()
    elif call.status == "OK":
        data = response_message(call.model, call.version, call.request_id, call.outputs).SerializeToString()
    status = "" if kind == "request" else call.status
    return msgspec.json.encode(
        {
            "id": call.id,
            "modelid": call.model,
            "vModelId": None,
            "kind": kind,
            "data": data,
            "status": status,
            "metadata": call.headers,
        }
    )
