import os
import re
import signal
from pathlib import Path

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from edge.telemetry.exposition import Family, Page, labels
from tests.support import graphs
from tests.support.grpc_calls import connect, failure, request
from tests.support.model_folders import write
from tests.support.scrape import metric, samples
from tests.support.server import Server, outputs_of

ROWS = np.ones((3, 4), np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("counted", "other", "unreadable"):
        graphs.save(graphs.affine(), root / name / "1" / "model.onnx")
    write(root / "unreadable" / "model-config.yaml", "noSuchKey: 1")
    payloads = tmp_path_factory.mktemp("payloads")
    with Server(root, "--torchserve", "--payload-processor", payloads.as_uri(), wait="loaded") as running:
        yield running


def test_counters_follow_requests_over_both_transports(server):
    outputs_of(server.infer("counted", x=ROWS))
    outputs_of(server.infer("counted/versions/1", x=ROWS[:1]))
    with connect(server) as stub:
        stub.ModelInfer(request("counted", np.ones((300, 4))))
    assert server.infer("counted", x=ROWS[:, :2]).status_code == 400

    def value(name, **more):
        return metric(server, name, model="counted", version="1", **more)

    assert [value(f"nv_inference_{name}") for name in ("request_success", "count", "exec_count")] == [3, 304, 3]
    assert value("nv_inference_request_failure", reason="OTHER") == value("nv_inference_request_failure") == 1
    assert value("nv_inference_request_duration_us") >= value("nv_inference_compute_infer_duration_us") > 0
    assert [value("edge_batch_rows_bucket", le=le) for le in ("1.0", "2.0", "4.0", "256.0", "512.0")] == [1, 1, 2, 2, 3]
    assert value("edge_batch_rows_sum") == 304
    assert value("edge_request_duration_seconds_bucket", le="+Inf") == value("edge_request_duration_seconds_count") == 3
    by_version = {
        given["model_version"]: count
        for given, count in samples(server, "ts_inference_requests_total")
        if given["model_name"] == "counted"
    }
    assert by_version == {"default": 3, "1": 1}
    assert metric(server, "ts_inference_latency_microseconds") >= metric(server, "ts_queue_latency_microseconds") > 0
    assert metric(server, "Requests2XX") >= 3 and metric(server, "Requests4XX") >= 1
    server.wait_until(lambda: metric(server, "edge_payload_delivered_calls_total") >= 4)


def test_the_page_parses_has_tritons_names_and_is_all_documented(server):
    outputs_of(server.infer("other", x=ROWS))
    response = server.client.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert all(family.samples for family in text_string_to_metric_families(response.text))
    names = re.findall(r"(?m)^# TYPE (\S+)", response.text)
    assert len(names) == len(set(names))
    assert "# TYPE nv_inference_count counter\nnv_inference_count{" in response.text
    assert not [name for name in names if name.startswith("nv_") and name.endswith("_total")]
    documented = Path(__file__).parents[2].joinpath("docs", "metrics.md").read_text()
    assert [name for name in names if f"`{name}`" not in documented] == []


def test_names_that_callers_invent_never_become_labels(server):
    assert server.infer("invented", x=ROWS).status_code == 404
    assert server.infer("other/versions/31337x", x=ROWS).status_code == 404
    assert server.client.post("/predictions/invented", json=[1]).status_code == 404
    with connect(server) as stub:
        assert failure(stub.ModelInfer, request("invented", ROWS))[0] == "NOT_FOUND"
    assert not re.search("invented|31337x", server.client.get("/metrics").text)


def test_workers_are_shown_by_state_device_and_cause_of_restart(server):
    server.wait_until(lambda: metric(server, "edge_workers", model="other", state="ready") == 1)
    assert metric(server, "edge_workers", model="other") == 1
    (device,) = [given["device"] for given, _ in samples(server, "edge_device_workers") if given["model"] == "other"]
    assert device == server.client.get("/v2/models/other").json()["properties"]["device"]
    assert metric(server, "edge_cpu_fallback_workers", model="other") == (device == "cpu")
    assert metric(server, "edge_model_memory_bytes", model="other") > 10_000_000
    assert metric(server, "edge_worker_restarts_total", model="other") == 0
    os.kill(server.worker_pids("other")[0], signal.SIGKILL)
    server.wait_until(lambda: metric(server, "edge_worker_restarts_total", model="other", cause="crash") == 1)
    server.wait_until(lambda: metric(server, "edge_model_ready", model="other") == 1)


def test_a_model_that_cannot_be_read_is_shown_as_not_ready(server):
    assert metric(server, "edge_model_ready", model="unreadable") == metric(server, "edge_ready") == 0


@pytest.mark.parametrize("port", ["http", "metrics", "torchserve-metrics"])
def test_names_select_metrics_on_every_port(server, port):
    url = f"http://127.0.0.1:{server.ports[port]}/metrics?name[]=edge_ready&name[]=edge_batch_rows&name[]=nothing"
    text = httpx.get(url, trust_env=False, timeout=60).text
    assert set(re.findall(r"(?m)^\w+", text)) == {
        "edge_ready",
        *(f"edge_batch_rows_{s}" for s in ("bucket", "sum", "count")),
    }


def test_any_label_value_survives_the_format():
    page, value = Page(), 'a"b\\n\nc}é'
    page.add(Family("shown", "gauge", "Help"), labels(label=value), 1)
    (family,) = text_string_to_metric_families(page.text().decode())
    assert family.samples[0].labels == {"label": value}
