"""Where every request ends: its caller is told, then the log, the counters and the observers."""

import logging
from collections.abc import Sequence
from time import monotonic

from edge._native.batcher import Job
from edge._native.counters import Counters, count_successes
from edge._native.rows import call_back
from edge.core.errors import AccessDenied, Cancelled, EdgeError, ModelCrashed, Rejected, RunTimeout, Unavailable, quoted
from edge.core.inference import Observer
from edge.host.logs import FloodGuard, log

_REASONS: dict[type[EdgeError], str] = {
    Unavailable: "REJECTED",
    Cancelled: "CANCELED",
    Rejected: "BACKEND",
    ModelCrashed: "BACKEND",
    RunTimeout: "BACKEND",
}


class Outcomes:
    def __init__(self) -> None:
        self.observers: list[Observer] = []
        #: Jobs between `hold` and `release`.
        self.held = 0
        #: Inference calls that were denied access, by HTTP status. Many name no model, or none that is served.
        self.denied = {401: 0, 403: 0}
        # Apart, so that a flood of bad requests cannot hide the server's own faults.
        self._guards = {4: FloodGuard(), 5: FloodGuard()}

    def deliver(self, jobs: Sequence[Job]) -> None:
        call_back(jobs, _log_undelivered)
        self._show(count_successes(jobs))

    def hold(self, job: Job) -> None:
        """For `on_done`, unless it has written the model's answer as a reply: nothing is recorded until `release`."""
        job.is_held = True
        self.held += 1

    def release(self, job: Job, error: EdgeError | None) -> None:
        """Records a held job, once. `error` is what its caller got in place of the model's answer."""
        self.held -= 1
        assert job.counters is not None
        if error is None:
            job.counters.add_success(job)
        else:
            job.error, job.outputs = error, []
            self.record_failure(job, job.counters)
        self._show((job,))

    def record_failure(self, job: Job, counters: Counters | None) -> None:
        error, request = job.error, job.request
        assert error is not None
        # A traceback would keep the request's body alive in a cycle.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        if counters is not None:
            counters.add_failure(_REASONS.get(type(error), "OTHER"), monotonic() - job.arrived)
        if isinstance(error, AccessDenied):
            self.denied[error.status] += 1
        if not isinstance(error, Cancelled):
            request_id = request.headers.get(b"x-request-id", b"")[:128].decode(errors="replace") or request.id[:128]
            self._guards[error.status // 100].log(
                logging.WARNING, "%d for %s: %.500s", error.status, quoted(request.model), error, request_id=request_id
            )

    def _show(self, jobs: Sequence[Job]) -> None:
        for observer in self.observers:
            try:
                observer(jobs)
            except Exception:
                log.exception("an observer of requests failed")


def _log_undelivered(error: Exception) -> None:
    log.error("a reply could not be delivered", exc_info=error)
