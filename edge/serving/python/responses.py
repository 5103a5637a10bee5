"""A request that a Python worker has in hand, and the bound on a decoupled model's unread responses to it."""

import asyncio
from collections.abc import Callable

from edge._native.account import Account, Charge
from edge._native.batcher import Job
from edge.core.errors import EdgeError
from edge.core.inference import Partial
from edge.core.tensors import Tensor
from edge.ipc.python_messages import RESPONSE_OVERHEAD_BYTES
from edge.serving.python.admission import refusal_to_stream
from edge.serving.python.step_calls import Key

#: A model that asks is held back while this much of what it has sent for one request is unread.
WINDOW_BYTES = 4 << 20


class OpenRequest:
    """It is open from its batch's start until its last response, which a sender can give long after."""

    def __init__(self, job: Job, account: Account, now: float) -> None:
        self.job = job
        self.began = self.heard_at = now
        #: Its caller has seen part of the answer, so it can never be run again.
        self.has_responded = False
        #: Its one response has come, and waits for the end of its batch.
        self.is_answered = False
        self.started: set[Key] = set()
        #: Senders that wait for room. Each is told whether the request is still wanted.
        self.waiting: list[Callable[[bool], None]] = []
        self._unread = Charge(account)
        self._loop = asyncio.get_running_loop()

    def pass_on(self, outputs: list[Tensor], error: EdgeError | None, is_final: bool) -> None:
        """Hands a response to the job's caller. Raises EdgeError if that takes only one, or there is no memory."""
        taker = self.job
        while taker.on_partial is None and not taker.is_counted and taker.parent is not None:
            taker = taker.parent
        if taker.on_partial is None:
            raise refusal_to_stream(self.job.request)
        size_bytes = RESPONSE_OVERHEAD_BYTES + sum(len(tensor.data) for tensor in outputs)
        self._unread.take(self._unread.size_bytes + size_bytes, "its unread responses")
        self.has_responded = True
        taker.on_partial(Partial(outputs, error, is_final, _Lease(self, size_bytes)))

    def wake_senders(self) -> None:
        """Those that wait go on if there is room, or if nobody wants the request any more."""
        if self.waiting and (self.job.done or self._unread.size_bytes < WINDOW_BYTES):
            waiting, self.waiting = self.waiting, []
            for tell in waiting:
                tell(not self.job.done)

    def release(self, size_bytes: int) -> None:
        self._unread.set(self._unread.size_bytes - size_bytes)
        # The garbage collector may call this from anywhere.
        if self.waiting and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.wake_senders)


class _Lease:
    def __init__(self, request: OpenRequest, size_bytes: int) -> None:
        self._request, self._size_bytes = request, size_bytes

    def __del__(self) -> None:
        self._request.release(self._size_bytes)
