"""The Servable of one version of an ensemble: its members, its state, and the requests that it admits."""

import asyncio
from collections import deque
from functools import partial

from edge._native.account import Account
from edge._native.batcher import Job
from edge.core.ensemble import Step
from edge.core.errors import EdgeError, LoadError, Unavailable, quoted
from edge.core.inference import ModelFacts
from edge.core.spec import ModelSpec
from edge.host.logs import log
from edge.serving.ensemble.flow import Flows, Gate
from edge.serving.ensemble.wiring import Member, Wiring
from edge.serving.outcomes import Counters
from edge.serving.pool import cannot_load
from edge.serving.router import Router
from edge.serving.servable import ModelSnapshot, ModelState, Servable
from edge.wire.validate import check_request

_NOT_AVAILABLE = "contains models that are not available"


class Ensemble:
    """Finds its members by name for each call, so they can be reloaded, and checks them whenever routes change."""

    def __init__(self, spec: ModelSpec, counters: Counters, router: Router, account: Account) -> None:
        assert spec.ensemble is not None
        self.spec = spec
        self.counters = counters
        self._steps, most = spec.ensemble.steps, spec.ensemble.max_open_calls
        self._router = router
        self._gates = [Gate(most) for _ in self._steps] if most else []
        self._flows = Flows(spec.name, router, counters, account, self._gates, bool(spec.declared_batch_size))
        self._flows.on_step_of_sequence = self._next_of_sequence
        for warning in spec.warnings:
            log.warning("%s/%s: %s", spec.name, spec.version, warning)
        #: Without either, a member has yet to load.
        self._wiring: Wiring | None = None
        self._problem = ""
        self._checked_generation = -1
        self._last_facts: ModelFacts | None = None
        #: Admitted, but waiting for the members' first load or for an earlier request of their sequence.
        self._waiting: dict[Job, asyncio.Future[None] | None] = {}
        #: For each sequence with an open request: those behind it.
        self._sequences: dict[int | str, deque[Job]] = {}

    @property
    def facts(self) -> ModelFacts | None:
        self._check()
        return self._last_facts

    def admit(self, job: Job) -> None:
        job.owner, job.version, job.facts = self, self.spec.version, self.facts
        if self._problem:
            raise Unavailable(cannot_load(self.spec, self._problem))
        # A member's queue bounds the requests that have reached it.
        held = len(self._waiting) + (len(self._flows.open) if self._gates else 0)
        if held >= self.spec.settings.job_queue_size:
            raise Unavailable(f"Exceeds maximum queue size: {held} requests wait for '{self.spec.name}'")
        sequence = job.request.sequence
        if sequence is None:
            self._start(job)
        elif sequence.id in self._sequences:
            # Two requests that were both under way could reach a member that has state in either order.
            self._waiting[job] = None
            self._sequences[sequence.id].append(job)
        else:
            self._sequences[sequence.id] = deque()
            self._resume(job)

    def cancel(self, job: Job, error: EdgeError) -> None:
        if job in self._waiting:
            if loading := self._waiting.pop(job):
                loading.cancel()
            elif job.request.sequence and job in (behind := self._sequences[job.request.sequence.id]):
                behind.remove(job)
        self._flows.fail(job, error)

    def withdraw(self, job: Job) -> bool:
        return job in self._flows.open and self._flows.open[job].withdraw()

    def status(self) -> ModelSnapshot:
        facts = self.facts
        state, reason = self._state()
        return ModelSnapshot(
            spec=self.spec,
            facts=facts,
            state=state,
            reason=reason,
            load_error=reason.removeprefix("cannot load: ") if state == "failed" else "",
            load_s=0.0,
            workers=[],
            leaving=[],
            # Its members answer for their own workers.
            active_workers=0 if self._problem else self.spec.settings.min_workers,
            queued_requests=len(self._waiting),
            last_restart="",
            unproved_reason="",
            counters=self.counters,
        )

    async def loaded(self, workers: int) -> None:
        while self._check() is None:
            if self._problem:
                raise LoadError(self._problem)
            step, member = next((step, each) for step in self._steps if (each := self._member(step)).facts is None)
            generation = self._router.generation
            try:
                await member.loaded(1)
            except EdgeError as error:
                # If it has been replaced meanwhile, its successor is waited for.
                if generation == self._router.generation:
                    raise LoadError(self._unavailable(step, f"cannot load: {error}")) from None

    async def close(self, reason: str, at_once: bool) -> None:
        while (self._flows.open or self._waiting) and not at_once:
            await asyncio.sleep(0.01)
        for job in [*self._waiting, *self._flows.open]:
            self.cancel(job, Unavailable(reason))

    def _start(self, job: Job) -> None:
        """Raises EdgeError."""
        if (wiring := self._check()) is None:
            timeout_s = self.spec.settings.queue_timeout_ms / 1000 or None
            loading = self._waiting[job] = asyncio.ensure_future(asyncio.wait_for(self.loaded(1), timeout_s))
            loading.add_done_callback(partial(self._on_loaded, job))
            return
        job.facts, request = wiring.facts, job.request
        inputs = check_request(request, wiring.facts.signature)
        self._flows.start(job, inputs, wiring.plan(request.outputs))

    def _on_loaded(self, job: Job, loading: "asyncio.Future[None]") -> None:
        error = None if loading.cancelled() else loading.exception()
        if error is not None:
            problem = cannot_load(self.spec, error) if isinstance(error, LoadError) else ""
            self.cancel(job, Unavailable(problem or f"model '{self.spec.name}' is still loading"))
        self._resume(job)

    def _resume(self, job: Job) -> None:
        """Starts a job whose turn it is, or passes its sequence's turn on if it has ended."""
        self._waiting.pop(job, None)
        try:
            if not job.done:
                self._start(job)
                return
        except EdgeError as error:
            self.cancel(job, error)
        self._next_of_sequence(job)

    def _next_of_sequence(self, ended: Job) -> None:
        if (sequence := ended.request.sequence) is None:
            return
        if behind := self._sequences[sequence.id]:
            asyncio.get_running_loop().call_soon(self._resume, behind.popleft())
        else:
            del self._sequences[sequence.id]

    def _check(self) -> Wiring | None:
        if self._checked_generation != self._router.generation:
            self._wiring, self._problem = None, ""
            try:
                self._refuse_circle([self.spec.name], self._steps, set())
                members = [self._member(step) for step in self._steps]
                loaded: list[Member] = [(each.spec, facts) for each in members if (facts := each.facts)]
                if len(loaded) < len(members):
                    return None
                self._wiring = Wiring(self.spec, loaded)
                self._last_facts = self._wiring.facts
            except LoadError as error:
                self._problem = str(error)
            self._checked_generation = self._router.generation
        return self._wiring

    def _member(self, step: Step) -> Servable:
        try:
            return self._router.find(step.model, step.version)
        except EdgeError:
            depends = f"ensemble '{self.spec.name}' {_NOT_AVAILABLE}: it depends on {quoted(step.model)}"
            if self._router.versions(step.model):
                raise LoadError(f"{depends} whose required version {step.version} is not loaded") from None
            why = self._router.unreadable.get(step.model)
            raise LoadError(f"{depends} which has no loaded version" + (f": {why}" if why else "")) from None

    def _refuse_circle(self, path: list[str], steps: tuple[Step, ...], cleared: set[str]) -> None:
        for name in dict.fromkeys(step.model for step in steps):
            if name in path:
                raise LoadError(f"circular dependency between ensembles: {' -> '.join([*path, name])}")
            if name not in cleared:
                for member in self._router.versions(name).values():
                    if member.spec.ensemble:
                        self._refuse_circle([*path, name], member.spec.ensemble.steps, cleared)
                cleared.add(name)

    def _state(self) -> tuple[ModelState, str]:
        if self._problem:
            return "failed", f"cannot load: {self._problem}"
        members = [(step, self._member(step).status()) for step in self._steps]
        for state in ("failed", "recovering", "loading"):
            for step, member in members:
                if member.state == state and member.reason:
                    return member.state, "cannot load: " * (state == "failed") + self._unavailable(step, member.reason)
        return "ready" if all(member.state == "ready" for _, member in members) else "on_demand", ""

    def _unavailable(self, step: Step, why: str) -> str:
        return f"ensemble '{self.spec.name}' {_NOT_AVAILABLE}: {quoted(step.model)}: {why}"
