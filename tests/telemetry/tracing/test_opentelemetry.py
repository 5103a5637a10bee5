"""Traces, stages and slow requests of one real server, whose spans go to an OTLP receiver."""

import os
import re
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tritonclient.grpc
from opentelemetry import propagate
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from bench.collector import Collector
from tests.support import graphs
from tests.support.ensembles import add_ensemble, chain
from tests.support.model_folders import write
from tests.support.python_models import write_python_model
from tests.support.scrape import metric
from tests.support.server import Server, tensor

X = np.ones((2, 4), np.float32)
SLOW_S = 0.2
RELAY = """
def execute(self, requests):
    named = {"model_name": "affine", "requested_output_names": ["y"]}
    calls = [pb_utils.InferenceRequest(inputs=request.inputs(), **named) for request in requests]
    return [pb_utils.InferenceResponse(each.exec().output_tensors()) for each in calls]
"""
RELAY_CONFIG = """max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: 4 }
output { name: "y" data_type: TYPE_FP32 dims: 4 }
"""
HANDLER = f"""
import time
import numpy as np
from edge.handler import Handler

class Sleepy(Handler):
    def preprocess(self, data):
        time.sleep({SLOW_S} * (data == b"slow"))
        return {{"x": np.ones((1, 4), np.float32)}}

    def postprocess(self, outputs):
        return outputs["y"]
"""


@pytest.fixture(scope="module")
def collector():
    with Collector() as opened:
        yield opened


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    root = tmp_path_factory.mktemp("models")
    for name in ("affine", "handled", "held"):
        graphs.save(graphs.affine(), root / name / "1" / "model.onnx")
    write(root / "handled" / "1" / "handler.py", HANDLER)
    write(root / "handled" / "model-config.yaml", "handler: handler.py\nintraOpThreads: 1")
    write(root / "held" / "model-config.yaml", "batchSize: 64\nmaxBatchDelay: 600000\nclientTimeoutInMills: 0")
    write_python_model(root, "relay", RELAY, RELAY_CONFIG)
    add_ensemble(root, "pipeline", chain("affine", "relay"))
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_HEADERS": "token=secret,Authorization: Bearer mistyped",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "1",
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
        "OTEL_RESOURCE_ATTRIBUTES": "site=dock",
        "OTEL_BSP_SCHEDULE_DELAY": "20",
        "no_proxy": "127.0.0.1",
    }
    with Server(root, "--slow-request-ms", SLOW_S * 1000, "--api-key=key", env=variables) as running:
        running.client.headers["authorization"] = "Bearer key"
        yield running


def spans_of(collector, trace_id=None):
    exports = [ExportTraceServiceRequest.FromString(body) for _, body in collector.received]
    found = [span for each in exports for by in each.resource_spans for scope in by.scope_spans for span in scope.spans]
    return [span for span in found if trace_id in (None, span.trace_id.hex())]


def wait_for_trace(server, collector, trace_id):
    """Its spans by their paths from the top, which fails for a span whose parent is missing."""
    server.wait_until(lambda: any(each.name == "InferRequest" for each in spans_of(collector, trace_id)), "the trace")
    by_id = {span.span_id: span for span in spans_of(collector, trace_id)}

    def path(span):
        if span.parent_span_id in (b"", b"\1" * 8):
            return span.name
        parent = by_id[span.parent_span_id]
        assert span.start_time_unix_nano <= span.end_time_unix_nano
        if parent.name != "client":
            assert parent.start_time_unix_nano <= span.start_time_unix_nano, (parent.name, span.name)
            assert span.end_time_unix_nano <= parent.end_time_unix_nano + 1, (parent.name, span.name)
        return f"{path(parent)}/{span.name}"

    paths = {path(span): span for span in by_id.values()}
    assert len(paths) == len(by_id)
    return paths


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


def new_context(flags="01"):
    trace_id = uuid.uuid4().hex
    return trace_id, {"traceparent": f"00-{trace_id}-{'01' * 8}-{flags}"}


def post(server, model, headers, **fields):
    return server.client.post(f"/v2/models/{model}/infer", json={"inputs": [tensor("x", X)], **fields}, headers=headers)


