"""When a batch fails: who is tried again and with whom, and who is at fault."""

import hashlib

from msgspec import Struct

from edge._native.batcher import Job
from edge.core.errors import EdgeError, ModelCrashed, Rejected, RunTimeout, Unavailable
from edge.core.inference import InferRequest
from edge.ipc.messages import Failed
from edge.processes.policy import Death

# Enough that a request is not condemned for being near two unrelated kills. All but the first try are alone.
CRASHES_TO_CONVICT = 3
HANGS_TO_CONVICT = 2


class Verdict(Struct, frozen=True):
    #: Batches to run next, in this order.
    retries: list[list[Job]] = []
    #: For the one job of the batch.
    error: EdgeError | None = None
    #: Another try would cost a worker, so identical requests are refused for a while.
    remember: bool = False


def after_failure(batch: list[Job], report: Failed) -> Verdict:
    """The worker is still there and runs are cheap, so halve the batch until the fault stands alone."""
    if len(batch) > 1:
        half = len(batch) // 2
        return Verdict([batch[:half], batch[half:]])
    if report.kind == "rejected":
        return Verdict(error=Rejected(f"the model rejected this input: {report.message}"))
    if report.kind in ("out_of_memory", "no_room"):
        return Verdict(error=Unavailable(f"not enough memory to run this request, even alone: {report.message}"))
    return Verdict(error=ModelCrashed(f"the model failed on this request: {report.message}"))


def after_death(batch: list[Job], had_begun: bool, death: Death | None, now: float, *, shared: bool = False) -> Verdict:
    """Each further fault costs a restart, so every request runs alone straight away.

    A batch that `shared` the device with another, under overlapped copies, may be innocent even if it is one request.
    """
    if not (had_begun and death) or death.cause == "memory":
        return Verdict([batch])
    # A frozen process says no more about its work than a killed one does.
    hung = death.cause == "hang"
    for job in batch:
        job.hangs += hung
        job.crashes += not hung
    if len(batch) == 1 and not shared:
        (job,) = batch
        if job.crashes >= CRASHES_TO_CONVICT:
            message = f"this request crashes the model: {job.crashes} workers ended on it, and the last {death.detail}"
            return Verdict(error=ModelCrashed(message), remember=True)
        # One that will get no second try is judged on its first, or each repeat would cost a whole timeout.
        if hung and (job.hangs >= HANGS_TO_CONVICT or now >= job.deadline or not job.wanted):
            return Verdict(error=RunTimeout(f"this request takes too long: its worker {death.detail}"), remember=True)
    return Verdict([[job] for job in batch])


class Quarantine:
    """The few requests that are known to end a worker. Their repeats are refused, so that retries end no more."""

    LIMIT = 64
    LIFETIME_S = 60.0

    def __init__(self) -> None:
        #: By outline, so that only a likely repeat pays for a hash; then by digest. Empty nearly always.
        self.known: dict[tuple[object, ...], dict[bytes, tuple[EdgeError, float]]] = {}

    def add(self, request: InferRequest, error: EdgeError, now: float) -> None:
        self.known.setdefault(_outline(request), {})[_digest(request)] = (error, now + self.LIFETIME_S)
        ends = sorted((until for entries in self.known.values() for _, until in entries.values()), reverse=True)
        if len(ends) > self.LIMIT:
            self.forget_until(ends[self.LIMIT])

    def find(self, request: InferRequest) -> EdgeError | None:
        entries = self.known.get(_outline(request))
        if entries and (entry := entries.get(_digest(request))):
            return type(entry[0])(f"{entry[0]} (an identical request did; it was not run again)")
        return None

    def forget_until(self, now: float) -> None:
        self.known = {
            outline: kept
            for outline, entries in self.known.items()
            if (kept := {digest: entry for digest, entry in entries.items() if entry[1] > now})
        }


def _outline(request: InferRequest) -> tuple[object, ...]:
    samples = [
        (tensor.name, tensor.shape, bytes(tensor.data[:: len(tensor.data) // 64 | 1])) for tensor in request.inputs
    ]
    # A step's fault may lie in what its sequence did before.
    return request.sequence and request.sequence.id, *sorted(samples)


def _digest(request: InferRequest) -> bytes:
    digest = hashlib.sha256(repr(sorted(request.parameters.items())).encode())
    for tensor in sorted(request.inputs, key=lambda tensor: tensor.name):
        digest.update(tensor.data)
    return digest.digest()
