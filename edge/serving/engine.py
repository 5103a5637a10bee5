"""The serving core: routes a name and version to a deployment, and swaps deployments without dropping a request."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from time import monotonic
from typing import TypeVar

from msgspec import structs

from edge._native.batcher import Budget, Job
from edge._native.counters import Counters
from edge.core.errors import (
    Cancelled,
    EdgeError,
    InternalError,
    LoadError,
    ModelNotFound,
    Unavailable,
    VersionNotFound,
    quoted,
)
from edge.core.inference import InferRequest, ModelFacts
from edge.core.spec import ModelSpec
from edge.serving.deployment import Deployment, Surroundings
from edge.serving.outcomes import Outcomes
from edge.serving.pool import Machine
from edge.serving.scaling import Scaler

_Reply = TypeVar("_Reply")
_REVIEW_EVERY_S = 0.25
_SHUTTING_DOWN = "Server exiting: it is shutting down"


class Engine:
    """Calls that change one model must not overlap; the catalog sees to that."""

    def __init__(self, machine: Machine, max_queued_requests: int, max_queued_bytes: int, max_loaded: int) -> None:
        #: By name, then by version. The empty version is the default one again.
        self._routes: dict[str, dict[str, Deployment]] = {}
        #: Models that should be served but whose files cannot even be read, with the reason. They count against
        #: health, and their requests get 503. An entry means nothing while the model has a deployment.
        self.unreadable: dict[str, str] = {}
        #: Shutdown's two steps: first not ready, then no new requests.
        self.stopping = False
        self._accepting = True
        self.outcomes = Outcomes()
        self.machine = machine
        self._scaler = Scaler(max_loaded)
        budget = Budget(max_queued_requests, max_queued_bytes)
        self._surroundings = Surroundings(machine, self.outcomes, budget, max_queued_bytes // 2, self._scaler.demand)
        #: Routed or not: those that are loading and draining too.
        self._alive: set[Deployment] = set()
        self._draining: set[asyncio.Task[None]] = set()
        self._review()

    def submit(self, request: InferRequest, on_done: Callable[[Job], None]) -> Job:
        """Calls `on_done` once with the outcome, perhaps before returning, unless the job is cancelled first."""
        job = Job(request, on_done, monotonic())
        try:
            if not self._accepting:
                raise Unavailable(_SHUTTING_DOWN)
            self.find(request.model, request.version).admit(job)
        except EdgeError as error:
            self._end_unadmitted(job, error)
        return job

    def gains_from_company(self, request: InferRequest) -> bool:
        """Whether, submitted now, it would run at once and alone, on a trip that costs more than its run."""
        try:
            return self.find(request.model, request.version).is_quick_and_free
        except EdgeError:
            return False

    def cancel(self, job: Job) -> None:
        """The caller has left. A job that is still queued costs no compute."""
        job.on_done = None
        if job.owner is not None:
            job.owner.fail(job, Cancelled("the caller left"))

    def refuse(self, request: InferRequest, error: EdgeError) -> None:
        """Records an inference call that failed before `submit`, so that counters and observers see it too."""
        self._end_unadmitted(Job(request, None, monotonic()), error)

    async def infer(self, request: InferRequest, make_reply: Callable[[Job], Awaitable[_Reply]]) -> _Reply:
        """`submit` for coroutines: raises the outcome's error, and cancels the job when it is cancelled itself.

        What `make_reply` raises is recorded as the outcome.
        """
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def on_done(job: Job) -> None:
            if job.error is None:
                self.outcomes.hold(job)
            if not ended.done():
                ended.set_result(None)

        job = self.submit(request, on_done)
        failure: EdgeError | None = None
        try:
            await ended
            if job.error:
                raise job.error
            return await make_reply(job)
        except asyncio.CancelledError:
            self.cancel(job)
            failure = Cancelled("the caller left")
            raise
        except Exception as error:
            failure = error if isinstance(error, EdgeError) else InternalError()
            raise
        finally:
            if job.is_held:
                self.outcomes.release(job, failure)

    def find(self, name: str, version: str = "") -> Deployment:
        try:
            return self._routes[name][version]
        except KeyError:
            pass
        if name in self._routes:
            served = ", ".join(self.versions(name))
            shown = quoted(version).replace("'", "")
            raise VersionNotFound(
                f"Request for unknown model: '{name}' version {shown} is not found (served: {served})"
            )
        if name in self.unreadable:
            raise Unavailable(f"model '{name}' cannot load: {self.unreadable[name]}")
        raise ModelNotFound(f"Request for unknown model: {quoted(name)} is not found")

    async def describe(self, name: str, version: str = "") -> tuple[Deployment, ModelFacts]:
        """Waits for a model's first load, and starts it for one that loads on demand. Raises EdgeError."""
        while (deployment := self.find(name, version)).facts is None:
            if not deployment.pool.workers:
                self._scaler.demand(deployment)
            try:
                async with asyncio.timeout(deployment.spec.settings.client_timeout_ms / 1000 or None):
                    await deployment.loaded(1)
            except TimeoutError:
                raise Unavailable(f"model '{name}' is still loading") from None
            except LoadError:
                if not deployment.closed:
                    raise deployment.down_error() from None
                if not self._accepting:
                    raise Unavailable(_SHUTTING_DOWN) from None
        return deployment, deployment.facts

    def names(self) -> list[str]:
        return sorted(self._routes)

    def versions(self, name: str) -> dict[str, Deployment]:
        return {version: deployment for version, deployment in self._routes.get(name, {}).items() if version}

    def deployments(self) -> Iterator[Deployment]:
        for name in self.names():
            yield from self.versions(name).values()

    def start(self, name: str, specs: Sequence[ModelSpec], default: str = "") -> None:
        """Serves these versions of a model from now on: requests wait for the load, which is retried for ever."""
        self._switch(name, [self._prepare(spec) for spec in specs], default)

    async def deploy(
        self,
        name: str,
        specs: Sequence[ModelSpec],
        default: str = "",
        *,
        retry_failed: bool = True,
        commit: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Makes these the model's only versions (none unloads it), with the last as default unless one is named.

        Changed versions, and with `retry_failed` those that cannot load, are loaded beside the old ones. Once all have,
        `commit` runs and traffic switches; after an error, nothing has changed. The old ones then answer what they hold
        and exit, which `drained` waits for.
        """
        if not self._accepting:
            raise Unavailable(_SHUTTING_DOWN)
        current = self.versions(name)
        chosen: list[Deployment] = []
        fresh: list[Deployment] = []
        try:
            for spec in specs:
                deployment = current.get(spec.version)
                if (
                    deployment is None
                    or not _differs_only_in_workers(deployment.spec, spec)
                    or (retry_failed and deployment.pool.load_error)
                ):
                    fresh.append(deployment := self._prepare(spec))
                chosen.append(deployment)
            for deployment in fresh:
                # An on-demand version is proved too, or a bad file could replace a good one.
                if deployment.on_demand:
                    self._scaler.demand(deployment)
                await deployment.loaded(deployment.spec.settings.min_workers)
            if commit:
                await commit()
        except BaseException:
            for deployment in fresh:
                self._retire(deployment)
            raise
        for deployment, spec in zip(chosen, specs, strict=True):
            deployment.spec = deployment.pool.spec = spec
            count = max(spec.settings.min_workers, min(len(deployment.pool.workers), spec.settings.worker_limit))
            deployment.pool.resize(count)
        self._switch(name, chosen, default)

    async def drained(self) -> None:
        """Waits until the deployments that have been replaced or unloaded so far have no process left."""
        if self._draining:
            await asyncio.wait(self._draining)

    async def close(self, deadline: float) -> None:
        """Refuses new requests, answers those accepted until the deadline, and ends every worker."""
        self.stopping, self._accepting = True, False
        while monotonic() < deadline and (self.outcomes.held or any(each.has_work for each in self._alive)):
            await asyncio.sleep(0.01)
        await asyncio.gather(*(each.close(_SHUTTING_DOWN, kill=True) for each in self._alive))

    def _prepare(self, spec: ModelSpec) -> Deployment:
        replaced = self.versions(spec.name).get(spec.version)
        deployment = Deployment(spec, replaced.counters if replaced else Counters(), self._surroundings)
        self._alive.add(deployment)
        try:
            deployment.pool.resize(spec.settings.min_workers)
        except Unavailable as error:
            self._retire(deployment)
            raise LoadError(str(error)) from None
        return deployment

    def _switch(self, name: str, chosen: list[Deployment], default: str) -> None:
        for deployment in self.versions(name).values():
            if deployment not in chosen:
                self._retire(deployment)
        self.unreadable.pop(name, None)
        self._routes.pop(name, None)
        if chosen:
            routes = {deployment.spec.version: deployment for deployment in chosen}
            self._routes[name] = routes | {"": routes.get(default, chosen[-1])}

    def _retire(self, deployment: Deployment) -> None:
        task = asyncio.create_task(deployment.drain())
        self._draining.add(task)
        task.add_done_callback(self._draining.discard)
        task.add_done_callback(lambda _: self._alive.discard(deployment))

    def _end_unadmitted(self, job: Job, error: EdgeError) -> None:
        if deployment := self._routes.get(job.request.model, {}).get(job.request.version):
            job.version, job.facts = deployment.spec.version, deployment.facts
            deployment.fail(job, error)
        else:
            job.error = error
            self.outcomes.record_failure(job, None)
            self.outcomes.deliver((job,))

    def _review(self) -> None:
        asyncio.get_running_loop().call_later(_REVIEW_EVERY_S, self._review)
        now, deployments = monotonic(), list(self.deployments())
        for deployment in deployments:
            if deployment.culprits.known:
                deployment.culprits.forget_until(now)
        if self._accepting:
            self._scaler.review(deployments, now)


def _differs_only_in_workers(old: ModelSpec, new: ModelSpec) -> bool:
    settings = structs.replace(old.settings, min_workers=new.settings.min_workers, max_workers=new.settings.max_workers)
    return structs.replace(old, settings=settings) == new
