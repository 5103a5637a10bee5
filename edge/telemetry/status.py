"""The server's state at one moment, for the status route, the page and `edge status`."""

import os
from time import monotonic
from typing import Annotated

from msgspec import Meta, Struct, structs

from edge import __version__
from edge.catalog.catalog import Catalog, Update
from edge.core.settings import Settings
from edge.core.tensors import Datatype
from edge.host.credentials import Credentials
from edge.host.proc import resident_bytes
from edge.serving.engine import Engine
from edge.serving.health import why_not_ready
from edge.serving.outcomes import LATENCY_BOUNDS_S, Counters
from edge.serving.servable import ModelSnapshot, ModelState, WorkerSnapshot
from edge.telemetry.stages import Stages, stages_of
from edge.telemetry.tracing.slow_requests import SlowRequest, SlowRequests
from edge.telemetry.traffic import TrafficStatus, read_traffic


class WorkerStatus(Struct, frozen=True):
    number: int
    state: Annotated[str, Meta(description="starting, ready, busy, frozen, dying, draining, stopped or failed.")]
    pid: Annotated[int, Meta(description="0 while it has no process.")]
    device: Annotated[str, Meta(description="`cpu`, `cuda:N` or `tensorrt:N`; empty before its first load.")]
    memory_bytes: Annotated[int, Meta(description="Resident host memory.")]
    fast_paths: Annotated[
        dict[str, str], Meta(description="Each that applies to this model and device: `on`, or why it is off.")
    ] = {}
    runs_by_path: Annotated[
        dict[str, int], Meta(description="Batches answered, by how they ran: copied, bound, overlapped or graph.")
    ] = {}


class InputStatus(Struct, frozen=True):
    name: str
    datatype: Datatype
    shape: Annotated[tuple[int, ...], Meta(description="One that the model accepted at load, or else its smallest.")]


class Totals(Struct, frozen=True):
    """Counts since the version was first served. Rates come from the difference of two readings."""

    successes: int = 0
    failures: int = 0
    runs: int = 0
    rows: int = 0
    latency_s: Annotated[float, Meta(description="Summed over the successes, from admission to the answer.")] = 0
    latency_counts: Annotated[
        tuple[int, ...], Meta(description="Successes in each bucket of `latency_bounds_s`, then those above.")
    ] = ()
    stages: Annotated[Stages, Meta(description="Summed over the successes.")] = Stages()


class MemoryStatus(Struct, frozen=True):
    """The memory budget. What its five parts leave of the limit is free."""

    limit_bytes: int = 0
    margin_bytes: Annotated[int, Meta(description="Never given out.")] = 0
    server_bytes: Annotated[int, Meta(description="The front, the fork server and payload processors.")] = 0
    model_bytes: Annotated[int, Meta(description="Loaded models at rest.")] = 0
    run_bytes: Annotated[int, Meta(description="What workers hold or may take for their runs and loads.")] = 0
    request_bytes: Annotated[int, Meta(description="Bodies, outputs and replies in the front.")] = 0


class ModelStatus(Struct, frozen=True):
    """One version of one model."""

    name: str
    version: Annotated[str, Meta(description="Empty when the model's files cannot be read.")]
    state: ModelState
    reason: Annotated[str, Meta(description="Why it is not ready; empty when it is.")]
    is_default: Annotated[
        bool, Meta(description="It gets the requests that name no version, unless they are split.")
    ] = False
    content_hash: Annotated[str, Meta(description="SHA-256 of the graph and its weights, once it has loaded.")] = ""
    handler: str = ""
    task: Annotated[
        str, Meta(description="The built-in handler that it has, or that works beside its tensors; else empty.")
    ] = ""
    task_problem: Annotated[str, Meta(description="Why it cannot do the task that its files suggest.")] = ""
    unproved_reason: Annotated[str, Meta(description="Set until a user's handler has answered once.")] = ""
    fallback_reason: Annotated[str, Meta(description="Why it ended on the CPU, unless that was asked for.")] = ""
    placement: Annotated[str, Meta(description="On a GPU, which nodes compute on the CPU all the same.")] = ""
    batch_size: Annotated[int, Meta(description="Most rows in one run; 0 when batching is off or undecided.")] = 0
    batching_reason: str = ""
    threads: Annotated[int, Meta(description="That each worker's session has for one run; 0 without one.")] = 0
    queued_requests: int = 0
    queue_limit: int = 0
    open_sequences: Annotated[int | None, Meta(description="Null for a model without sequences.")] = None
    workers: tuple[WorkerStatus, ...] = ()
    restarts: Annotated[dict[str, int], Meta(description="Workers lost, by cause.")] = {}
    last_restart: Annotated[str, Meta(description="What happened to the latest of them.")] = ""
    sample_inputs: Annotated[
        tuple[InputStatus, ...] | None, Meta(description="The required inputs; null until it has loaded.")
    ] = None
    totals: Totals = Totals()
    members: Annotated[tuple[str, ...], Meta(description="Of an ensemble, the models that it runs.")] = ()
    model_bytes: Annotated[int, Meta(description="Its part of `memory.model_bytes`.")] = 0
    run_bytes: Annotated[int, Meta(description="Its part of `memory.run_bytes`.")] = 0


