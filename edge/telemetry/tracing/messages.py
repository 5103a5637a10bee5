"""A finished trace, and what the front and the exporter's process say to each other. Times are on `time.monotonic`."""

from msgspec import Struct, msgpack

from edge.core.tensors import Datatype, Shape
from edge.telemetry.stages import Stages
from edge.telemetry.tracing.config import TraceConfig

#: Whether it is an input, and its name, datatype, shape and data.
TracedTensor = tuple[bool, str, Datatype, Shape, bytes]


class ModelCall(Struct, frozen=True, gc=False, array_like=True):
    """What one model did for a request: the model that it names, a step of an ensemble, or a Python model's callee."""

    #: From 0, for the first. A caller's number is below its callees', and -1 is the request itself.
    number: int
    caller: int
    model: str
    version: str
    began: float
    ended: float
    stages: Stages
    #: False where they are sums over its callees, or where it never queued, as for an answer from the cache.
    has_own_stages: bool
    #: The part of `stages.copy_s` that came after the run.
    output_s: float
    batch_rows: int
    #: -1 if no worker of this model answered it.
    worker: int
    error: str
    tensors: list[TracedTensor]

    def timeline(self) -> dict[str, tuple[float, float]]:
        """The start and end of each stage in a worker. A batch's steps interleave, and are laid end to end here."""
        stages = self.stages
        if not self.has_own_stages:
            return {}
        taken = min(self.began + stages.queue_s, self.ended)
        end = max(taken, self.ended - self.output_s)
        run_end = max(taken, end - stages.postprocess_s)
        run_start = max(taken, run_end - stages.run_s)
        times = {"queue": (self.began, taken)}
        if stages.preprocess_s:
            times["preprocess"] = (max(taken, run_start - stages.preprocess_s), run_start)
        if stages.run_s:
            times["run"] = (run_start, run_end)
        if stages.postprocess_s:
            times["postprocess"] = (run_end, end)
        return times


class Trace(Struct, frozen=True, gc=False, array_like=True):
    #: In hex. The parent is empty unless the caller sent a context.
    trace_id: str
    parent_id: str
    trace_state: str
    model: str
    method: str
    request_id: str
    #: The name of a gRPC code, and the caller's message; both are empty for a success.
    status: str
    error: str
    began: float
    ended: float
    decode_s: float
    encode_s: float
    calls: list[ModelCall]
    #: Calls beyond the limit, and those that had not ended.
    calls_left_out: int
    #: For Triton's files: how many traces go in one, and whether this one has used up `trace_count`.
    log_frequency: int
    is_last: bool
    has_timestamps: bool


class Report(Struct, frozen=True):
    """From the exporter: what has happened to traces since the last one. The first says that it is ready."""

    #: It answers a list of traces, and the next may be sent.
    is_answer: bool = False
    exported: int = 0
    dropped: int = 0
    problem: str = ""


encode = msgpack.encode
decode_config = msgpack.Decoder(TraceConfig).decode
decode_traces = msgpack.Decoder(list[Trace]).decode
decode_report = msgpack.Decoder(Report).decode
