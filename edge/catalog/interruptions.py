"""Ends the wait for a load that nobody wants any more, because its model is being unloaded or the server stops."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from edge.core.errors import Conflict, Unavailable
from edge.serving.router import SHUTTING_DOWN


class LoadCancelled(Conflict):
    grpc_code = "ABORTED"


class Interruptions:
    """A change is interrupted only where it allows that, so never while it saves or switches."""

    def __init__(self) -> None:
        #: Each with its model's name.
        self._waits: dict[asyncio.Timeout, str] = {}
        self._cancelled_names: list[str] = []
        self._is_closed = False

    @asynccontextmanager
    async def allowed(self, name: str = "") -> AsyncIterator[Callable[[], None]]:
        """A wait in this block may raise LoadCancelled or Unavailable, until the function that it gives is called."""
        is_unwanted = self._is_closed or name in self._cancelled_names
        wait = asyncio.timeout(0 if is_unwanted else None)

        def disallow() -> None:
            del self._waits[wait]
            wait.reschedule(None)

        try:
            async with wait:
                self._waits[wait] = name
                yield disallow
        except TimeoutError:
            if not wait.expired():
                raise
            if self._is_closed:
                raise Unavailable(SHUTTING_DOWN) from None
            raise LoadCancelled(f"the load of '{name}' was cancelled, because the model was unloaded") from None
        finally:
            self._waits.pop(wait, None)

    def interrupt(self, name: str) -> None:
        for wait, owner in self._waits.items():
            if owner == name and not wait.expired():
                wait.reschedule(0)

    @contextmanager
    def cancelling(self, name: str) -> Iterator[None]:
        """Interrupts this model's load, and each one that begins before the block ends."""
        self._cancelled_names.append(name)
        self.interrupt(name)
        try:
            yield
        finally:
            self._cancelled_names.remove(name)

    def close(self) -> None:
        self._is_closed = True
        for name in set(self._waits.values()):
            self.interrupt(name)
