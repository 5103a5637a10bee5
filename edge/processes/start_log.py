"""Keeps a process that fails to start again and again from logging the same lines each time."""

import re
from collections import deque
from collections.abc import Callable

from edge.processes.policy import Death

#: A failure that goes on is logged afresh this often.
REMINDER_S = 3600.0
# Output that differs each time, such as a temporary folder's name, is shown for no more tries than this.
_MOST_OUTPUTS = 4
_MOST_LINES = 200
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")


class FailedStarts:
    """What has been logged about one label's failed starts. Times, ids and addresses do not make a line new."""

    def __init__(self, now: float) -> None:
        self.expires = now + REMINDER_S
        self._detail = ""
        self._outputs: set[int] = set()

    def is_new_death(self, death: Death) -> bool:
        detail = _NUMBER.sub("", death.detail)
        if detail == self._detail:
            return False
        self._detail, self._outputs = detail, set()
        return True

    def is_new_output(self, text: str) -> bool:
        fingerprint = hash(_NUMBER.sub("", text))
        if fingerprint in self._outputs or len(self._outputs) >= _MOST_OUTPUTS:
            return False
        self._outputs.add(fingerprint)
        return True


class StartOutput:
    """What one process prints. On a retry, that of its start is held until it is known whether it says anything new."""

    def __init__(self, show: Callable[[str], None], *, is_retry: bool) -> None:
        self._show = show
        self._holds = is_retry
        self._lines: deque[str] | None = deque(maxlen=_MOST_LINES)

    def add(self, line: str) -> None:
        if self._lines is not None:
            self._lines.append(line)
        if not self._holds:
            self._show(line)

    def end(self, failures: FailedStarts | None) -> None:
        """The start is over: the process is ready, or it is gone and `failures` has its death."""
        if self._lines is None:
            return
        is_new = failures is None or failures.is_new_output("\n".join(self._lines))
        for line in self._lines if self._holds and is_new else ():
            self._show(line)
        self._lines, self._holds = None, False
