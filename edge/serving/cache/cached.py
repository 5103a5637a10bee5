"""The Servable that answers a repeated request from the cache, and runs identical ones that overlap only once."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic

from edge._native.batcher import Job
from edge.core.errors import Cancelled, EdgeError, Unavailable
from edge.core.inference import ModelFacts
from edge.serving.cache.store import Key, Store, digest, input_bytes
from edge.serving.router import Router
from edge.serving.servable import Servable
from edge.serving.tasks import facts_for
from edge.serving.wrapper import Wrapper

#: Larger inputs are hashed on a thread.
_HASHED_ON_LOOP_BYTES = 64 * 1024


class ResponseCache:
    """What the cached models share."""

    def __init__(self, limit_bytes: int) -> None:
        self.store = Store(limit_bytes)
        self.thread = ThreadPoolExecutor(1, "cache")
        #: Requests that are with the thread, and so in no model's queue.
        self.hashing: dict[Job, asyncio.Future[bytes]] = {}

    def wrap(self, servable: Servable, router: Router) -> Servable:
        return Cached(servable, router, self)


class _Flight:
    """Identical requests that wait for one run. They have one priority and timeout, so none is held back by it."""

    def __init__(self, hashed: bytes, key: Key, urgency: tuple[int, float], facts: ModelFacts) -> None:
        self.hashed, self.key, self.urgency, self.facts = hashed, key, urgency, facts
        #: Oldest first, each with the time that its lookup took.
        self.waiters: dict[Job, float] = {}
        self.part: Job | None = None
        self.is_starting = False


class Cached(Wrapper):
    """Its entries are its own, so a reload, which makes another, starts afresh. Those left behind age out."""

    def __init__(self, inner: Servable, router: Router, cache: ResponseCache) -> None:
        super().__init__(inner, router.outcomes)
        self._router, self._cache = router, cache
        self._owner = object()
        self._may_call_others = inner.spec.backend != "onnxruntime"
        self._flights: dict[Key, dict[tuple[int, float], _Flight]] = {}
        #: Every job that it owns, with its flight once it has been hashed.
        self._held: dict[Job, _Flight | None] = {}

    def admit(self, job: Job) -> None:
        request, facts = job.request, self.facts
        if facts is None or facts.traits.is_decoupled or request.sequence is not None:
            self.inner.admit(job)
        elif input_bytes(request) <= _HASHED_ON_LOOP_BYTES:
            self._look_up(job, digest(request))
        elif self._is_full():
            self.inner.admit(job)
        else:
            job.owner, job.version, job.facts, self._held[job] = self, self.spec.version, facts, None
            hashing = self._cache.hashing[job] = asyncio.wrap_future(self._cache.thread.submit(digest, request))
            hashing.add_done_callback(partial(self._on_hashed, job))

    def cancel(self, job: Job, error: EdgeError) -> None:
        if job.owner is not self:
            self.inner.cancel(job, error)
            return
        if hashing := self._cache.hashing.pop(job, None):
            hashing.cancel()
        if flight := self._held.pop(job, None):
            del flight.waiters[job]
            if not flight.waiters and flight.part:
                self._end(flight)
        self.outcomes.fail(job, error, self.counters)

    def withdraw(self, job: Job) -> bool:
        flight = self._held.get(job)
        if not (flight and len(flight.waiters) == 1 and flight.part and flight.part.owner.withdraw(flight.part)):
            return False
        self._end(flight)
        job.done, job.on_done = True, None
        return True

    async def close(self, reason: str, at_once: bool) -> None:
        while self._held and not at_once:
            await asyncio.sleep(0.01)
        for job in list(self._held):
            self.cancel(job, Unavailable(reason))
        await self.inner.close(reason, at_once)

    def _is_full(self) -> bool:
        """Further requests then go to the model, whose queue decides who is refused."""
        return len(self._held) - len(self._flights) >= self.spec.settings.job_queue_size

    def _key(self, facts: ModelFacts, hashed: bytes) -> Key:
        # Python code calls models that no signature names, so for it and for pipelines any change of route counts.
        return self._owner, (facts.content_hash, self._may_call_others and self._router.generation, hashed)

    def _on_hashed(self, job: Job, hashing: "asyncio.Future[bytes]") -> None:
        if self._cache.hashing.pop(job, None):
            del self._held[job]
            try:
                self._look_up(job, hashing.result())
            except EdgeError as error:
                self.cancel(job, error)

    def _look_up(self, job: Job, hashed: bytes) -> None:
        """Raises EdgeError."""
        request, facts = job.request, self.facts
        assert facts is not None
        job.owner, job.version, job.facts = self, self.spec.version, facts_for(request, facts)
        key = self._key(facts, hashed)
        if (outputs := self._cache.store.get(key)) is not None:
            self._count(job, monotonic() - job.arrived, is_hit=True)
            self.outcomes.succeed(job, outputs, self.counters)
            return
        urgency = (request.priority, request.timeout_s)
        flight = self._flights.get(key, {}).get(urgency)
        if flight and (self._is_full() or _works_for(job, flight.part)):
            self.inner.admit(job)
            return
        if flight is None:
            flight = self._flights.setdefault(key, {})[urgency] = _Flight(hashed, key, urgency, facts)
        flight.waiters[job], self._held[job] = monotonic() - job.arrived, flight
        if flight.part is None and not flight.is_starting:
            self._start(flight)

    def _start(self, flight: _Flight) -> None:
        """Asks the model for the oldest waiter, and for the next as long as each is refused."""
        flight.is_starting = True
        while flight.waiters and flight.part is None:
            job = next(iter(flight.waiters))
            part = self.pass_on(job, job.request, partial(self._on_done, flight))
            flight.part = None if part.done else part
        flight.is_starting = False
        if not flight.waiters:
            self._end(flight)

    def _end(self, flight: _Flight) -> dict[Job, float]:
        """Forgets the flight and stops its run. Returns its waiters, for the caller to end."""
        if (flights := self._flights.get(flight.key, {})).get(flight.urgency) is flight:
            del flights[flight.urgency]
            if not flights:
                del self._flights[flight.key]
        waiters, part, flight.waiters, flight.part = flight.waiters, flight.part, {}, None
        for job in waiters:
            del self._held[job]
        if part and not part.done:
            part.on_done = None
            part.owner.cancel(part, Cancelled("nobody waits for it"))
        return waiters

    def _on_done(self, flight: _Flight, part: Job) -> None:
        flight.part, error = None, part.error
        if isinstance(error, Unavailable):
            # A full queue or a timeout says nothing about the others, who each get a try of their own.
            was_starting, flight.is_starting = flight.is_starting, True
            if part.parent in flight.waiters:
                assert part.parent is not None
                del flight.waiters[part.parent], self._held[part.parent]
                self.end_like(part.parent, part)
            if not was_starting:
                self._start(flight)
            return
        waiters, started = self._end(flight), monotonic()
        if error is None and self.facts is flight.facts and self._key(flight.facts, flight.hashed) == flight.key:
            self._cache.store.put(flight.key, part.outputs)
            for other in list(self._flights.get(flight.key, {}).values()):
                waiters |= self._end(other)
        storing_s = monotonic() - started
        for index, (job, lookup_s) in enumerate(waiters.items()):
            job.facts = part.facts
            if error is not None:
                self.end_like(job, part)
            elif index:
                job.queue_s = started - job.arrived - lookup_s
                self._count(job, lookup_s, is_hit=True)
                self.outcomes.succeed(job, list(part.outputs), self.counters)
            else:
                self._count(job, lookup_s + storing_s, is_hit=False)
                self.end_like(job, part)

    def _count(self, job: Job, seconds: float, *, is_hit: bool) -> None:
        counters = self.counters
        if job.is_counted and is_hit:
            counters.cache_hits += 1
            counters.cache_hit_s += seconds
        elif job.is_counted:
            counters.cache_misses += 1
            counters.cache_miss_s += seconds


def _works_for(job: Job, part: Job | None) -> bool:
    """Whether the part is waiting for this very job, as when a model calls itself."""
    above = job.parent
    while above is not None and above is not part:
        above = above.parent
    return above is not None
