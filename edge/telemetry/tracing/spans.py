"""Turns traces into OTLP's spans, and those into exports. Compiled."""

from collections.abc import Sequence
from random import getrandbits

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, TraceFlags, TraceState

from edge import __version__
from edge._native.otlp_span import SpanWriter
from edge.telemetry.tracing.messages import Trace


class Span(bytes):
    """A span that has been encoded."""

    __slots__ = ()
    #: All that the SDK's processor reads of a span is whether it is sampled.
    context = SpanContext(1, 1, False, TraceFlags(TraceFlags.SAMPLED))


class RootSpan(Span):
    """A request's own."""

    __slots__ = ()


def spans_of(trace: Trace, epoch_ns: int) -> list[Span]:
    """The root comes last. `epoch_ns` is the Unix time at which the monotonic clock read zero."""
    state = TraceState.from_header([trace.trace_state]).to_header() if trace.trace_state else ""
    write = SpanWriter(bytes.fromhex(trace.trace_id), state, epoch_ns).write
    root_id, call_ids = _new_id(), {}
    spans = [write("decode", _new_id(), root_id, trace.began, trace.began + trace.decode_s)]
    for call in trace.calls:
        call_id = call_ids[call.number] = _new_id()
        facts: dict[str, str | int] = {"model_name": call.model, "model_version": call.version}
        if call.worker >= 0:
            facts |= {"edge.batch_rows": call.batch_rows, "edge.worker": call.worker}
        parent_id = call_ids.get(call.caller, root_id)
        spans.append(write(call.model, call_id, parent_id, call.began, call.ended, facts, call.error))
        for stage, (began, ended) in call.timeline().items():
            spans.append(write(stage, _new_id(), call_id, began, ended))
    if trace.encode_s:
        spans.append(write("encode", _new_id(), root_id, trace.ended - trace.encode_s, trace.ended))
    facts = {
        "model_name": trace.model,
        "request_id": trace.request_id,
        "edge.method": trace.method,
        "error.type": trace.status,
        "edge.calls_left_out": trace.calls_left_out,
    }
    facts, parent_id = {name: value for name, value in facts.items() if value}, int(trace.parent_id or "0", 16)
    root = write("InferRequest", root_id, parent_id, trace.began, trace.ended, facts, trace.error, True)
    return [*map(Span, spans), RootSpan(root)]


class Encoder:
    """Makes an export of spans, all from one resource."""

    def __init__(self, resource: Resource) -> None:
        scope = InstrumentationScope("edge", __version__)
        self._empty = encode_spans([ReadableSpan("", Span.context, resource=resource, instrumentation_scope=scope)])
        self._empty.resource_spans[0].scope_spans[0].ClearField("spans")

    def __call__(self, spans: Sequence[Span]) -> ExportTraceServiceRequest:
        export = ExportTraceServiceRequest()
        export.CopyFrom(self._empty)
        export.resource_spans[0].scope_spans[0].MergeFromString(b"".join(spans))
        return export


def _new_id() -> int:
    return getrandbits(64) or 1
