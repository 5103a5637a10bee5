"""Keeps child processes running: one loop reconciles what is wanted with what the state table shows."""

import asyncio
import logging
import math
from collections.abc import Sequence
from time import monotonic
from typing import ClassVar

from edge._native.state_table import ROW_BYTES, Row
from edge.core.errors import Unavailable
from edge.host.logs import FloodGuard, log
from edge.ipc.slot import create_memory
from edge.processes.child import Child
from edge.processes.launcher import Launcher, Order
from edge.processes.policy import Death, Vitals, death_of, reason_to_kill, restart_delay_s
from edge.processes.start_log import FailedStarts, StartOutput
from edge.processes.states import BUSY, DRAINING, FAILED, READY, STARTING, STOPPED, change_state

MAX_PROCESSES = 4096
_CHECK_EVERY_S = 0.25
# A load that takes longer is probably not waiting for a core, and must not hold up the other models.
_START_TURN_S = 3.0
# A killed process that is stuck in a driver may never exit, and is not waited for longer.
_EXIT_GRACE_S = 5.0


class Supervisor:
    """Owns the state table, starts the processes that are due, and runs the watchdog over the others."""

    def __init__(self, concurrent_starts: int, stable_s: float, forked_role: str) -> None:
        self.table_fd = create_memory("edge-state", MAX_PROCESSES * ROW_BYTES)
        self.launcher = Launcher(self.table_fd, forked_role)
        self.stable_s = stable_s
        self._concurrent_starts = concurrent_starts
        self._processes: dict[int, SupervisedProcess] = {}
        #: By label, because a model that loads on demand gets a new `SupervisedProcess` for each try.
        self.failed_starts: dict[str, FailedStarts] = {}
        self._loop = asyncio.get_running_loop()
        self._next: asyncio.Handle | asyncio.TimerHandle | None = None
        self._last_pass = self._judge_from = monotonic()

    def add(self, process: "SupervisedProcess") -> Row:
        index = next((index for index in range(MAX_PROCESSES) if index not in self._processes), None)
        if index is None:
            raise Unavailable(f"the server already has {MAX_PROCESSES} workers")
        row = Row(self.table_fd, index)
        row.has_loaded, row.recovering_since, row.device = False, 0, ""
        row.clear_child()
        self._processes[index] = process
        self.wake()
        return row

    def remove(self, process: "SupervisedProcess") -> None:
        del self._processes[process.row.index]
        self.wake()

    def process_count(self) -> int:
        return len(self._processes)

    def resident_bytes(self, *, except_role: str) -> int:
        return sum(each.row.memory_bytes for each in self._processes.values() if each.role != except_role)

    def wake(self) -> None:
        if self._next:
            self._next.cancel()
        self._next = self._loop.call_soon(self._reconcile)

    def _reconcile(self) -> None:
        now = monotonic()
        # If the front was itself paused, so perhaps were its children, and their answers may lie unread.
        if now - self._last_pass > 4 * _CHECK_EVERY_S and self._last_pass >= self._judge_from:
            self._judge_from = now + 2 * _CHECK_EVERY_S
        self._last_pass = now
        self.failed_starts = {label: each for label, each in self.failed_starts.items() if now < each.expires}
        processes = list(self._processes.values())
        soonest = min((each.start_at for each in processes if each.start_at > now), default=math.inf)
        self._next = self._loop.call_later(min(_CHECK_EVERY_S, soonest - now + 0.001), self._reconcile)
        self.launcher.check(now, {each.role for each in processes})
        starting = sum(each.row.state == STARTING and now - each.started < _START_TURN_S for each in processes)
        for process in processes:
            if process.wants_start(now):
                if (process.row.has_loaded or starting < self._concurrent_starts) and process.has_room(now):
                    starting += 1
                    process.start(now)
            elif now >= self._judge_from:
                process.check(now)


