"""The serving core: deploys models behind the router, and swaps them without dropping a request."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from edge._native.batcher import Budget
from edge.core.errors import EdgeError, LoadError, Unavailable
from edge.core.inference import InferRequest, ModelFacts
from edge.core.spec import ModelSpec
from edge.core.texts import TEXT_TASKS
from edge.core.traffic import Traffic
from edge.host.logs import log
from edge.host.proc import OwnMemory
from edge.serving.deployment import Deployment
from edge.serving.ensemble.ensemble import Ensemble
from edge.serving.outcomes import Counters
from edge.serving.pool import cannot_load
from edge.serving.residency import Residency
from edge.serving.resources import Machine, SharedResources
from edge.serving.router import SHUTTING_DOWN, Router
from edge.serving.servable import Servable
from edge.serving.texts import TextSplitter
from edge.serving.traffic.control import TrafficControl
from edge.serving.worker import Worker

if TYPE_CHECKING:
    from edge.serving.cache.cached import ResponseCache
    from edge.serving.sequences.directory import Directory

_REVIEW_EVERY_S = 0.25


class _Version(Struct, frozen=True, eq=False):
    #: What is routed to: the deployment or ensemble, or what wraps that.
    servable: Servable
    #: None for an ensemble, and one for each worker where a sequence must stay with its own.
    deployments: tuple[Deployment, ...]


class Engine(Router):
    """The router, and the deployments behind it. Calls that change one model must not overlap."""

    def __init__(self, machine: Machine, max_queued_requests: int, max_queued_bytes: int, max_loaded: int) -> None:
        super().__init__()
        self.machine = machine
        #: Shutdown's first step: not ready, but still `accepting`.
        self.stopping = False
        #: None until a model has sequences.
        self.sequences: Directory | None = None
        #: Set before any model is deployed, if there is to be one.
        self.cache: ResponseCache | None = None
        self._residency = Residency(max_loaded, machine.memory.loads, self._make_room_soon)
        self.traffic = TrafficControl(self, machine.memory.account, self._displaces_none)
        self._own_memory = OwnMemory()
        self._room_timer: asyncio.TimerHandle | None = None
        budget = Budget(max_queued_requests, max_queued_bytes)
        self._shared = SharedResources(machine, self.outcomes, self, self._residency, budget, max_queued_bytes // 2)
        #: Those that are routed to, by name and then by version.
        self._served: dict[str, dict[str, _Version]] = {}
        #: Routed to or not: those that are loading and draining too.
        self._alive: set[Servable] = set()
        #: Each closes a deployment of this name.
        self._draining: dict[asyncio.Future[None], str] = {}
        self._review()

    async def describe(self, name: str, version: str = "", chosen: str = "") -> tuple[Servable, ModelFacts]:
        """Waits for a model's first load, and starts it for one that loads on demand. Raises EdgeError.

        With no version, it is the one `chosen` for as long as that is served, and else the default.
        """

        def find() -> Servable:
            return (None if version else self.versions(name).get(chosen)) or self.find(name, version)

        while (servable := find()).facts is None:
            try:
                async with asyncio.timeout(servable.spec.settings.queue_timeout_ms / 1000 or None):
                    await servable.loaded(1)
            except TimeoutError:
                raise Unavailable(f"model '{name}' is still loading") from None
            except LoadError as error:
                if not self.accepting:
                    raise Unavailable(SHUTTING_DOWN) from None
                # If it has been replaced meanwhile, its successor is waited for.
                if servable is find():
                    raise Unavailable(cannot_load(servable.spec, error)) from None
        return servable, servable.facts

    def start(self, name: str, specs: Sequence[ModelSpec], default: str = "", traffic: Traffic | None = None) -> None:
        """Serves these versions of a model from now on: requests wait for the load, which is retried for ever."""
        self._switch(name, [self._prepare(name, spec) for spec in specs], default, traffic)

    async def deploy(
        self,
        name: str,
        specs: Sequence[ModelSpec],
        default: str = "",
        traffic: Traffic | None = None,
        *,
        retry_failed: bool = True,
        force: bool = False,
        commit: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Makes these the model's only versions (none unloads it), with the last as default unless one is named.

        Changed versions, with `retry_failed` those that cannot load, and with `force` all, are loaded beside the old
        ones. Once all have, `commit` runs and traffic switches; after an error, nothing has changed. The old ones then
        answer what they hold and exit, which `drained` waits for.
        """
        if not self.accepting:
            raise Unavailable(SHUTTING_DOWN)
        current = self._served.get(name, {})
        chosen: list[_Version] = []
        fresh: list[Servable] = []
        try:
            for spec in specs:
                version = current.get(spec.version)
                if (
                    version is None
                    or force
                    or not _differs_only_in_workers(version.servable.spec, spec)
                    or (retry_failed and version.servable.status().load_error)
                ):
                    version = self._prepare(name, spec)
                    fresh.append(version.servable)
                chosen.append(version)
            # An on-demand version is proved too, or a bad file could replace a good one.
            for servable in fresh:
                try:
                    await servable.loaded(servable.spec.settings.min_workers)
                except LoadError as error:
                    if {*current, *(spec.version for spec in specs)} == {servable.spec.version}:
                        raise
                    raise LoadError(f"version {servable.spec.version}: {error}") from None
            if commit:
                await commit()
        except BaseException:
            for servable in fresh:
                self._retire(name, servable)
            raise
        for version, spec in zip(chosen, specs, strict=True):
            for deployment in () if spec.pins_sequences else version.deployments:
                deployment.spec = deployment.pool.spec = spec
                self._residency.configure(deployment.pool)
        self._switch(name, chosen, default, traffic)

    def shed_spare_workers(self, name: str, version: str) -> None:
        if served := self._served.get(name, {}).get(version):
            for deployment in served.deployments:
                self._residency.shed_spares(deployment.pool)

    def choose_for_step(self, request: InferRequest, routed: Servable | None) -> Servable | None:
        return self.sequences.choose(request, routed) if self.sequences else routed

    def refuse(self, request: InferRequest, error: EdgeError, chosen: str = "") -> None:
        super().refuse(request, error, chosen)
        if self.sequences:
            self.sequences.note_refusal(request, error)

    async def drained(self, name: str) -> None:
        """Waits until the versions of this model that have been replaced or unloaded have no process left."""
        if tasks := [task for task, owner in self._draining.items() if owner == name]:
            await asyncio.wait(tasks)

    async def close(self, deadline: float) -> None:
        """Refuses new requests, answers those accepted until the deadline, and ends every worker."""
        self.stopping, self.accepting = True, False
        self.traffic.stop_shadows()
        while monotonic() < deadline and self._has_work():
            await asyncio.sleep(0.01)
        await asyncio.gather(*(each.close(SHUTTING_DOWN, at_once=True) for each in self._alive))

    def _displaces_none(self, servable: Servable) -> bool:
        """Whether a version that is served can take a request with no other being unloaded for it."""
        deployments = self._served[servable.spec.name][servable.spec.version].deployments
        return all(each.pool.workers or self._residency.has_free_room(each.pool) for each in deployments)

    def _has_work(self) -> bool:
        is_hashing = self.cache is not None and bool(self.cache.hashing)
        return bool(self.outcomes.held) or is_hashing or any(pool.has_work() for pool in self.machine.pools)

    def _prepare(self, name: str, spec: ModelSpec) -> _Version:
        replaced = self._served.get(name, {}).get(spec.version)
        counters = replaced.servable.counters if replaced else Counters()
        if spec.ensemble:
            self._alive.add(servable := self._wrap(name, Ensemble(spec, counters, self, self.machine.memory.account)))
            return _Version(servable, ())
        if spec.pins_sequences:
            from edge.serving.sequences.instances import Instances

            instances = Instances(spec, counters, self._shared)
            servable, deployments = self._wrap(name, instances), instances.deployments
        else:
            deployments = (Deployment(spec, counters, self._shared),)
            servable = self._wrap(name, deployments[0])
        self._alive.add(servable)
        try:
            for deployment in deployments:
                self._residency.configure(deployment.pool)
        except Unavailable as error:
            self._retire(name, servable)
            raise LoadError(str(error)) from None
        return _Version(servable, deployments)

    def _wrap(self, name: str, servable: Servable) -> Servable:
        """Puts in front of it what its spec asks for, innermost first."""
        if servable.spec.settings.moved_axes:
            from edge.serving.batch_axes import BatchAxes

            servable = BatchAxes(servable, self.outcomes, self.machine.memory.account)
        if servable.spec.sequencing:
            from edge.serving.sequences.directory import Directory
            from edge.serving.sequences.sequencer import Sequencer

            self.sequences = self.sequences or Directory(self, self.machine.memory.account)
            servable = Sequencer(servable, self.outcomes, self.sequences.budget)
            self.sequences.add(name, servable)
        if servable.spec.task in TEXT_TASKS:
            servable = TextSplitter(servable, self.outcomes, self.machine.memory.account)
        if servable.spec.settings.response_cache and self.cache:
            servable = self.cache.wrap(servable, self)
        elif servable.spec.settings.response_cache:
            log.warning("%s asks for the response cache, but there is none: set --cache-config", servable.spec.name)
        return servable

    def _switch(self, name: str, chosen: list[_Version], default: str, traffic: Traffic | None) -> None:
        for version in self._served.pop(name, {}).values():
            if version not in chosen:
                self._retire(name, version.servable)
        if versions := {version.servable.spec.version: version for version in chosen}:
            self._served[name] = versions
        elif self.sequences:
            self.sequences.end_all(name)
        self.route(name, {number: version.servable for number, version in versions.items()}, default)
        self.traffic.follow_routes(name, traffic)

    def _retire(self, name: str, servable: Servable) -> None:
        """A version with open sequences is closed after the last of them, and `drained` does not wait for that."""
        if self.sequences:
            self.sequences.retire(name, servable, partial(self._drain, name, servable))
        else:
            self._drain(name, servable)

    def _drain(self, name: str, servable: Servable) -> None:
        task = asyncio.ensure_future(servable.close("the model was unloaded", at_once=False))
        self._draining[task] = name
        task.add_done_callback(self._draining.pop)
        task.add_done_callback(lambda _: self._alive.discard(servable))

    def _review(self) -> None:
        asyncio.get_running_loop().call_later(_REVIEW_EVERY_S, self._review)
        now = monotonic()
        other_bytes = self.machine.supervisor.resident_bytes(except_role=Worker.role)
        # The cache's whole size counts from the start, so filling it takes nothing that was promised to others.
        used_bytes, cache_bytes = (self.cache.store.size_bytes, self.cache.store.limit_bytes) if self.cache else (0, 0)
        self.machine.memory.review(self._own_memory.anonymous_bytes() - used_bytes, other_bytes + cache_bytes, now)
        served = [version for versions in self._served.values() for version in versions.values()]
        deployments = [deployment for version in served for deployment in version.deployments]
        for deployment in deployments:
            deployment.quarantine.forget_until(now)
        if self.accepting:
            self._residency.review([deployment.pool for deployment in deployments], now)

    def _make_room_soon(self, delay_s: float) -> None:
        self._room_timer = self._room_timer or asyncio.get_running_loop().call_later(delay_s, self._make_room)

    def _make_room(self) -> None:
        self._room_timer = None
        self._residency.make_room(monotonic())


def _differs_only_in_workers(old: ModelSpec, new: ModelSpec) -> bool:
    if new.pins_sequences:
        return old == new
    settings = structs.replace(old.settings, min_workers=new.settings.min_workers, max_workers=new.settings.max_workers)
    return structs.replace(old, settings=settings) == new
