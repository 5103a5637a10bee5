"""Turns traces into OTLP's spans. The SDK's span objects and encoder would take four times as long."""

import random
from collections.abc import Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, TraceFlags, TraceState

from edge import __version__
from edge.telemetry.tracing.messages import Trace

_INTERNAL, _SERVER = trace_pb2.Span.SPAN_KIND_INTERNAL, trace_pb2.Span.SPAN_KIND_SERVER
_LOCAL_PARENT = trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE_PARENT = _LOCAL_PARENT | trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK


class Span(dict[str, Any]):
    """The fields of OTLP's `Span` message."""

    __slots__ = ()
    #: All that the SDK's processor reads of a span is whether it is sampled.
    context = SpanContext(1, 1, False, TraceFlags(TraceFlags.SAMPLED))

    def is_root(self) -> bool:
        return bool(self["kind"] == _SERVER)


def spans_of(trace: Trace, epoch_ns: int) -> list[Span]:
    """The request's own comes last. `epoch_ns` is the Unix time at which the monotonic clock read zero."""
    spans: list[Span] = []
    trace_id = bytes.fromhex(trace.trace_id)
    state = TraceState.from_header([trace.trace_state]).to_header() if trace.trace_state else ""

    def add(name: str, parent_id: bytes, began: float, ended: float, span_id: bytes = b"") -> Span:
        span = Span(
            trace_id=trace_id,
            span_id=span_id or _new_id(),
            parent_span_id=parent_id,
            name=name,
            kind=_INTERNAL,
            flags=_LOCAL_PARENT,
            start_time_unix_nano=epoch_ns + round(began * 1e9),
            end_time_unix_nano=epoch_ns + round(ended * 1e9),
        )
        if state:
            span["trace_state"] = state
        spans.append(span)
        return span

    root_id, call_ids = _new_id(), dict[int, bytes]()
    add("decode", root_id, trace.began, trace.began + trace.decode_s)
    for call in trace.calls:
        span = add(call.model, call_ids.get(call.caller, root_id), call.began, call.ended)
        call_id = call_ids[call.number] = span["span_id"]
        batch = {"edge.batch_rows": call.batch_rows, "edge.worker": call.worker} if call.worker >= 0 else {}
        _describe(span, {"model_name": call.model, "model_version": call.version} | batch, call.error)
        for stage, (began, ended) in call.timeline().items():
            add(stage, call_id, began, ended)
    if trace.encode_s:
        add("encode", root_id, trace.ended - trace.encode_s, trace.ended)
    root = add("InferRequest", bytes.fromhex(trace.parent_id), trace.began, trace.ended, root_id)
    root.update(kind=_SERVER, flags=_REMOTE_PARENT if trace.parent_id else _LOCAL_PARENT)
    facts: dict[str, str | int] = {
        "model_name": trace.model,
        "request_id": trace.request_id,
        "edge.method": trace.method,
        "error.type": trace.status,
        "edge.calls_left_out": trace.calls_left_out,
    }
    _describe(root, {name: value for name, value in facts.items() if value}, trace.error)
    return spans


class Encoder:
    """Makes an export of spans, all from one resource."""

    def __init__(self, resource: Resource) -> None:
        scope = InstrumentationScope("edge", __version__)
        self._empty = encode_spans([ReadableSpan("", Span.context, resource=resource, instrumentation_scope=scope)])
        self._empty.resource_spans[0].scope_spans[0].ClearField("spans")

    def __call__(self, spans: Sequence[Span]) -> ExportTraceServiceRequest:
        export = ExportTraceServiceRequest()
        export.CopyFrom(self._empty)
        add = export.resource_spans[0].scope_spans[0].spans.add
        for span in spans:
            add(**span)
        return export


def _new_id() -> bytes:
    return (random.getrandbits(64) or 1).to_bytes(8)


def _describe(span: Span, attributes: dict[str, str | int], error: str) -> None:
    span["attributes"] = [
        {"key": name, "value": {"string_value" if isinstance(value, str) else "int_value": value}}
        for name, value in attributes.items()
    ]
    if error:
        span["status"] = {"code": trace_pb2.Status.STATUS_CODE_ERROR, "message": error}
