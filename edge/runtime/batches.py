"""A worker's loop: takes the batches that the front sends, and answers them in order."""

import traceback

from edge.ipc.messages import Done, Failed, Run, decode_run, encode
from edge.ipc.parent import Parent
from edge.runtime.failures import classify
from edge.runtime.lanes import Lane
from edge.runtime.load.loading import Ready
from edge.runtime.model import RunFailure
from edge.runtime.runner import Pending

#: Nothing can wait for both a device and a socket, so they are asked in turn, this often.
_POLL_S = 0.00005


def serve(parent: Parent, ready: Ready, lanes: list[Lane], may_spin: bool) -> bool:
    """Until the front says to stop (True) or the device breaks (False)."""
    row = parent.row
    result: Done | Failed | Pending
    pending: Pending | None = None
    expects_next = False
    while (message := parent.receive(may_spin and expects_next)) is not None:
        is_wanted = row.begin_run()
        try:
            batch = decode_run(message)
            expects_next = batch.expects_next
            result = _start(ready, lanes[batch.slots], batch) if is_wanted else Done([], 0.0)
        except Exception as error:
            result = _failed(error)
        # The front sends a third batch only when it has the answer to the first.
        if pending and not _answer(parent, _finish(pending)):
            return False
        pending = None
        if isinstance(result, Pending):
            if _is_overtaken(result, parent):
                pending = result
                continue
            result = _finish(result)
        row.end_run()
        if not _answer(parent, result):
            return False
    return pending is None or _answer(parent, _finish(pending))


def _start(ready: Ready, lane: Lane, batch: Run) -> Done | Pending:
    try:
        return ready.runner.start(lane, batch.inputs)
    except RunFailure as failure:
        if not (failure.kind == "rejected" and batch.wanted and ready.heads):
            raise
        return ready.heads.run(lane, batch.inputs, batch.wanted, failure)


def _is_overtaken(pending: Pending, parent: Parent) -> bool:
    """Waits until the device is done with a batch, or (True) until the next one has come."""
    while not pending.completion.is_reached():
        if parent.has_message(_POLL_S):
            return True
    return False


def _finish(pending: Pending) -> Done | Failed:
    try:
        return pending.finish()
    except Exception as error:
        return _failed(error)


def _failed(error: Exception) -> Failed:
    failure = classify(error)
    if failure.kind == "internal" and not isinstance(error, RunFailure):
        traceback.print_exc()
    return Failed(failure.kind, failure.message)


def _answer(parent: Parent, report: Done | Failed) -> bool:
    """Whether the worker can go on."""
    parent.send(encode(report))
    return not (type(report) is Failed and report.kind == "fatal")
