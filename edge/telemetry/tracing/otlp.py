"""Turns traces into OpenTelemetry spans, for the SDK to batch and send."""

import logging
import os
import random
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from edge import __version__
from edge.telemetry.tracing.config import TraceConfig
from edge.telemetry.tracing.messages import ModelCall, Trace

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_SCOPE = InstrumentationScope("edge", __version__)
_NO_STATE, _NO_STATUS = TraceState(), Status(StatusCode.UNSET)
# The SDK's own default holds a third of a second of a busy server's spans at 1%.
_QUEUED_SPANS = 8192


class _CountingExporter(SpanExporter, logging.Handler):
    """Counts what becomes of each trace's last span. It takes the SDK's log too, which is the only word on why."""

    def __init__(self, inner: SpanExporter) -> None:
        logging.Handler.__init__(self)
        self.guard = threading.Lock()
        self.queued_spans = self.exported = self.dropped = 0
        self.problem = ""
        self._inner, self._complaint = inner, ""

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        traces, result, self._complaint = sum(span.kind is SpanKind.SERVER for span in spans), None, ""
        with self.guard:
            self.queued_spans -= len(spans)
        try:
            result = self._inner.export(spans)
        except Exception as error:
            self._complaint = f"{type(error).__name__}: {error}"
        with self.guard:
            if result is SpanExportResult.SUCCESS:
                self.exported += traces
            else:
                self.dropped += traces
                self.problem = f"the collector did not take them. {self._complaint[:500]}"
        return result or SpanExportResult.FAILURE

    def emit(self, record: logging.LogRecord) -> None:
        self._complaint = self._complaint or record.getMessage()


class OtlpExporter:
    """The spans have ended already, so they go straight to the SDK's processor, with no tracer before it."""

    def __init__(self, config: TraceConfig) -> None:
        os.environ.update(config.variables)
        logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)
        # It quotes a caller's bad `tracestate`, which would then be given as the reason for a failed export.
        logging.getLogger("opentelemetry.trace.span").disabled = True
        self._most_spans = int(os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") or _QUEUED_SPANS)
        self._resource = _resource(config)
        self._counted = _CountingExporter(_sdk_exporter())
        batch_spans = min(int(os.environ.get("OTEL_BSP_MAX_EXPORT_BATCH_SIZE") or 512), self._most_spans)
        self._processor = BatchSpanProcessor(self._counted, self._most_spans, max_export_batch_size=batch_spans)
        logging.basicConfig(handlers=[self._counted], force=True)

    def add(self, traces: list[Trace]) -> None:
        epoch_ns, counted = time.time_ns() - time.monotonic_ns(), self._counted
        for trace in traces:
            has_room = counted.queued_spans < self._most_spans
            spans = list(_Spans(trace, self._resource, epoch_ns)) if has_room else []
            with counted.guard:
                # The processor would drop single spans, and leave traces with holes.
                if not has_room or counted.queued_spans + len(spans) > self._most_spans:
                    counted.dropped += 1
                    counted.problem = counted.problem or "they come faster than the collector takes them"
                    continue
                counted.queued_spans += len(spans)
            for span in spans:
                self._processor.on_end(span)

    def settle(self) -> tuple[int, int, str]:
        counted = self._counted
        with counted.guard:
            settled = counted.exported, counted.dropped, counted.problem
            counted.exported, counted.dropped, counted.problem = 0, 0, ""
        return settled

    def close(self) -> None:
        self._processor.force_flush()


class _Spans:
    """The spans of one trace. The request's own comes last."""

    def __init__(self, trace: Trace, resource: Resource, epoch_ns: int) -> None:
        self._trace, self._resource, self._epoch_ns = trace, resource, epoch_ns
        self._trace_id = int(trace.trace_id, 16)
        self._state = TraceState.from_header([trace.trace_state]) if trace.trace_state else _NO_STATE

    def __iter__(self) -> Iterator[ReadableSpan]:
        trace, root = self._trace, self._new_context()
        yield self._span("decode", root, trace.began, trace.began + trace.decode_s)
        contexts: dict[int, SpanContext] = {}
        for call in trace.calls:
            own = contexts[call.number] = self._new_context()
            parent = contexts.get(call.caller, root)
            yield self._span(call.model, parent, call.began, call.ended, own, _attributes(call), call.error)
            for stage, (began, ended) in call.timeline().items():
                yield self._span(stage, own, began, ended)
        if trace.encode_s:
            yield self._span("encode", root, trace.ended - trace.encode_s, trace.ended)
        caller = None
        if trace.parent_id:
            caller = SpanContext(self._trace_id, int(trace.parent_id, 16), True, _SAMPLED, self._state)
        facts = {
            "model_name": trace.model,
            "request_id": trace.request_id,
            "edge.method": trace.method,
            "error.type": trace.status,
            "edge.calls_left_out": trace.calls_left_out,
        }
        attributes = {name: value for name, value in facts.items() if value}
        yield self._span("InferRequest", caller, trace.began, trace.ended, root, attributes, trace.error, True)

    def _new_context(self) -> SpanContext:
        return SpanContext(self._trace_id, random.getrandbits(64) or 1, False, _SAMPLED, self._state)

    def _span(
        self,
        name: str,
        parent: SpanContext | None,
        began: float,
        ended: float,
        context: SpanContext | None = None,
        attributes: dict[str, Any] | None = None,
        error: str = "",
        is_root: bool = False,
    ) -> ReadableSpan:
        return ReadableSpan(
            name,
            context or self._new_context(),
            parent,
            self._resource,
            attributes,
            kind=SpanKind.SERVER if is_root else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR, error) if error else _NO_STATUS,
            start_time=self._epoch_ns + round(began * 1e9),
            end_time=self._epoch_ns + round(ended * 1e9),
            instrumentation_scope=_SCOPE,
        )


def _hide_header(record: logging.LogRecord) -> bool:
    """The SDK quotes an export header that it cannot read, and that is usually the collector's key."""
    record.msg, record.args = "a header in OTEL_EXPORTER_OTLP_[TRACES_]HEADERS is left out; expected NAME=VALUE", ()
    return True


def _attributes(call: ModelCall) -> dict[str, Any]:
    batch = {"edge.batch_rows": call.batch_rows, "edge.worker": call.worker} if call.worker >= 0 else {}
    return {"model_name": call.model, "model_version": call.version} | batch


class _HashedOnce(Resource):
    """The encoder groups spans by resource, whose hash is otherwise a JSON dump for each span."""

    def __hash__(self) -> int:
        return id(self)


def _resource(config: TraceConfig) -> Resource:
    found = Resource.create(config.resource)
    attributes = {"service.version": __version__, **found.attributes}
    if str(attributes["service.name"]).startswith("unknown_service"):
        attributes["service.name"] = "edge"
    return _HashedOnce(attributes, found.schema_url)


def _sdk_exporter() -> SpanExporter:
    names = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, names)), "http/protobuf").strip().lower()
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol != "http/protobuf":
        raise ValueError(f"the OTLP protocol is {protocol!r}; expected http/protobuf or grpc")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