@pytest.mark.parametrize("way", ["http", "grpc", "stream"])
def test_an_instrumented_client_gets_one_connected_trace_through_an_ensemble(server, collector, monkeypatch, way):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    provider, headers = TracerProvider(shutdown_on_exit=False), {"authorization": "Bearer key"}
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{collector.url}/v1/traces")))
    inputs = [tritonclient.grpc.InferInput("x", X.shape, "FP32").set_data_from_numpy(X)]
    with provider.get_tracer("test").start_as_current_span("client") as span:
        propagate.inject(headers)
        with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
            if way == "http":
                assert post(server, "pipeline", headers, id="r-1").status_code == 200
            elif way == "grpc":
                client.infer("pipeline", inputs, request_id="r-1", headers=headers)
            else:
                client.start_stream(lambda result, error: None, headers=headers)
                client.async_stream_infer("pipeline", inputs, request_id="r-1")
                client.stop_stream()
    spans = wait_for_trace(server, collector, f"{span.get_span_context().trace_id:032x}")
    top = "client/InferRequest"
    models = [f"{top}/pipeline/{each}" for each in ("affine", "relay", "relay/affine")]
    expected = {"client", top, f"{top}/decode", f"{top}/pipeline", f"{top}/encode"}
    assert spans.keys() == expected | {f"{model}{stage}" for model in models for stage in ("", "/queue", "/run")}
    assert spans[models[0]].end_time_unix_nano <= spans[models[1]].start_time_unix_nano
    assert attributes(spans[top])["request_id"] == "r-1"
    batch = {"edge.batch_rows": 2, "edge.worker": 0}
    assert attributes(spans[models[0]]) == {"model_name": "affine", "model_version": "1"} | batch


def test_the_standard_variables_reach_the_export(server, collector):
    trace_id, headers = new_context()
    post(server, "affine", headers | {"tracestate": f"vendor=7,long={'x' * 250},past={'y' * 250}"})
    assert wait_for_trace(server, collector, trace_id)["InferRequest"].trace_state == f"vendor=7,long={'x' * 250}"
    sent_headers, body = collector.received[-1]
    resource = attributes(ExportTraceServiceRequest.FromString(body).resource_spans[0].resource)
    assert (sent_headers["token"], resource["site"], resource["service.name"]) == ("secret", "dock", "edge")
    server.wait_for_log("HEADERS is left out")
    assert "mistyped" not in server.log


def test_only_a_sampled_valid_and_admitted_context_is_traced(server, collector):
    before, (trace_id, headers) = len(spans_of(collector)), new_context()
    good = new_context()[1]["traceparent"]
    for header in (good[:-1] + "0", good[:-1] + "2", good.upper(), f"{good}-x", "ff" + good[2:], good[:40], ""):
        assert post(server, "affine", {"traceparent": header}).status_code == 200
    post(server, "affine", {"traceparent": f"00-{'0' * 32}-{'01' * 8}-01"})
    assert post(server, "affine", {"traceparent": good, "authorization": ""}).status_code == 401
    post(server, "affine", headers)
    assert len(wait_for_trace(server, collector, trace_id)) == len(spans_of(collector)) - before


def test_a_failure_is_on_the_spans_that_had_it(server, collector):
    for model, body, status, failed in [
        ("affine", {"inputs": 7}, "INVALID_ARGUMENT", {"InferRequest"}),
        ("absent", {}, "NOT_FOUND", {"InferRequest"}),
        ("held", {"parameters": {"timeout": 1000}}, "UNAVAILABLE", {"InferRequest", "InferRequest/held"}),
    ]:
        trace_id, headers = new_context()
        message = post(server, model, headers, **body).json()["error"]
        spans = wait_for_trace(server, collector, trace_id)
        assert {path: span.status.message for path, span in spans.items() if span.status.code} == dict.fromkeys(
            failed, message
        )
        assert attributes(spans["InferRequest"])["error.type"] == status


