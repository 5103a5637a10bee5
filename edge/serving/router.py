"""The way in for every request: finds the Servable of a name and version, and hands it the job. Compiled."""

from collections.abc import Callable, Mapping

from edge._native.batcher import Job
from edge._native.clock import monotonic
from edge.core.errors import Cancelled, EdgeError, ModelNotFound, Unavailable, VersionNotFound, quoted
from edge.core.inference import InferRequest
from edge.serving.outcomes import Outcomes
from edge.serving.servable import Servable, Splitter

SHUTTING_DOWN = "Server exiting: it is shutting down"


class Router:
    """The Servables by name and version. The Engine, which extends it, decides which there are."""

    def __init__(self) -> None:
        self.outcomes = Outcomes()
        #: Models with no route because their files cannot even be read, with the reason. They count against health,
        #: and their requests get 503.
        self.unreadable: dict[str, str] = {}
        #: The same by name and then by version, for models whose other versions are served.
        self.unreadable_versions: dict[str, dict[str, str]] = {}
        self.accepting = True
        #: Goes up with every change of a route or a split.
        self.generation = 0
        #: By name, then by version. The empty version is the default one again.
        self._routes: dict[str, dict[str, Servable]] = {}
        #: By name, for the models whose default version does not simply get all that names none.
        self.splits: Mapping[str, Splitter] = {}

    def submit(
        self, request: InferRequest, on_done: Callable[[Job], None], trace: object = None, chosen: str = ""
    ) -> Job:
        """Calls `on_done` once with the outcome, perhaps before returning, unless the job is cancelled first.

        `chosen` is the version that `choose` gave, for a request that was decoded by its signature.
        """
        job = Job(request, on_done, monotonic())
        job.trace = trace
        servable = self._route(job, request, chosen)
        if self.accepting:
            self._admit(job, servable)
        else:
            self._end_unadmitted(job, servable, Unavailable(SHUTTING_DOWN))
        return job

    def submit_for(self, parent: Job, request: InferRequest, on_done: Callable[[Job], None]) -> Job:
        """As `submit`, for a request that an accepted one makes of another model. Shutdown does not refuse it."""
        job = Job(request, on_done, monotonic())
        job.parent = parent
        # A job that only stands in for another of its model has no trace of its own.
        while not parent.is_counted and parent.parent is not None:
            parent = parent.parent
        if parent.trace is not None:
            job.trace = parent.trace.callee()
        self._admit(job, self._route(job, request, ""))
        return job

    def choose_for_step(self, request: InferRequest, routed: Servable | None) -> Servable | None:
        """The version that holds this request's sequence, if one does, or else the one that it was routed to."""
        return routed

    def cancel(self, job: Job) -> None:
        """The caller has left. A job that is still queued costs no compute."""
        job.on_done = None
        if job.owner is not None:
            job.owner.cancel(job, Cancelled("the caller left"))

    def refuse(self, request: InferRequest, error: EdgeError, chosen: str = "") -> None:
        """Records an inference call that failed before `submit`, so that counters and observers see it too.

        It counts for the version that it was or would have been given to, so that their rates of failure compare.
        """
        servable = self._lookup(request.model, request.version)
        if servable is not None:
            servable = self.choose(request.model, request.version, chosen)
        self._end_unadmitted(Job(request, None, monotonic()), servable, error)

    def find(self, name: str, version: str = "") -> Servable:
        """Raises EdgeError."""
        servable = self._lookup(name, version)
        if servable is None:
            raise self._not_found(name, version)
        return servable

    def choose(self, name: str, version: str, chosen: str = "") -> Servable:
        """As `find`, for one request: with no version, the split picks one, unless that `chosen` is still served."""
        if not version:
            servable = self._lookup(name, chosen) if chosen else None
            if servable is not None:
                return servable
            if name in self.splits:
                return self.splits[name].pick(monotonic())
        return self.find(name, version)

    def unread(self) -> list[tuple[str, str, str]]:
        """The name, version and fault of all that cannot be read. The version is empty for a whole model."""
        by_name = {name: {"": why} for name, why in self.unreadable.items()} | self.unreadable_versions
        return [(name, version, why) for name, versions in by_name.items() for version, why in versions.items()]

    def names(self) -> list[str]:
        return sorted(self._routes)

    def versions(self, name: str) -> dict[str, Servable]:
        return {version: servable for version, servable in self._routes.get(name, {}).items() if version}

    def servables(self) -> list[Servable]:
        return [servable for name in self.names() for servable in self.versions(name).values()]

    def route(self, name: str, versions: dict[str, Servable], default: str) -> None:
        """Makes these the model's only versions, with the last as default unless one of them is named."""
        self.generation += 1
        self.unreadable.pop(name, None)
        self.unreadable_versions.pop(name, None)
        self._routes.pop(name, None)
        if versions:
            self._routes[name] = versions | {"": versions.get(default, list(versions.values())[-1])}

    def _route(self, job: Job, request: InferRequest, chosen: str) -> Servable | None:
        servable = self._lookup(request.model, request.version)
        if (self.splits or chosen) and not request.version:
            pinned, split = self._lookup(request.model, chosen) if chosen else None, self.splits.get(request.model)
            if split is not None:
                servable = split.route(job, pinned)
            elif pinned is not None:
                servable = pinned
        return servable if request.sequence is None else self.choose_for_step(request, servable)

    def _admit(self, job: Job, servable: Servable | None) -> None:
        try:
            if servable is None:
                raise self._not_found(job.request.model, job.request.version)
            servable.admit(job)
        except EdgeError as error:
            self._end_unadmitted(job, servable, error)

    def _lookup(self, name: str, version: str) -> Servable | None:
        versions = self._routes.get(name)
        return None if versions is None else versions.get(version)

    def _not_found(self, name: str, version: str) -> EdgeError:
        if why := self.unreadable_versions.get(name, {}).get(version):
            return Unavailable(f"model '{name}' version {version} cannot load: {why}")
        if name in self._routes:
            shown, served = quoted(version).replace("'", ""), ", ".join(self.versions(name))
            return VersionNotFound(
                f"Request for unknown model: '{name}' version {shown} is not found (served: {served})"
            )
        if name in self.unreadable:
            return Unavailable(f"model '{name}' cannot load: {self.unreadable[name]}")
        return ModelNotFound(f"Request for unknown model: {quoted(name)} is not found")

    def _end_unadmitted(self, job: Job, servable: Servable | None, error: EdgeError) -> None:
        if servable is None:
            job.error = error
            self.outcomes.deliver_failure(job, None)
        else:
            job.version, job.facts = servable.spec.version, servable.facts
            servable.cancel(job, error)
