"""What a processor's process does with each call: log it, store it, or show it to a third party's class."""

import inspect
import logging
import os
import pkgutil
import threading
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from edge.core.tensors import Tensor, to_array
from edge.host.logs import log, start_logging
from edge.ipc.parent import Parent
from edge.payloads import messages
from edge.payloads.messages import Call, Notice, Report, Start, Tally
from edge.payloads.processor import Context, Payload, PayloadProcessor
from edge.payloads.records import to_line, to_lines
from edge.payloads.segments import Segments
from edge.payloads.uri import ProcessorSpec


class Sink(Protocol):
    def take(self, call: Call) -> None:
        """Once this returns, the call must outlive a crash of the process: it is not delivered again."""

    def take_together(self, calls: Sequence[Call]) -> bool:
        """A cheaper way to take all of them. False if it took none, and then each goes to `take`."""
        return False

    def flush(self) -> None:
        """Ends an interval."""

    def sync(self) -> None:
        """Follows a flush within a second, for what is too costly to do at each."""
        return

    def close(self) -> None: ...


class Front:
    """The way back to the front, for any thread."""

    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._lock = threading.Lock()

    def tell(self, report: Report) -> None:
        with self._lock:
            self._parent.send(messages.encode(report))

    def warn(self, text: str) -> None:
        self.tell(Notice(logging.WARNING, text[:1000].encode(errors="replace").decode()))


class LogSink(Sink):
    def __init__(self, start: Start, log_fd: int) -> None:
        os.dup2(log_fd, 2)
        start_logging(start.log_format == "json", start.log_level)

    def take(self, call: Call) -> None:
        about = {"id": call.id, "model": call.model, "version": call.version, "method": call.method}
        log.info("payload", extra={"fields": {"kind": "request", **about}})
        log.info("payload", extra={"fields": {"kind": "response", **about, "status": call.status}})

    def flush(self) -> None:
        for handler in logging.getLogger().handlers:
            handler.flush()

    close = flush


class FileSink(Sink):
    """Makes room by deleting its oldest file, but deletes nothing for a call that would not fit even then."""

    def __init__(self, spec: ProcessorSpec, front: Front) -> None:
        self._segments = Segments(spec.folder, spec.max_bytes, front.warn)
        self._front = front
        self._is_mid_interval = False

    def take_together(self, calls: Sequence[Call]) -> bool:
        try:
            self._begin_interval()
            lines = to_lines(calls)
            if fits := self._segments.fits_open_file(len(lines)):
                self._segments.append(lines)
        except Exception:
            return False  # `take` finds which of them it is about.
        return fits

    def take(self, call: Call) -> None:
        segments, line = self._segments, to_line(call)
        self._begin_interval()
        if not segments.has_room(len(line)):
            segments.rescan()
            if len(line) > segments.capacity_bytes:
                self._front.tell(Tally(dropped=1))
                return
            while segments.total_bytes + len(line) > segments.capacity_bytes:
                segments.remove(next(iter(segments.sizes)))
        segments.append(line)

    def flush(self) -> None:
        self._is_mid_interval = False

    def sync(self) -> None:
        self._segments.sync()

    def close(self) -> None:
        self._segments.close()

    def _begin_interval(self) -> None:
        if not self._is_mid_interval:
            self._is_mid_interval = True
            self._segments.notice_removal()


class ClassSink(Sink):
    def __init__(self, spec: ProcessorSpec) -> None:
        found = pkgutil.resolve_name(spec.target)
        if not (isinstance(found, type) and issubclass(found, PayloadProcessor)):
            raise TypeError(f"{spec.target} is not a subclass of edge.payloads.PayloadProcessor")
        for name in ("process", "flush", "close"):
            # Calling one of these would run none of its body, and every call would count as delivered.
            if inspect.iscoroutinefunction(method := getattr(found, name)) or inspect.isgeneratorfunction(method):
                raise TypeError(f"{spec.target}.{name} is async or a generator; expected a plain def, which may block")
        self._processor = found(Context(uri=spec.uri, options=spec.options))
        # Now, so that the first payload does not spend its timeout on it.
        import numpy  # noqa: F401

    def take(self, call: Call) -> None:
        request = _payload(call, "request", call.request_time, call.inputs)
        response = _payload(call, "response", call.response_time, call.outputs)
        self._processor.process(request)
        self._processor.process(response)

    def flush(self) -> None:
        self._processor.flush()

    def close(self) -> None:
        self._processor.close()


def _payload(call: Call, kind: Literal["request", "response"], time: float, tensors: list[Tensor]) -> Payload:
    arrays: dict[str, Any] = {tensor.name: to_array(tensor) for tensor in tensors}
    for array in arrays.values():
        array.flags.writeable = False
    return Payload(
        id=call.id,
        kind=kind,
        request_id=call.request_id,
        model=call.model,
        version=call.version,
        content_hash=call.content_hash,
        method=call.method,
        status=call.status,
        error=call.error,
        time=time,
        headers=call.headers,
        tensors=arrays,
    )
