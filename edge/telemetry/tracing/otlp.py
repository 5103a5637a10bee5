"""Gives spans to the OpenTelemetry SDK to batch and send, and counts what becomes of each trace."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any, cast

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from edge import __version__
from edge.telemetry.tracing.config import TraceConfig
from edge.telemetry.tracing.messages import Trace
from edge.telemetry.tracing.spans import Encoder, RootSpan, spans_of

_TRANSPORTS = {"http/protobuf": "http", "grpc": "grpc"}
# The SDK's own default holds a third of a second of a busy server's spans at 1%.
_QUEUED_SPANS = 8192
_TOO_FAST = "they come faster than the collector takes them"
_TOO_LARGE = "one has more spans than OTEL_BSP_MAX_QUEUE_SIZE"


class _CountingExporter(SpanExporter, logging.Handler):
    """Counts what becomes of each trace's last span. It takes the SDK's log too, which is the only word on why."""

    def __init__(self, inner: SpanExporter) -> None:
        logging.Handler.__init__(self)
        self.guard = threading.Lock()
        self.queued_spans = self.exported = self.dropped = 0
        self.problem = ""
        self._inner, self._complaint = inner, ""

    def export(self, spans: Sequence[Any]) -> SpanExportResult:
        traces, result, self._complaint = sum(type(span) is RootSpan for span in spans), None, ""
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
        self._most_spans = _span_count("OTEL_BSP_MAX_QUEUE_SIZE", _QUEUED_SPANS)
        self._counted = _CountingExporter(_sdk_exporter(Encoder(_resource(config))))
        batch_spans = min(_span_count("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512), self._most_spans)
        self._processor = BatchSpanProcessor(self._counted, self._most_spans, max_export_batch_size=batch_spans)
        logging.basicConfig(handlers=[self._counted], force=True)

    def add(self, traces: list[Trace]) -> None:
        epoch_ns, counted = time.time_ns() - time.monotonic_ns(), self._counted
        for trace in traces:
            has_room = counted.queued_spans < self._most_spans
            spans = spans_of(trace, epoch_ns) if has_room else []
            with counted.guard:
                # The processor would drop single spans, and leave traces with holes.
                if not has_room or counted.queued_spans + len(spans) > self._most_spans:
                    counted.dropped += 1
                    counted.problem = counted.problem or (_TOO_LARGE if len(spans) > self._most_spans else _TOO_FAST)
                    continue
                counted.queued_spans += len(spans)
            for span in cast(list[ReadableSpan], spans):
                self._processor.on_end(span)

    def settle(self) -> tuple[int, int, str]:
        counted = self._counted
        with counted.guard:
            settled = counted.exported, counted.dropped, counted.problem
            counted.exported, counted.dropped, counted.problem = 0, 0, ""
        return settled

    def close(self) -> None:
        self._processor.force_flush()


def _span_count(variable: str, default: int) -> int:
    """A value that cannot be used is passed over, as OpenTelemetry specifies."""
    given = os.environ.get(variable, "").strip()
    if given.isdecimal() and int(given):
        return int(given)
    if given:
        logging.getLogger(__name__).warning("%s is %r, and not a count above 0; %d is used", variable, given, default)
    return default


def _hide_header(record: logging.LogRecord) -> bool:
    """The SDK quotes an export header that it cannot read, and that is usually the collector's key."""
    record.msg, record.args = "a header in OTEL_EXPORTER_OTLP_[TRACES_]HEADERS is left out; expected NAME=VALUE", ()
    return True


def _resource(config: TraceConfig) -> Resource:
    found = Resource.create(config.resource)
    attributes = {"service.version": __version__, **found.attributes}
    if str(attributes["service.name"]).startswith("unknown_service"):
        attributes["service.name"] = "edge"
    return Resource(attributes, found.schema_url)


def _sdk_exporter(encoder: Encoder) -> SpanExporter:
    """The SDK's, for its variables, TLS and retries, with `encoder` in place of its own."""
    names = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, names)), "http/protobuf").strip().lower()
    if protocol not in _TRANSPORTS:
        raise ValueError(f"the OTLP protocol is {protocol!r}; expected {' or '.join(_TRANSPORTS)}")
    module: Any = import_module(f"opentelemetry.exporter.otlp.proto.{_TRANSPORTS[protocol]}.trace_exporter")
    # The exporters take no encoder as an argument. Nothing else in this process uses them.
    module.encode_spans = encoder
    return cast(SpanExporter, module.OTLPSpanExporter())
