"""The base of a Servable that stands in front of another, for the same version of the same model."""

from collections.abc import Awaitable, Callable

from edge._native.batcher import Job
from edge.core.errors import EdgeError
from edge.core.inference import InferRequest, ModelFacts
from edge.core.spec import ModelSpec
from edge.serving.outcomes import Counters, Outcomes
from edge.serving.servable import ModelSnapshot, Servable


class Wrapper:
    """Passes everything on. A subclass takes the jobs that it is for, and does their work with jobs of its own."""

    def __init__(self, inner: Servable, outcomes: Outcomes) -> None:
        self.inner = inner
        self.outcomes = outcomes

    @property
    def spec(self) -> ModelSpec:
        return self.inner.spec

    @property
    def facts(self) -> ModelFacts | None:
        return self.inner.facts

    @property
    def counters(self) -> Counters:
        return self.inner.counters

    def admit(self, job: Job) -> None:
        self.inner.admit(job)

    def cancel(self, job: Job, error: EdgeError) -> None:
        self.inner.cancel(job, error)

    def withdraw(self, job: Job) -> bool:
        return self.inner.withdraw(job)

    def status(self) -> ModelSnapshot:
        return self.inner.status()

    def loaded(self, workers: int) -> Awaitable[None]:
        return self.inner.loaded(workers)

    def close(self, reason: str, at_once: bool) -> Awaitable[None]:
        return self.inner.close(reason, at_once)

    def pass_on(self, job: Job, request: InferRequest, on_done: Callable[[Job], None]) -> Job:
        """Admits a job that works for `job`, and is not counted beside it. `on_done` may be called at once."""
        part = Job(request, on_done, job.arrived)
        self.admit_part(job, part)
        return part

    def admit_part(self, job: Job, part: Job) -> None:
        """As `pass_on`, for a subclass that must make the part, and note it, before it can end."""
        part.parent, part.is_counted = job, False
        try:
            self.inner.admit(part)
        except EdgeError as error:
            self.inner.cancel(part, error)

    def end_like(self, job: Job, part: Job) -> None:
        """Ends a job with the outcome and the times of the one that worked for it."""
        job.take_times(part)
        if part.error is None:
            self.outcomes.succeed(job, part.outputs, self.counters)
        else:
            self.outcomes.fail(job, part.error, self.counters)
