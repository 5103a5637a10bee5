"""A worker's loop: takes the batches that the front sends, and answers them in order."""

import math
import traceback
from time import monotonic

from edge._native.channel import Channel
from edge.core.task import TASK_INPUT
from edge.ipc import polling
from edge.ipc.messages import Done, Failed, Run, decode_run, encode
from edge.ipc.parent import Parent
from edge.runtime.allowance import Allowance
from edge.runtime.failures import classify
from edge.runtime.lanes import Lane, end_of
from edge.runtime.load.loading import Ready
from edge.runtime.model import RunFailure
from edge.runtime.runner import FileRunner, Pending

#: Nothing can wait for both a device and the front, so they are asked in turn, this often.
_POLL_S = 0.00005
#: After this long without work, a worker gives back what large requests took. Until then it looks for a recall.
_IDLE_S, _RECALL_CHECK_S = 1.0, 0.02
#: A batch that is done sooner cannot have taken much memory, and is not worth a measurement.
_QUICK_S = 0.0005


class _Front:
    """The worker's end of the channel, and the socket that takes what is too long for it."""

    def __init__(self, parent: Parent, allowance: Allowance, cores: int) -> None:
        self._parent = parent
        self._allowance = allowance
        self._channel = Channel(*parent.fds[:3], is_front=False)
        self._cores = cores
        self._last_gap_s = math.inf
        self._rests_until = 0.0

    def receive(self, is_lone: bool) -> bytes | None:
        """Waits for the next batch. None means that the front wants this process to finish and exit."""
        channel, began = self._channel, monotonic()
        has_come = False
        if polling.worker_polls(self._cores, is_lone, self._last_gap_s, began, self._rests_until):
            has_come = channel.poll(polling.WORKER_POLL_S, True)
            self._rests_until = polling.rest_after(began, monotonic(), self._rests_until)
        while not has_come:
            has_come = channel.wait(self._parent.fileno(), _RECALL_CHECK_S if self._allowance.has_surplus else -1)
            if not has_come and (monotonic() - began >= _IDLE_S or self._allowance.is_recalled()):
                self._allowance.give_back()
        self._last_gap_s = monotonic() - began
        if message := channel.take():
            return message
        channel.skip()
        return self._parent.receive()

    def overtakes(self, pending: Pending) -> bool:
        """Waits until the device is done with a batch, or (True) until the next one has come."""
        while not pending.completion.is_reached():
            if self._channel.wait(self._parent.fileno(), _POLL_S):
                return True
        return False

    def answer(self, report: Done | Failed) -> bool:
        """Returns whether the worker can go on."""
        if not self._channel.post(message := encode(report)):
            self._parent.send(message)
        return not (type(report) is Failed and report.kind == "fatal")


def serve(parent: Parent, ready: Ready, lanes: list[Lane], cores: int) -> bool:
    """Until the front says to stop (True) or the device breaks (False)."""
    allowance = Allowance(parent.row, [lane.outputs for lane in lanes], ready.release_memory)
    row, front = parent.row, _Front(parent, allowance, cores)
    for lane in lanes:
        lane.on_fill = allowance.fill_slot
    for runner in (ready.runner, ready.task_runner):
        if isinstance(runner, FileRunner):
            runner.report_runs(row.continue_run)
    result: Done | Failed | Pending
    pending: Pending | None = None
    is_lone = False
    while (message := front.receive(is_lone)) is not None:
        is_wanted, began = row.begin_run(), monotonic()
        try:
            allowance.follow()
            batch = decode_run(message)
            is_lone = batch.is_lone
            result = _start(ready, lanes[batch.lane], batch) if is_wanted else Done([], 0.0)
        except Exception as error:
            result = _failed(error)
        if type(result) is Failed and result.kind == "out_of_memory":
            result = Failed(result.kind, result.message, allowance.after_shortage(result.needed_bytes))
        elif monotonic() - began > _QUICK_S:
            allowance.measure()
            if type(result) is Done:
                allowance.make_room_for_copy(end_of(result.outputs))
        # The front sends a third batch only when it has the answer to the first.
        if pending and not front.answer(_finish(pending)):
            return False
        pending = None
        if isinstance(result, Pending):
            if front.overtakes(result):
                pending = result
                continue
            result = _finish(result)
        row.end_run()
        if not front.answer(result):
            return False
    return pending is None or front.answer(_finish(pending))


def _start(ready: Ready, lane: Lane, batch: Run) -> Done | Pending:
    if ready.task_runner and batch.inputs and batch.inputs[0][0] == TASK_INPUT:
        return ready.task_runner.start(lane, batch.inputs)
    try:
        return ready.runner.start(lane, batch.inputs)
    except RunFailure as failure:
        if not (failure.kind == "rejected" and batch.wanted and ready.heads):
            raise
        return ready.heads.run(lane, batch.inputs, batch.wanted, failure)


def _finish(pending: Pending) -> Done | Failed:
    try:
        return pending.finish()
    except Exception as error:
        return _failed(error)


def _failed(error: Exception) -> Failed:
    failure = classify(error)
    if failure.kind == "internal" and not isinstance(error, RunFailure):
        traceback.print_exc()
    return Failed(failure.kind, failure.message, failure.needed_bytes)