class SupervisedProcess:
    """One child process and its replacements, with their row of the state table. A subclass gives it a role.

    Its process is started on the supervisor's next pass and replaced whenever it ends, until `retire`. The subclass
    calls `became_ready` once the process can work, and brackets each piece of work with `begin_work` and `end_work`.
    """

    role: ClassVar[str]

    def __init__(self, supervisor: Supervisor, label: str, startup_timeout_s: float, response_timeout_s: float) -> None:
        self.label = label
        self.child: Child | None = None
        self.started = 0.0
        self.start_at = 0.0
        self.working_since = 0.0
        self.failures_in_a_row = 0
        self.retiring = False
        #: Set once it has retired and its process is gone.
        self.gone = asyncio.Event()
        self._supervisor = supervisor
        self._timeouts_s = (startup_timeout_s, response_timeout_s)
        self._ready_since = 0.0
        self._exit_by = math.inf
        self._grace_s = _EXIT_GRACE_S
        self._dying: Child | None = None
        self._start_output = StartOutput(self.on_output, is_retry=False)
        self._output_guard = FloodGuard(burst=200, per_second=20)
        self.row = supervisor.add(self)

    def may_start(self) -> bool:
        return True

    def has_room(self, now: float) -> bool:
        """Asked last of all: `start` follows if it is true."""
        return True

    def open_descriptors(self) -> Sequence[int]:
        """What the next process inherits. `on_stop` follows each call, whether or not the process starts."""
        return ()

    def on_start(self, child: Child) -> None:
        """Messages can be sent to the process, though it may not have its id yet."""

    def on_message(self, message: bytes) -> None:
        """An exception here is taken for a broken process, which is replaced."""

    def on_output(self, line: str) -> None:
        self._output_guard.log(logging.INFO, "%s: %s", self.label, line)

    def on_exit(self) -> None:
        """The process has exited by itself. This is the last chance to take what it left, before `on_stop`."""

    def on_stop(self, death: Death | None) -> None:
        """The process is gone, or as good as gone. `death` is None if it was asked to go."""

    def on_gone(self) -> None:
        """It has retired, and its last process has exited."""

    def became_ready(self) -> None:
        change_state(self.row, READY)
        self.row.has_loaded = True
        self._ready_since = monotonic()
        self._supervisor.failed_starts.pop(self.label, None)
        self._start_output.end(None)
        self._supervisor.wake()

    def begin_work(self, now: float) -> None:
        change_state(self.row, BUSY)
        self.working_since = now

    def end_work(self, next_since: float = 0.0) -> None:
        """With `next_since`, the process has gone straight on to more work."""
        self.working_since = next_since
        self.failures_in_a_row = 0
        if next_since:
            return
        if self.retiring:
            self._dismiss()
        else:
            change_state(self.row, READY)

    def retire(self, grace_s: float = _EXIT_GRACE_S) -> None:
        """Lets the work in hand finish, then gives the process this long to exit. It is not replaced."""
        if self.retiring:
            return
        self.retiring, self._grace_s = True, grace_s
        if self.row.state in (READY, BUSY):
            change_state(self.row, DRAINING)
            if not self.working_since:
                self._dismiss()
        else:
            self.kill(None)
            self._leave_if_gone()

    def kill(self, death: Death | None) -> None:
        if self.child:
            self.child.kill()
            self._dying, self._exit_by = self.child, monotonic() + _EXIT_GRACE_S
            self._stopped(death)

    def excuse_failures(self) -> None:
        """They have been explained, so the next start need not wait."""
        self.failures_in_a_row, self.start_at = 0, 0.0

    def wants_start(self, now: float) -> bool:
        return not (self.child or self._dying or self.retiring) and now >= self.start_at and self.may_start()

    def start(self, now: float) -> None:
        self.row.clear_child()
        change_state(self.row, STARTING)
        self.started = now
        output = self._start_output = StartOutput(self.on_output, is_retry=self.label in self._supervisor.failed_starts)
        try:
            fds = self.open_descriptors()
            self.child = Child(self._note_pid, self._deliver, output.add, self._exited)
        except OSError as error:
            self._stopped(death_of(error))
            return
        self._supervisor.launcher.launch(Order(self.child, self.role, self.row.index, fds, now))
        try:
            self.on_start(self.child)
        except Exception as error:
            self.kill(Death("load_failed", f"could not be told what to do: {error}"))

    def check(self, now: float) -> None:
        row = self.row
        if now >= self._exit_by:
            if self.child:
                self.kill(None)
            else:
                self._forget_dying()
        elif self.child:
            working_since = self.working_since and max(self.working_since, row.busy_since)
            vitals = Vitals(row.state, self.started, row.heartbeat, working_since, *self._timeouts_s)
            if death := reason_to_kill(vitals, now):
                self.kill(death)
            elif (
                row.recovering_since and row.state != STARTING and now - self._ready_since >= self._supervisor.stable_s
            ):
                row.recovering_since = self.failures_in_a_row = 0

    def _note_pid(self, child: Child) -> None:
        self.row.pid = child.pid

    def _deliver(self, message: bytes) -> None:
        try:
            self.on_message(message)
        except Exception as error:
            self.reject_message(error)

    def reject_message(self, error: Exception) -> None:
        # Anything but a ValueError is more likely the front's fault than the child's.
        level = logging.DEBUG if isinstance(error, ValueError) else logging.ERROR
        log.log(level, "%s: its message could not be used", self.label, exc_info=error)
        self.kill(Death("crash", f"sent a message that makes no sense ({error})"))

    def _dismiss(self) -> None:
        if self.child:
            self.child.finish()
            self._exit_by = monotonic() + self._grace_s

    def _exited(self, child: Child, outcome: int | OSError) -> None:
        if child is self.child:
            self.on_exit()
        if child is self.child:
            was_dismissed, self._exit_by = self._exit_by != math.inf, math.inf
            self._stopped(None if was_dismissed else death_of(outcome))
            self._end_output()
            self._leave_if_gone()
        elif child is self._dying:
            self._forget_dying()

    def _end_output(self) -> None:
        self._start_output.end(self._supervisor.failed_starts.get(self.label))

    def _forget_dying(self) -> None:
        self._end_output()
        self._dying, self._exit_by = None, math.inf
        self._supervisor.wake()
        self._leave_if_gone()

    def _stopped(self, death: Death | None) -> None:
        row, now = self.row, monotonic()
        change_state(row, FAILED if death and row.state == STARTING else STOPPED)
        self.child, row.pid, self.working_since = None, 0, 0.0
        if death:
            self.failures_in_a_row += 1
            self.start_at = now + restart_delay_s(self.failures_in_a_row)
            row.recovering_since = row.recovering_since or now
            failures = self._supervisor.failed_starts
            is_news = row.state != FAILED or failures.setdefault(self.label, FailedStarts(now)).is_new_death(death)
            level = logging.ERROR if is_news else logging.DEBUG
            log.log(level, "%s %s", self.label, death.detail, extra={"fields": {"cause": death.cause}})
        self._supervisor.wake()
        self.on_stop(death)

    def _leave_if_gone(self) -> None:
        if self.retiring and not (self.child or self._dying or self.gone.is_set()):
            if self.row.state != STOPPED:
                change_state(self.row, STOPPED)
            self._supervisor.remove(self)
            self.gone.set()
            self.on_gone()
