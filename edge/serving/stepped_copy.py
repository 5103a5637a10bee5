"""Copies large tensors to and from a slot a few milliseconds at a time, so that the event loop stays quick."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

#: Each is a target and its source.
Copies = list[tuple[memoryview, memoryview]]

# Fresh pages can take ten times as long as those in use, so a turn goes by the clock.
_TURN_S = 0.003
_STEP_BYTES = 256 * 1024


class SteppedCopy:
    """Calls `on_done` once all is copied, perhaps before `start` returns, unless `cancel` comes first."""

    def __init__(self, copies: Copies, on_done: Callable[[], None]) -> None:
        self._left = deque(copies)
        self._on_done: Callable[[], None] | None = on_done

    def start(self) -> None:
        self._copy_until(monotonic() + _TURN_S)
        if self._on_done is not None:
            asyncio.get_running_loop().call_soon(self.start)

    def finish_now(self) -> None:
        self._copy_until(float("inf"))

    def cancel(self) -> None:
        self._left.clear()
        self._on_done = None

    def _copy_until(self, deadline: float) -> None:
        while self._left and monotonic() < deadline:
            target, source = self._left.popleft()
            target[:_STEP_BYTES] = source[:_STEP_BYTES]
            if len(target) > _STEP_BYTES:
                self._left.appendleft((target[_STEP_BYTES:], source[_STEP_BYTES:]))
        if not self._left and (on_done := self._on_done) is not None:
            self._on_done = None
            on_done()
