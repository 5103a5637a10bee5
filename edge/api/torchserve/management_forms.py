"""The parameters and replies of TorchServe's management API."""

import time
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta, Struct, structs

from edge.catalog.management import VersionEntry
from edge.core.errors import BadRequest, ModelNotFound, TooLarge, quoted
from edge.core.spec import ModelSettings
from edge.serving.servable import WorkerSnapshot
from edge.wire.framing import read_envelope

_T = TypeVar("_T", bound=Struct)
MAX_BODY_BYTES = 64 * 1024
# TorchServe names a worker after its port, and those start here.
_FIRST_WORKER_ID = 9000

_Workers = Annotated[int, Meta(ge=0, le=256)]


class _Tuning(Struct, frozen=True, kw_only=True):
    """What is left out stays as the model has it."""

    batch_size: int | None = None
    max_batch_delay: float | None = None
    response_timeout: float | None = None
    startup_timeout: float | None = None

    def tuning(self) -> dict[str, Any]:
        values = {
            "batchSize": self.batch_size,
            "maxBatchDelay": self.max_batch_delay,
            "responseTimeout": self.response_timeout,
            "startupTimeout": self.startup_timeout,
        }
        return {key: value for key, value in values.items() if value is not None}


class Registration(_Tuning, frozen=True, kw_only=True):
    url: str | None = None
    model_name: str = ""
    handler: str = ""
    runtime: str = "python"
    initial_workers: _Workers | None = None
    synchronous: bool = True
    s3_sse_kms: bool = False

    def changes(self) -> dict[str, Any]:
        if self.url is None:
            raise BadRequest("Parameter url is required.")
        if not self.url:
            raise ModelNotFound("empty url")
        if self.runtime.lower() not in ("python", "python3"):
            raise BadRequest(f"Invalid RuntimeType value: {quoted(self.runtime)}; leave it out")
        if self.s3_sse_kms:
            raise BadRequest("s3_sse_kms is not supported; give a signed https URL")
        workers = {} if self.initial_workers is None else {"minWorkers": self.initial_workers}
        return self.tuning() | workers | ({"handler": self.handler} if self.handler else {})


class Scaling(_Tuning, frozen=True, kw_only=True):
    min_worker: _Workers | None = None
    max_worker: _Workers | None = None
    synchronous: bool = False
    #: TorchServe ignores these two as well.
    number_gpu: int = 0
    timeout: int = 0

    def changes(self) -> dict[str, Any]:
        if self.min_worker is None and self.max_worker is None and self.tuning():
            return self.tuning()
        least = 1 if self.min_worker is None else self.min_worker
        most = least if self.max_worker is None else self.max_worker
        if most < least:
            raise BadRequest("max_worker cannot be less than min_worker.")
        return self.tuning() | {"minWorkers": least, "maxWorkers": most or None}