class ServerStatus(Struct, frozen=True):
    name: str
    version: str
    ready: bool
    reason: Annotated[str, Meta(description="Why it is not ready; empty when it is.")]
    uptime_s: float
    pid: int
    memory_bytes: Annotated[int, Meta(description="Resident memory of the front, without the workers.")]
    cores: int
    latency_bounds_s: Annotated[tuple[float, ...], Meta(description="The upper bound of each latency bucket.")]
    models: tuple[ModelStatus, ...]
    memory: MemoryStatus = MemoryStatus()
    updates: tuple[Update, ...] = ()
    traffic: tuple[TrafficStatus, ...] = ()
    certificate_expiry: Annotated[float | None, Meta(description="In Unix time; null without TLS.")] = None
    credential_problems: Annotated[
        dict[str, str], Meta(description="Why the files of `api_key`, `admin_key` or `certificate` are not in force.")
    ] = {}
    slow_request_ms: Annotated[float, Meta(description="`--slow-request-ms`; 0 when it is off.")] = 0
    slow_requests: Annotated[tuple[SlowRequest, ...], Meta(description="The latest over it, newest first.")] = ()


def read_status(
    settings: Settings, engine: Engine, catalog: Catalog, credentials: Credentials, slow: SlowRequests, started: float
) -> ServerStatus:
    """Never loads a model or waits for a worker. `started` is on the clock of `time.monotonic`."""
    reason = why_not_ready(engine, settings.strict_readiness)
    models = [_model(each.status(), each is engine.find(each.spec.name)) for each in engine.servables()]
    models += [ModelStatus(name, version, "failed", f"cannot load: {why}") for name, version, why in engine.unread()]
    return ServerStatus(
        name=settings.id,
        version=__version__,
        ready=not reason,
        reason=reason,
        uptime_s=monotonic() - started,
        pid=os.getpid(),
        memory_bytes=resident_bytes(),
        cores=engine.machine.cores,
        latency_bounds_s=LATENCY_BOUNDS_S,
        models=tuple(sorted(models, key=lambda model: model.name)),
        memory=MemoryStatus(**structs.asdict(engine.machine.memory.ledger.snapshot())),
        updates=tuple(catalog.updates()),
        traffic=read_traffic(engine),
        certificate_expiry=credentials.certificate_expiry,
        credential_problems={name: problem for name, problem in credentials.problems.items() if problem},
        slow_request_ms=settings.slow_request_ms,
        slow_requests=tuple(slow.latest),
    )


def _model(model: ModelSnapshot, is_default: bool) -> ModelStatus:
    spec, facts = model.spec, model.facts
    workers = sorted(model.workers, key=lambda worker: worker.number) + model.leaving
    task_problem = facts.task.problem if facts and facts.task else ""
    return ModelStatus(
        name=spec.name,
        version=spec.version,
        state=model.state,
        reason=model.reason,
        is_default=is_default,
        content_hash=facts.content_hash if facts else "",
        handler=spec.settings.handler or "",
        task="" if task_problem else spec.task,
        task_problem=task_problem,
        unproved_reason=model.unproved_reason,
        fallback_reason=max((each.report.fallback_reason for each in workers if each.report), default=""),
        placement=max((each.report.placement for each in workers if each.report), default=""),
        batch_size=facts.batching.size if facts else 0,
        batching_reason=facts.batching.reason if facts else "",
        threads=model.threads,
        queued_requests=model.queued_requests,
        open_sequences=model.open_sequences,
        queue_limit=spec.settings.job_queue_size,
        workers=tuple(map(_worker, workers)),
        restarts=dict(model.counters.restarts_by_cause),
        last_restart=model.last_restart,
        sample_inputs=_sample_inputs(model),
        totals=_totals(model.counters),
        members=tuple(spec.ensemble.members) if spec.ensemble else (),
        model_bytes=model.model_bytes,
        run_bytes=model.run_bytes,
    )


def _worker(worker: WorkerSnapshot) -> WorkerStatus:
    state, runs = worker.problem or worker.state, worker.runs_by_path
    paths = {name: reason or "on" for name, reason in worker.report.fast_paths.items()} if worker.report else {}
    return WorkerStatus(worker.number, state, worker.pid, worker.device, worker.memory_bytes, paths, runs)


def _sample_inputs(model: ModelSnapshot) -> tuple[InputStatus, ...] | None:
    if model.facts is None:
        return None
    accepted = {name: shape for report in model.reports for name, shape, _ in report.sample}
    inputs = []
    for spec in model.facts.signature.inputs:
        if not spec.optional:
            smallest = (1,) if spec.shape is None else tuple(abs(size) for size in spec.shape)
            inputs.append(InputStatus(spec.name, spec.datatype, accepted.get(spec.name, smallest)))
    return tuple(inputs)


def _totals(counters: Counters) -> Totals:
    return Totals(
        successes=counters.successes,
        failures=sum(counters.failures_by_reason.values()),
        runs=counters.runs,
        rows=counters.rows,
        latency_s=counters.request_s,
        latency_counts=tuple(counters.latency_counts),
        stages=stages_of(counters),
    )
