"""The main loop of a processor's process."""

import os
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from msgspec import structs

from edge.host.priority import give_way
from edge.ipc.parent import Parent
from edge.payloads import messages
from edge.payloads.messages import Call, CannotStart, Piece, Ready, Start, Taken, Tally
from edge.payloads.sinks import ClassSink, FileSink, Front, LogSink, Sink

# A sync costs as much as storing dozens of calls, and wears flash.
_SYNC_WITHIN_S = 1.0


def run(parent: Parent) -> None:
    front, first = Front(parent), parent.receive()
    if first is None:
        return
    try:
        with give_way():
            sink = _open(messages.decode_start(first), parent, front)
    except (Exception, SystemExit) as error:
        front.tell(CannotStart(_describe(error)))
    else:
        front.tell(Ready())
        _serve(sink, parent, front)
        _attempt(sink.close, front)
    # A third party's threads must not hold up the server's shutdown.
    os._exit(0)


def _open(start: Start, parent: Parent, front: Front) -> Sink:
    match start.spec.kind:
        case "logger":
            return LogSink(start, parent.fds[0])
        case "file":
            return FileSink(start.spec, front)
        case "http":
            from edge.payloads.forwarding import ForwardingSink

            return ForwardingSink(start.spec, front)
        case "python":
            return ClassSink(start.spec)


def _serve(sink: Sink, parent: Parent, front: Front) -> None:
    pieces: dict[int, list[memoryview]] = defaultdict(list)
    last_problem, sync_at = "", 0.0
    while (message := parent.receive()) is not None:
        order = messages.decode_order(message)
        if isinstance(order, Piece):
            pieces[order.position].append(order.data)
        else:
            are_taken = not pieces and sink.take_together(order.calls)
            for call in order.calls:
                # From this count the front tells progress from a hang, and which call ended the process.
                parent.row.begin_run()
                if are_taken:
                    continue
                try:
                    sink.take(_joined(call, pieces) if pieces else call)
                except Exception as error:
                    front.tell(Tally(failed=1))
                    if (problem := _describe(error)) != last_problem:
                        front.warn(last_problem := problem)
            parent.row.begin_run()
            if order.flush:
                _attempt(sink.flush, front)
                sync_at = sync_at or monotonic() + _SYNC_WITHIN_S
            parent.row.end_run()
        front.tell(Taken())
        if sync_at and (monotonic() >= sync_at or parent.stays_silent(sync_at)):
            sync_at = 0.0
            _attempt(sink.sync, front)


def _joined(call: Call, pieces: dict[int, list[memoryview]]) -> Call:
    tensors = [
        structs.replace(tensor, data=b"".join(pieces.pop(position, ())))
        for position, tensor in enumerate(call.inputs + call.outputs)
    ]
    return structs.replace(call, inputs=tensors[: len(call.inputs)], outputs=tensors[len(call.inputs) :])


def _attempt(step: Callable[[], None], front: Front) -> None:
    try:
        step()
    except Exception as error:
        front.warn(_describe(error))


def _describe(error: BaseException) -> str:
    """One line, with the innermost place in a third party's code."""
    own_code = str(Path(__file__).parent.parent) + os.sep
    places = [
        f" ({os.path.basename(frame.f_code.co_filename)}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith((own_code, os.path.dirname(os.__file__) + os.sep, "<"))
    ]
    return f"{type(error).__name__}: {str(error)[:800]}{''.join(places[-1:])}".encode(errors="replace").decode()