def read_parameters(kind: type[_T], query: bytes, body: bytes) -> _T:
    """From the query, and from a JSON or form body, which wins."""
    if len(body) > MAX_BODY_BYTES:
        raise TooLarge(f"the body is over {MAX_BODY_BYTES} bytes; it holds parameters, and `url` names the model")
    try:
        given: dict[str, Any] = _form_values(query)
        # Past any byte order mark, so that the JSON reader can drop it or refuse it by name.
        is_json = body.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")
        given |= read_envelope(body, msgspec.json.Decoder(dict)) if is_json else _form_values(body)
    except (BadRequest, UnicodeError) as error:
        raise BadRequest(f"the parameters cannot be read: {error}") from None
    fields, values = {field.name: field.type for field in structs.fields(kind)}, {}
    for key, value in given.items():
        if key not in fields:
            raise BadRequest(f"unknown parameter {quoted(key)}; the parameters are {', '.join(sorted(fields))}")
        try:
            if value is not None:
                values[key] = msgspec.convert(value, fields[key], strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            expected = str(error).partition(", got")[0].replace(" | null", "").replace("Expected", "expected")
            raise BadRequest(f"{key}: {expected}, got {quoted(value)}") from None
    return kind(**values)


def _form_values(text: bytes) -> dict[str, str]:
    """An empty value is as good as none, except for `url`, where TorchServe tells the two apart."""
    pairs = parse_qsl(text.decode("utf-8-sig"), keep_blank_values=True)
    return {key: value for key, value in pairs if value or key == "url"}


class StatusReply(Struct, frozen=True):
    status: str


class ListedModel(Struct, frozen=True, rename="camel"):
    model_name: str
    model_url: str


class ModelList(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    next_page_token: str | None = None
    models: list[ListedModel]


class WorkerDescription(Struct, frozen=True, rename="camel"):
    id: str
    start_time: str
    status: Literal["READY", "UNLOADING"]
    memory_usage: int
    pid: int
    gpu: bool
    gpu_usage: str


class QueueStatus(Struct, frozen=True, rename="camel"):
    remaining_capacity: int
    pending_requests: int


class ModelDescription(Struct, frozen=True, kw_only=True, rename="camel"):
    model_name: str
    model_version: str
    model_url: str
    runtime: str = "python"
    min_workers: int
    max_workers: int
    batch_size: int
    max_batch_delay: int | float
    response_timeout: int | float
    startup_timeout: int | float
    max_retry_timeout_in_sec: int | float
    client_timeout_in_mills: int | float
    parallel_type: str = ""
    parallel_level: int = 0
    device_type: str
    device_ids: tuple[int, ...] | msgspec.UnsetType = msgspec.UNSET
    continuous_batching: bool = False
    use_job_ticket: bool = False
    use_venv: bool = False
    stateful: bool = False
    sequence_max_idle_m_sec: int = 0
    sequence_timeout_m_sec: int = 0
    max_num_sequence: int = 0
    max_sequence_job_queue_size: int = 0
    loaded_at_startup: bool
    workers: list[WorkerDescription]
    job_queue_status: QueueStatus
    #: Edge's own: why this version cannot load.
    error: str | msgspec.UnsetType = msgspec.UNSET


def describe(entry: VersionEntry) -> ModelDescription:
    settings, model = entry.spec.settings if entry.spec else ModelSettings(), entry.snapshot
    workers = [_describe_worker(worker) for worker in model.workers] if model else []
    waiting = model.queued_requests if model else 0
    batch_size = model.facts.batching.size if model and model.facts else settings.batch_size
    on_gpu = any(worker.gpu for worker in workers) or settings.device_type == "gpu"
    return ModelDescription(
        model_name=entry.name,
        model_version=entry.version,
        model_url=entry.origin,
        min_workers=settings.min_workers,
        max_workers=settings.worker_limit,
        batch_size=batch_size or 1,
        max_batch_delay=_whole(settings.max_batch_delay_ms),
        response_timeout=_whole(settings.response_timeout_s),
        startup_timeout=_whole(settings.load_timeout_s),
        max_retry_timeout_in_sec=_whole(settings.max_retry_timeout_s),
        client_timeout_in_mills=_whole(settings.queue_timeout_ms),
        device_type="gpu" if on_gpu else "cpu",
        device_ids=msgspec.UNSET if settings.device_ids in ("all", ()) else tuple(map(int, settings.device_ids)),
        loaded_at_startup=entry.at_start,
        workers=workers,
        job_queue_status=QueueStatus(max(0, settings.job_queue_size - waiting), waiting),
        error=entry.problem or msgspec.UNSET,
    )


def _whole(number: float) -> int | float:
    """Typed clients read these as integers, and would refuse `120.0`."""
    return int(number) if number == int(number) else number


def _describe_worker(worker: WorkerSnapshot) -> WorkerDescription:
    age_s = time.monotonic() - worker.started if worker.started else 0
    return WorkerDescription(
        id=str(_FIRST_WORKER_ID + worker.server_index),
        start_time=datetime.fromtimestamp(time.time() - age_s, UTC).isoformat(timespec="milliseconds")[:-6] + "Z",
        status="READY" if worker.is_loaded else "UNLOADING",
        memory_usage=worker.memory_bytes,
        pid=worker.pid,
        gpu=worker.device not in ("", "cpu"),
        gpu_usage="N/A",
    )
