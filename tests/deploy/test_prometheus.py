import json
import re
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.certificates import make_certificate
from tests.support.nvml import build_driver
from tests.support.server import Server

RULES = Path(__file__).parents[2] / "deploy/prometheus/alerts.yaml"
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((RULES.parents[1] / "grafana/edge.json").read_text())
QUERIES = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
MODEL = 'model="m",version="1"'
READY = {f"edge_model_ready{{{MODEL}}}": "1x30"}
SUCCESSES = {f"nv_inference_request_success{{{MODEL}}}": "0+100x30"}
CALLS = 'edge_payload_{}_calls_total{{processor="p"}}'

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Prometheus")


def failures(**per_minute):
    series = {f'nv_inference_request_failure{{{MODEL},reason="{why}"}}': f"0+{n}x30" for why, n in per_minute.items()}
    return READY | SUCCESSES | series


def restarts(**values):
    return {f'edge_worker_restarts_total{{{MODEL},cause="{cause}"}}': value for cause, value in values.items()}


def queue(mean_s):
    return SUCCESSES | {f"nv_inference_queue_duration_us{{{MODEL}}}": f"0+{round(mean_s * 1e8)}x30"}


#: For each alert: series with a sample each minute that must fire it at minute 20, then others that must not.
CASES = {
    "EdgeDown": [{'up{job="edge"}': "0x30"}, {'up{job="edge"}': "1x19 0"}, {'up{job="other"}': "0x30"}],
    "EdgeModelNotReady": [{f"edge_model_ready{{{MODEL}}}": values} for values in ("1x10 0x20", "1x17 0x9")],
    "EdgeUpdateFailed": [{'edge_model_update_failed{model="m"}': values} for values in ("0x10 1x20", "0x17 1x9")],
    "EdgeWorkersRestarting": [restarts(crash="0x10 2x20", hang="0x10 2x20"), restarts(crash="50x10 51x20")],
    "EdgeCpuFallback": [{f"edge_cpu_fallback_workers{{{MODEL}}}": values} for values in ("1x30", "0x30")],
    "EdgeRequestsFailing": [failures(REJECTED=3, BACKEND=3), failures(REJECTED=4), failures(BACKEND=0, OTHER=90)],
    "EdgeQueueSlow": [READY | queue(1.1), READY | queue(0.9), queue(5)],
    "EdgeCertificateExpiring": [{"edge_certificate_expiry_timestamp_seconds": f"{days * 86400}x30"} for days in (6, 8)],
    "EdgeCredentialReloadFailed": [
        {'edge_credential_reload_failed{credential="api_key"}': values} for values in ("0x10 1x20", "0x17 1x9")
    ],
    "EdgePayloadsLost": [
        {CALLS.format("dropped"): values, CALLS.format("failed"): "0x30"} for values in ("0+1x30", "0x17 9x9")
    ],
}


@needs_promtool
def test_promtool_accepts_the_rules():
    subprocess.run(["promtool", "check", "rules", "--lint-fatal", RULES], check=True)


@needs_promtool
def test_each_alert_fires_on_its_fault_and_not_on_a_near_miss(tmp_path):
    assert CASES.keys() == ALERTS.keys()
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)',
                    "eval_time": "20m",
                    "exp_samples": [{"labels": "{}", "value": int(series is cases[0])}],
                }
            ],
        }
        for alert, cases in CASES.items()
        for series in cases
    ]
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "tests.yaml"], check=True)


@pytest.fixture(scope="module")
def scrape(tmp_path_factory):
    """Of a real server that has every optional part."""
    folder = tmp_path_factory.mktemp("server")
    certificate, key = make_certificate(folder)
    flags = ("--payload-processor", "logger://*", "--tls-cert", certificate, "--tls-key", key)
    with Server(*flags, env=build_driver(folder), verify=ssl.create_default_context(cafile=certificate)) as server:
        return server.wait_until(lambda: "nv_gpu_" in (text := server.client.get("/metrics").text) and text)


def test_a_real_server_has_every_metric_and_label_that_the_rules_use(scrape):
    for alert, rule in ALERTS.items():
        if alert == "EdgeDown":  # `up` is Prometheus's own.
            continue
        names = re.findall(r"\b(?:edge|nv)_\w+", rule["expr"])
        series = {name: "\n".join(re.findall(rf"(?m)^{name}[{{ ].*", scrape)) for name in names}
        assert series and all(series.values()), (alert, series)
        for label in re.findall(r"(?:\$labels\.|without \()(\w+)", str(rule)):
            assert f'{label}="' in series[names[0]], (alert, label)
        for name, label, choices in re.findall(r'(\w+)\{(\w+)=~"(.*?)"', rule["expr"]):
            assert all(f'{label}="{choice}"' in series[name] for choice in choices.split("|")), (alert, choices)


def test_a_real_server_has_every_metric_and_label_that_the_dashboard_uses(scrape):
    variables = [{"expr": each["query"]} for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    assert len(QUERIES) > 20 and variables
    # A divisor that is one number has none of the labels.
    parts = [query | {"expr": query["expr"].partition(" / scalar")[0]} for query in QUERIES]
    parts += [{"expr": divisor} for query in QUERIES if (divisor := query["expr"].partition(" / scalar")[2])]
    for query in parts + variables:
        names = re.findall(r"(\w+)\{", query["expr"]) + re.findall(r"label_values\((\w+),", query["expr"])
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query["expr"])))
        matched, shown = re.findall(r"(\w+)=~", query["expr"]), re.findall(r"{{(\w+)}}", query.get("legendFormat", ""))
        assert names and (not grouped or set(shown) <= set(grouped)), query
        for name in names:
            series = re.search(rf"(?m)^{name}[{{ ].*", scrape)
            assert series, name
            # Prometheus adds `instance`.
            assert {*grouped, *matched, *shown} <= {"instance", *re.findall(r'(\w+)="', series[0])}, query


@needs_promtool
def test_promtool_accepts_the_dashboards_queries(tmp_path):
    rules = [{"record": f"q{at}", "expr": re.sub(r"\$__\w+", "5m", each["expr"])} for at, each in enumerate(QUERIES)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yaml"], check=True)
