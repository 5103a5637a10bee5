"""Sends copies of answered requests to another version, and keeps the score of how its answers compare."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from edge._native.account import Account, Charge
from edge._native.batcher import Job
from edge.core.errors import Cancelled, quoted
from edge.core.inference import BACKGROUND
from edge.core.tensors import Tensor
from edge.core.texts import EMBEDDER
from edge.core.traffic import Traffic
from edge.host.logs import log
from edge.serving.outcomes import LATENCY_BOUNDS_S
from edge.serving.router import Router
from edge.serving.servable import Servable

if TYPE_CHECKING:
    from edge.serving.traffic.compare import Difference

_MOST_OPEN = 32
#: What the arrays of a comparison take, for each byte of an output: several of FP64, even for FP16.
_COMPARING_FACTOR = 24
#: A copy takes at most this part of the memory that is free, so that it never gets a caller refused.
_FREE_SHARE = 0.1


class Latency:
    """Of one side, over the requests that both answered."""

    def __init__(self) -> None:
        self.total_s = 0.0
        #: In each bucket of LATENCY_BOUNDS_S, and then above.
        self.counts = [0] * (len(LATENCY_BOUNDS_S) + 1)

    def add(self, seconds: float) -> None:
        self.total_s += seconds
        self.counts[bisect_left(LATENCY_BOUNDS_S, seconds)] += 1


class _Copy(Struct, eq=False):
    """What the caller got, kept until the shadow's answer has been compared with it."""

    outputs: list[Tensor]
    latency_s: float
    charge: Charge
    job: Job | None = None


class Shadow:
    """One version on trial. A request is copied once its caller has been answered, and only if there is room."""

    def __init__(
        self,
        servable: Servable,
        traffic: Traffic,
        router: Router,
        account: Account,
        displaces_none: Callable[[Servable], bool],
    ) -> None:
        self.servable = servable
        self.rules = (traffic.tolerance, traffic.ignore_top_class)
        #: `differing` is among those `compared`, and `changed_top_class` and `not_finite` among those.
        self.compared = self.differing = self.changed_top_class = self.not_finite = 0
        #: Copies that the shadow failed, requests that failed live and so were not copied, and those left out.
        self.failed = self.live_failed = self.dropped = 0
        self.largest_error = 0.0
        #: It holds no value from a request or an answer, because other callers can read it.
        self.last_problem = ""
        self.live_latency, self.latency = Latency(), Latency()
        self.open: set[_Copy] = set()
        self._router, self._account, self._displaces_none = router, account, displaces_none
        self._most_open = min(_MOST_OPEN, servable.spec.settings.job_queue_size)

    def follow(self, on_done: Callable[[Job], None] | None, live: Job) -> None:
        """Stands in for a live job's `on_done`."""
        outputs, error = live.outputs, live.error
        if on_done is not None:
            on_done(live)
        if error is not None:
            self.live_failed += 1
        elif len(self.open) >= self._most_open or not self._send(live, outputs):
            self.dropped += 1

    def stop(self) -> None:
        self._most_open = 0
        for copy in self.open:
            if copy.job:
                self._router.cancel(copy.job)
        self.open.clear()

    def _send(self, live: Job, outputs: list[Tensor]) -> bool:
        request, spec = live.request, self.servable.spec
        if asked := {output.name for output in request.outputs}:
            outputs = [tensor for tensor in outputs if tensor.name in asked]
        size_bytes = _size_bytes(request.inputs) + _COMPARING_FACTOR * _size_bytes(outputs)
        is_streamed = live.facts is not None and live.facts.traits.is_decoupled
        if is_streamed or not self._router.accepting or size_bytes > _FREE_SHARE * self._account.free_bytes():
            return False
        if not self._displaces_none(self.servable):
            return False
        copy = _Copy(outputs, live.answered - live.arrived, Charge(self._account))
        copy.charge.set(size_bytes)
        self.open.add(copy)
        request = structs.replace(request, version=spec.version, priority=BACKGROUND, timeout_s=0.0)
        # Its parent is a stand-in, so that neither observers nor whoever the live job worked for hear of it.
        job = self._router.submit_for(Job(request, None, monotonic()), request, partial(self._on_answer, copy))
        copy.job = job if job.on_done else None
        return True

    def _on_answer(self, copy: _Copy, job: Job) -> None:
        copy.job = None
        if job.error is None:
            work = partial(_compare, copy.outputs, job.outputs, self.rules[0])
            compared = asyncio.get_running_loop().run_in_executor(_thread(), work)
            compared.add_done_callback(partial(self._on_compared, copy, job.answered - job.arrived))
            return
        self.open.discard(copy)
        if not isinstance(job.error, Cancelled):
            self.failed += 1
            self._note(f"a copy failed with {job.error.status}", f"a copy failed: {job.error}", self.failed)

    def _on_compared(self, copy: _Copy, latency_s: float, compared: "asyncio.Future[Difference]") -> None:
        self.open.discard(copy)
        difference = compared.result()
        changed = difference.changed_top_class and not self.rules[1] and self.servable.spec.task != EMBEDDER
        self.compared += 1
        self.changed_top_class += changed
        self.not_finite += difference.lost_a_number
        self.largest_error = max(self.largest_error, difference.largest_error)
        self.live_latency.add(copy.latency_s)
        self.latency.add(latency_s)
        if difference.problem or changed:
            self.differing += 1
            problem = f"output {quoted(difference.output)} differs" if difference.problem else "the top class changed"
            problem = "an answer has NaN or infinity in place of a number" if difference.lost_a_number else problem
            self._note(problem, difference.problem or problem, self.differing)

    def _note(self, problem: str, detail: str, count: int) -> None:
        self.last_problem = problem
        if count <= 3:
            log.warning("%s/%s, as the shadow: %.500s", self.servable.spec.name, self.servable.spec.version, detail)


@cache
def _thread() -> ThreadPoolExecutor:
    # It keeps the loop's priority: on a busy core, a nicer thread would be put aside while it holds the GIL.
    return ThreadPoolExecutor(1, "shadow")


def _compare(live: list[Tensor], answered: list[Tensor], tolerance: float) -> "Difference":
    # Here, so that it is not the loop that imports numpy.
    from edge.serving.traffic.compare import compare

    return compare(live, answered, tolerance)


def _size_bytes(tensors: list[Tensor]) -> int:
    return sum([len(tensor.data) for tensor in tensors])