def test_a_slow_preprocess_is_its_own_stage_everywhere(server, collector):
    trace_id, headers = new_context()
    response = server.client.post("/predictions/handled", content=b"slow", headers=headers | {"x-request-id": "r-2"})
    timing = {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", response.headers["server-timing"])}
    assert timing.keys() == {"queue", "preprocess", "run", "postprocess"}
    assert timing["preprocess"] >= SLOW_S * 1000

    span = wait_for_trace(server, collector, trace_id)["InferRequest/handled/preprocess"]
    assert span.end_time_unix_nano - span.start_time_unix_nano >= SLOW_S * 0.99e9
    line = server.wait_for_log(f"WARNING slow request model=handled .*{trace_id}")[0]
    assert re.search(r"preprocess_ms=\S+ run_ms=\S+ .*batch_rows=1 worker=0 request_id=r-2", line)

    status = server.client.get("/status").json()
    slow, (model,) = status["slow_requests"][0], [each for each in status["models"] if each["name"] == "handled"]
    assert (slow["trace_id"], slow["status"], model["threads"]) == (trace_id, "OK", 1)
    assert slow["stages"] | {"other_s": 0} == model["totals"]["stages"] | {"other_s": 0}
    assert all(seconds for stage, seconds in slow["stages"].items() if stage != "other_s")
    assert sum(slow["stages"].values()) >= slow["total_s"] - 1e-6
    run_s = slow["stages"]["run_s"]
    assert run_s * 1000 == pytest.approx(timing["run"], abs=0.002)
    assert metric(server, "edge_stage_seconds_total", model="handled", stage="preprocess") >= SLOW_S
    assert metric(server, "nv_inference_compute_input_duration_us", model="handled") >= SLOW_S * 1e6
    assert metric(server, "nv_inference_compute_infer_duration_us", model="handled") == round(run_s * 1e6)


def test_the_wait_for_a_worker_that_gets_no_turn_is_not_the_models_time(server):
    (pid,) = server.worker_pids("affine")
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        try:
            waiting = pool.submit(post, server, "affine", {})
            server.wait_until(lambda: metric(server, "edge_workers", model="affine", state="busy"), "its batch")
            assert post(server, "held", {}, parameters={"timeout": int(SLOW_S * 1e6)}).status_code == 503
        finally:
            os.kill(pid, signal.SIGCONT)
        assert waiting.result().status_code == 200
    slow = server.client.get("/status").json()["slow_requests"][0]
    assert (slow["model"], slow["stages"]["other_s"] > SLOW_S * 0.9) == ("affine", True)
    assert metric(server, "edge_stage_seconds_total", model="affine", stage="other") > SLOW_S * 0.9


def test_callers_that_give_up_are_slow_requests_and_the_log_is_not_flooded(server):
    before, lines = metric(server, "edge_slow_requests_total"), server.log.count("slow request")
    inputs, errors = [tritonclient.grpc.InferInput("x", (1, 4), "FP32").set_data_from_numpy(X[:1])], []
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        for _ in range(60):
            client.async_infer(
                "held", inputs, lambda result, error: errors.append(error), headers={"authorization": "Bearer key"}
            )
        server.wait_until(lambda: metric(server, "nv_inference_pending_request_count", model="held") == 60)
        # Once this one has been slow, so have those that came before it.
        assert post(server, "held", {}, parameters={"timeout": int(SLOW_S * 1.1e6)}).status_code == 503
    server.wait_until(lambda: metric(server, "edge_slow_requests_total") == before + 61, "the count")
    latest = server.client.get("/status").json()["slow_requests"]
    assert {(each["model"], each["status"], each["worker"]) for each in latest} == {("held", "CANCELLED", None)}
    assert all(each["stages"]["queue_s"] > SLOW_S * 0.9 for each in latest)
    assert (len(latest), 0 < server.log.count("slow request") - lines < 30) == (20, True)


def test_a_rate_can_be_set_for_one_model_while_it_runs(server, collector):
    before = len(spans_of(collector))
    shown = server.client.post("/v2/models/affine/trace/setting", json={"trace_rate": "3", "trace_count": "2"}).json()
    assert shown == {
        "trace_level": ["TIMESTAMPS"],
        "trace_rate": "3",
        "trace_count": "2",
        "trace_mode": "opentelemetry",
    }
    for number in range(1, 13):
        post(server, "pipeline", {})
        post(server, "affine", {}, id=str(number))
    trace_id, headers = new_context()
    post(server, "affine", headers, id="last")
    wait_for_trace(server, collector, trace_id)
    roots = [span for span in spans_of(collector)[before:] if span.name == "InferRequest"]
    assert [attributes(span)["request_id"] for span in roots] == ["3", "6", "last"]


def test_a_stuck_collector_or_a_killed_exporter_costs_only_traces(server, collector):
    collector.is_answering.clear()
    for _ in range(5):
        assert post(server, "affine", new_context()[1]).status_code == 200
    server.wait_until(lambda: metric(server, "edge_traces_total", outcome="dropped") == 5, "the drops")
    server.wait_for_log("traces are dropped: the collector did not take them")
    collector.is_answering.set()

    (exporter,) = [each for each in psutil.Process(server.process.pid).children() if "traces" in each.cmdline()]
    os.kill(exporter.pid, signal.SIGKILL)
    server.wait_for_log("the trace exporter was killed")
    trace_id, headers = new_context()
    assert post(server, "affine", headers).status_code == 200 and server.is_ready()
    wait_for_trace(server, collector, trace_id)


def test_a_shutdown_sends_what_is_left(server, collector):
    trace_id, headers = new_context()
    post(server, "affine", headers)
    assert server.stop() == 0
    assert len(spans_of(collector, trace_id)) == 6
