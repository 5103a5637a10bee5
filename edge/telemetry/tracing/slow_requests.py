"""`--slow-request-ms`: logs the requests that took too long, and keeps the latest for `/status`."""

import time
from collections import deque
from typing import Annotated

from msgspec import Meta, Struct

from edge._native.batcher import Job
from edge.core.errors import EdgeError
from edge.host.logs import FloodGuard, log, printable
from edge.telemetry.stages import Stages, stages_until
from edge.telemetry.tracing.recording import request_id

_KEPT = 20
_MAX_NAME_CHARS = 128


class SlowRequest(Struct, frozen=True):
    time: Annotated[float, Meta(description="When it ended, in Unix seconds.")]
    model: str
    version: str
    request_id: Annotated[str, Meta(description="Its `id`, or else its `X-Request-Id`.")]
    status: Annotated[str, Meta(description="`OK`, or the name of a gRPC code.")]
    total_s: float
    stages: Stages
    batch_rows: Annotated[int, Meta(description="Rows in its batch; 0 if no worker of this model answered it.")]
    worker: Annotated[int | None, Meta(description="The number of the worker that answered.")]
    trace_id: Annotated[str, Meta(description="Empty unless it was traced with OpenTelemetry.")]


class SlowRequests:
    def __init__(self) -> None:
        self.count = 0
        #: Newest first.
        self.latest: deque[SlowRequest] = deque(maxlen=_KEPT)
        self._guard = FloodGuard(burst=10, per_second=1)

    def add(self, job: Job, error: EdgeError | None, began: float, ended: float, trace_id: str) -> None:
        slow = SlowRequest(
            time=time.time(),
            model=printable(job.request.model[:_MAX_NAME_CHARS]),
            version=job.version,
            request_id=request_id(job),
            status="OK" if error is None else error.grpc_code,
            total_s=ended - began,
            stages=stages_until(job, ended),
            batch_rows=job.batch_rows,
            worker=job.worker if job.worker >= 0 else None,
            trace_id=trace_id,
        )
        self.count += 1
        self.latest.appendleft(slow)
        held_back: dict[str, object] = {}
        if self._guard.admit(held_back):
            _log(slow, held_back)


def _log(slow: SlowRequest, held_back: dict[str, object]) -> None:
    fields: dict[str, object] = {"model": slow.model, "version": slow.version, "status": slow.status}
    for stage, seconds in ({"total": slow.total_s} | slow.stages.by_name()).items():
        if seconds:
            fields[f"{stage}_ms"] = round(seconds * 1000, 2)
    if slow.worker is not None:
        fields |= {"batch_rows": slow.batch_rows, "worker": slow.worker}
    fields |= {name: value for name in ("request_id", "trace_id") if (value := getattr(slow, name))}
    log.warning("slow request", extra={"fields": fields | held_back})
