"""What is sent on each of OTLP's transports, against what the SDK alone makes of the same spans."""

import gzip
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from msgspec import structs
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceState

from bench.collector import Collector
from edge import __version__
from edge.telemetry.stages import Stages
from edge.telemetry.tracing import messages
from edge.telemetry.tracing.messages import ModelCall, Trace
from edge.telemetry.tracing.spans import spans_of

# The exporter changes the environment, the log and the SDK's modules, so it gets a process here too.
EXPORT = """
import os, sys
from edge.telemetry.tracing import config, messages, otlp

exporter = otlp.OtlpExporter(config.read_config([], os.environ))
exporter.add(messages.decode_traces(sys.stdin.buffer.read()))
exporter.close()
print(*exporter.settle())
"""
CALL = ModelCall(0, -1, "ré", "2", 1.25, 1.75, Stages(queue_s=0.125, run_s=0.25), True, 0.0, 8, 0, "it broke", [])
TRACE = Trace(
    "0f" * 16,
    "01" * 8,
    "a=1, b=2",
    "ré",
    "infer",
    "",
    "INTERNAL",
    "no answer",
    1,
    2,
    0.25,
    0,
    [CALL],
    3,
    0,
    False,
    True,
)


class GrpcCollector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.received = []

    def Export(self, request, context):
        self.received.append((dict(context.invocation_metadata()), request))
        return trace_service_pb2.ExportTraceServiceResponse()


def export(url, protocol):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_EXPORTER_OTLP_HEADERS": "token=secret",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
        "OTEL_BSP_MAX_QUEUE_SIZE": "2048.0",
        "no_proxy": "127.0.0.1",
    }
    command, traces = [sys.executable, "-c", EXPORT], messages.encode([TRACE, TRACE])
    assert subprocess.check_output(command, input=traces, env=os.environ | variables, timeout=60).split() == [
        b"2",
        b"0",
    ]


def over_http():
    with Collector() as collector:
        export(collector.url, "http/protobuf")
    parse = trace_service_pb2.ExportTraceServiceRequest.FromString
    return [(headers, parse(gzip.decompress(body))) for headers, body in collector.received]


def over_grpc():
    server, collector = grpc.server(ThreadPoolExecutor(1)), GrpcCollector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        export(f"http://127.0.0.1:{port}", "grpc")
    finally:
        server.stop(None)
    return collector.received


def as_the_sdk_has_them(sent):
    """TRACE's spans. Only the random ids and the clock's origin are taken from those that were sent."""
    ids = {span.name: int.from_bytes(span.span_id) for span in sent} | {"caller": int(TRACE.parent_id, 16)}
    epoch_ns, state = sent[0].start_time_unix_nano - 10**9, TraceState([("a", "1"), ("b", "2")])

    def span(name, parent, began, ended, error="", **rest):
        own, above = (SpanContext(int(TRACE.trace_id, 16), ids[n], n == "caller", None, state) for n in (name, parent))
        times = {"start_time": epoch_ns + int(began * 1e9), "end_time": epoch_ns + int(ended * 1e9)}
        status = Status(StatusCode.ERROR, error) if error else None
        return ReadableSpan(name, own, above, status=status, **times, **rest)

    of_call = {"model_name": "ré", "model_version": "2", "edge.batch_rows": 8, "edge.worker": 0}
    of_request = {"model_name": "ré", "edge.method": "infer", "error.type": "INTERNAL", "edge.calls_left_out": 3}
    made = [
        span("decode", "InferRequest", 1, 1.25),
        span("ré", "InferRequest", 1.25, 1.75, "it broke", attributes=of_call),
        span("queue", "ré", 1.25, 1.375),
        span("run", "ré", 1.5, 1.75),
        span("InferRequest", "caller", 1, 2, "no answer", attributes=of_request, kind=SpanKind.SERVER),
    ]
    return list(encode_spans(made).resource_spans[0].scope_spans[0].spans)


@pytest.mark.parametrize("receive", [over_http, over_grpc])
def test_the_spans_are_those_that_the_sdk_would_send(receive):
    sent = []
    for headers, request in receive():
        ((scoped,),) = [each.scope_spans for each in request.resource_spans]
        assert (headers["token"], scoped.scope.name, scoped.scope.version) == ("secret", "edge", __version__)
        assert len(scoped.spans) <= 4
        sent += scoped.spans
    assert len({span.span_id for span in sent}) == 10
    assert sent == as_the_sdk_has_them(sent[:5]) + as_the_sdk_has_them(sent[5:])


def test_a_malformed_tracestate_is_left_out_and_a_root_may_have_no_parent():
    trace = structs.replace(TRACE, trace_state="no pair", parent_id="")
    spans = trace_pb2.ScopeSpans.FromString(b"".join(spans_of(trace, 0))).spans
    assert [(span.trace_state, span.flags) for span in spans] == [("", 0x100)] * 5
    assert [len(span.parent_span_id) for span in spans] == [8, 8, 8, 8, 0]
