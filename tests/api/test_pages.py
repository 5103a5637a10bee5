"""The status page and the API reference, in headless Chromium against real servers."""

import json
import os
import re
import shutil
import signal

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import graphs
from tests.support.model_folders import write
from tests.support.server import Server

KEY = "sesame"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
HANDLER = f"""
import numpy as np
from edge.handler import BadInput, Handler

class Numbers(Handler):
    def __init__(self, context):
        if context.options.get("fail"):
            raise ValueError({MARKUP!r})

    def preprocess(self, data):
        if not data.isdigit():
            raise BadInput({MARKUP!r})
        return {{"x": np.full((1, 4), int(data), np.float32)}}

    def postprocess(self, outputs):
        return f"it is {{outputs['y'][0, 0]:g}}"
"""
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("affine", "files", "hostile"):
        graphs.save(graphs.affine(), root / name / "model.onnx")
    for name, options in (("files", ""), ("hostile", "handlerOptions: {fail: true}")):
        write(root / name / "handler.py", HANDLER)
        write(root / name / "model-config.yaml", f"handler: handler.py\n{options}")
    graphs.save(graphs.cnn(("n", 3, 32, 32)), root / "lazy/model.onnx")
    write(root / "lazy/model-config.yaml", "minWorkers: 0")
    flags = ("--api-key", KEY, "--id", MARKUP, "--no-allow-grpc")
    with Server(root, *flags, wait="loaded", headers={"authorization": f"Bearer {KEY}"}) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """Fails its test if a script throws, the policy blocks something, or anything is asked of another host."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


def enter_key(page, key):
    page.get_by_label("This server needs its API key").fill(key)
    page.get_by_role("button", name="Continue").click()


@pytest.fixture
def status_page(page, server):
    page.goto(server.url)
    enter_key(page, KEY)
    return page


def row(page, model):
    return page.locator(f'[data-model="{model}/1"]')


def send(page, status):
    page.click("#try-send")
    expect(page.locator("#try-status")).to_have_text(status)
    return page.text_content("#try-reply")


def test_pages_need_no_key_and_come_with_a_strict_policy(server):
    for path in ("/", "/docs", "/static/status.js"):
        response = server.client.get(path, headers={"authorization": ""})
        policy = response.headers["content-security-policy"]
        assert response.status_code == 200 and "default-src 'none'" in policy and "unsafe" not in policy
    for path in ("/static/absent.js", "/static/..%2Fpages.py", "/static/%2E%2E"):
        assert server.client.get(path).status_code == 404


def test_it_shows_nothing_until_the_right_key_and_keeps_that_for_the_tab(page, server):
    page.goto(server.url)
    enter_key(page, "wrong")
    expect(page.get_by_text("The server refused that key.")).to_be_visible()
    assert "affine" not in page.content()
    enter_key(page, f" {KEY} ")
    expect(row(page, "affine")).to_contain_text("ready")
    page.reload()
    expect(row(page, "affine")).to_contain_text(re.compile(r"cpu\d+ MiB"))
    assert KEY not in page.url + page.content() + page.evaluate("JSON.stringify([localStorage, document.cookie])")


def test_names_and_errors_are_only_text(status_page):
    page = status_page
    for shown in (row(page, "hostile"), page.locator("#problem"), page.locator("#facts")):
        expect(shown).to_contain_text(MARKUP)
    page.select_option("#try-model", "files/1")
    page.set_input_files("#try-file", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"no number"})
    assert MARKUP in json.loads(send(page, "400"))["message"]
    assert (page.title(), page.locator("img[src=x], b:text-is('bold')").count()) == ("Edge", 0)


def test_the_browser_itself_refuses_markup_from_a_string(browser, server):
    page = browser.new_page()
    page.goto(server.url)
    assert page.evaluate("try { document.body.innerHTML = '<b></b>' } catch (error) { error.name }") == "TypeError"
    page.close()


def test_the_box_is_filled_from_the_signature_and_keeps_what_is_typed(status_page):
    page = status_page
    page.select_option("#try-model", "affine/1")
    filled = page.input_value("#try-body")
    assert json.loads(filled) == {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1] * 4}]}
    page.fill("#try-body", filled.replace("[1, 1, 1, 1]", "[0, 1, 2, NaN]"))
    for _ in range(2):
        page.wait_for_event("requestfinished")
    assert json.loads(send(page, "200"), parse_constant=str)["outputs"][0]["data"] == [1, 3, 5, "NaN"]


def test_a_handler_model_is_tried_with_a_file(status_page):
    page = status_page
    page.select_option("#try-model", "files/1")
    expect(page.locator("#try-body")).to_be_hidden()
    page.set_input_files("#try-file", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"20"})
    assert send(page, "200") == "it is 41"


def test_an_on_demand_model_is_loaded_when_asked_and_its_large_input_filled_in(status_page):
    page = status_page
    page.select_option("#try-model", "lazy/1")
    expect(row(page, "lazy")).to_contain_text("on demand")
    page.get_by_role("button", name="Load").click()
    expect(page.locator("#try-body")).to_be_visible()
    assert "data" not in json.loads(page.input_value("#try-body"))["inputs"][0]
    page.click("#try-send")
    expect(page.locator("#try-reply")).to_contain_text('"model_version"')


def test_charts_follow_traffic_and_a_restart_shows_its_cause(status_page, server):
    page = status_page
    page.select_option("#charted", "affine/1")

    def figures_under_traffic():
        assert server.infer("affine", x=np.ones((5, 4), np.float32)).status_code == 200
        shown = page.locator("[data-figure]").evaluate_all("all => all.map(b => [b.dataset.figure, b.textContent])")
        figures = dict(shown)
        return figures["rows"] == "5" and figures

    figures = server.wait_until(figures_under_traffic)
    assert figures["answered"] != "0" and figures["p50"][0].isdigit() and figures["failed"] == "0"
    assert page.locator("#charts path.line").count() >= 5
    os.kill(server.worker_pids("affine")[0], signal.SIGKILL)
    expect(row(page, "affine")).to_contain_text(re.compile("1 crash.*SIGKILL"))


def test_figures_are_worked_out_from_the_totals(status_page):
    parts = [
        {"successes": 90, "failures": 4, "runs": 10, "rows": 90, "latencies": [0, 90, 0, 0], "queued": 1},
        {"successes": 10, "failures": 0, "runs": 10, "rows": 10, "latencies": [0, 0, 10, 0], "queued": 2},
    ]
    script = "async (parts) => (await import('/static/traffic.js')).summarise(parts, 2, [0.001, 0.01, 0.02])"
    expected = {"answered": 50, "failed": 2, "p50": 6, "p99": 19, "rows": 5, "queued": 3}
    assert status_page.evaluate(script, parts) == pytest.approx(expected)


def test_without_a_key_it_opens_at_once_and_says_when_the_server_is_gone(page, tmp_path):
    with Server(tmp_path, "--enable-model-api", "--no-allow-grpc") as server:
        page.goto(server.url)
        expect(page.get_by_text("No model is served.")).to_be_visible()
        expect(page.locator("#readiness")).to_have_text("ready")
    expect(page.locator("#readiness")).to_have_text("unreachable")


def test_the_reference_shows_every_operation_and_links_to_types(page, server):
    page.goto(f"{server.url}/docs")
    enter_key(page, KEY)
    paths = server.client.get("/openapi.json").json()["paths"]
    expect(page.locator("details")).to_have_count(sum(len(set(methods) - {"head"}) for methods in paths.values()))
    infer = page.locator("details", has_text="/v2/models/{model}/infer")
    infer.locator("summary").click()
    infer.get_by_role("link", name="InferenceRequest").click()
    expect(page.locator(".type:target")).to_contain_text("[InferenceTensor]")
