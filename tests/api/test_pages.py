"""The status page and the API reference, in headless Chromium against real servers."""

import json
import os
import re
import shutil
import signal
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import detectors, graphs, speaker, text_models
from tests.support.ensembles import add_ensemble, chain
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
LONG_NAME = "a_model_of_the_" + "northern_pumping_station_" * 3 + "x" * 15
PHOTO = {
    "name": "a.jpg",
    "mimeType": "image/jpeg",
    "buffer": detectors.photo((256, 128), (160, 16, 240, 80), "JPEG", 6),
}
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def sites():
    """Two other origins. Each has only an error page, which is enough to run a script in."""
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as site:
        Thread(target=site.serve_forever, daemon=True).start()
        yield [f"http://{host}:{site.server_port}" for host in ("127.0.0.1", "localhost")]
        site.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, sites):
    root = tmp_path_factory.mktemp("models")
    for name in ("affine", "files", "hostile"):
        graphs.save(graphs.affine(), root / name / "model.onnx")
    for name, options in (("files", ""), ("hostile", "handlerOptions: {fail: true}")):
        write(root / name / "handler.py", HANDLER)
        write(root / name / "model-config.yaml", f"handler: handler.py\n{options}")
    graphs.save(graphs.cnn(("n", 3, 32, 32)), root / "lazy/model.onnx")
    write(root / "lazy/model-config.yaml", "minWorkers: 0")
    graphs.save(graphs.affine(), root / "speaker/model.onnx")
    write(root / "speaker/handler.py", speaker.HANDLER)
    write(root / "speaker/model-config.yaml", "handler: handler.py")
    graphs.save(detectors.yolo("yolov8", names=repr(["cat", MARKUP, "fox"])), root / "yolo/model.onnx")
    write(root / "yolo/model-config.yaml", "handler: object_detector")
    graphs.save(graphs.sum_and_difference(), root / "steps/model.onnx")
    write(root / "steps/model-config.yaml", "state: {b: sum}")
    add_ensemble(root, "twice", chain("affine", "affine"))
    config = {"architectures": ["ViTForImageClassification"], "id2label": {0: "red", 1: "blue"}}
    for name, graph, files in [
        ("colours", detectors.classifier(), {"config.json": config}),
        ("embedder", text_models.embedder(), text_models.EMBEDDER_FILES),
        ("moods", text_models.scorer(3), text_models.scorer_files("x", MARKUP, "z")),
        ("ranker", text_models.scorer(1), text_models.scorer_files("LABEL_0")),
    ]:
        if "tokenizer_config.json" in files:
            files = files | {"tokenizer_config.json": {"model_max_length": 64}}
        text_models.write_model(root / name, graph, files)
    write(root / LONG_NAME / "model.onnx", "no graph")
    flags = ("--api-key", KEY, "--id", MARKUP, "--no-allow-grpc", "--enable-model-api", "--load-model", "*")
    flags += ("--cors-origin", sites[0], "--slow-request-ms", 0.001)
    with Server(root, *flags, wait="loaded", headers={"authorization": f"Bearer {KEY}"}) as server:
        server.root = root
        yield server


@pytest.fixture(scope="module")
def browser():
    # The first is the same engine without the browser's own windows, which cost more than the pages do.
    programs = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, programs)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def tab(browser):
    """One for all tests, since each new one is a process."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    page.on(
        "request", lambda request: re.match(r"(blob:)?http://127.0.0.1:", request.url) or faults.append(request.url)
    )
    return page, faults


@pytest.fixture
def page(tab):
    """Fails its test if a script throws, the policy blocks something, or anything is asked of another host."""
    page, faults = tab
    faults.clear()
    yield page
    page.set_viewport_size({"width": 1280, "height": 720})
    assert faults == []


def enter_key(page, key):
    page.get_by_label("This server needs its API key").fill(key)
    page.get_by_role("button", name="Continue").click()


@pytest.fixture
def status_page(page, server):
    open_page(page, server.url)
    return page


def open_page(page, url):
    page.goto(url)
    if not page.evaluate("sessionStorage.length"):
        enter_key(page, KEY)
    expect(page.locator("main h2:visible").last).to_be_visible()


def row(page, model):
    return page.locator(f'[data-model="{model}/1"]')


def send(page, status):
    page.press("#try-send", "Enter")
    expect(page.locator("#try-status")).to_have_text(status)
    return page.text_content("#try-reply")


def example(page, method, path):
    """Opens an operation of the reference."""
    details = page.locator("details", has=page.locator(f'summary:has(.badge:text-is("{method}"))'))
    details = details.filter(has=page.locator("summary code").filter(has_text=re.compile(f"^{re.escape(path)}$")))
    details.locator("summary").click()
    return details.locator("form")


def test_pages_need_no_key_and_come_with_a_strict_policy(server):
    for path in ("/", "/docs", "/static/status.js"):
        response = server.client.get(path, headers={"authorization": ""})
        policy = response.headers["content-security-policy"]
        assert response.status_code == 200 and "default-src 'none'" in policy and "unsafe" not in policy
    for path in ("/static/absent.js", "/static/..%2Fpages.py", "/static/%2E%2E"):
        assert server.client.get(path).status_code == 404


def test_it_shows_nothing_until_the_right_key_and_keeps_that_for_the_tab(page, server):
    page.goto(server.url)
    page.evaluate("sessionStorage.clear()")
    page.reload()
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


def test_it_shows_time_by_stage_and_slow_requests(status_page, server):
    assert server.client.post("/predictions/files", content=b"3").status_code == 200
    body = {"id": MARKUP, "inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 4], "data": [1] * 8}]}
    assert server.client.post("/v2/models/affine/infer", json=body).status_code == 200
    slow = status_page.locator("#slow-list li").first
    expect(slow).to_contain_text(f"2 rows on worker 0 · id {MARKUP}")
    expect(slow).to_contain_text(re.compile(r"^affine/1 [\d.]+ m?s.*queue [\d.]+ m?s"))
    stages = status_page.locator("#stage-list li", has_text="files/1")
    expect(stages).to_contain_text(re.compile(r"runs on \d+ thread.*preprocess [\d.]+ m?s.*run .*postprocess "))
    widths = [part.bounding_box()["width"] for part in stages.locator("rect").all()]
    assert len(widths) >= 7 and sum(widths) == pytest.approx(stages.locator("svg").bounding_box()["width"], abs=2)
    assert status_page.locator("img[src=x], b:text-is('bold')").count() == 0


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
    page.fill("#try-body", "3")
    assert send(page, "200") == "it is 7"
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


def test_the_box_opens_on_a_ready_model_though_a_failed_one_sorts_first(status_page):
    expect(status_page.locator("#try-model option").first).to_have_text(f"{LONG_NAME}/1")
    expect(status_page.locator("#try-model")).to_have_value("affine/1")


def test_what_is_typed_is_sent_as_it_is(status_page):
    page = status_page
    large = '{"name": "x", "datatype": "FP32", "shape": [1, 2000]'
    for typed in ('"data": 0', '"data": null', '"data": [9007199254740993, NaN, "}"]'):
        rest = f'}}, {{"name": "id", "datatype": "INT64", "shape": [1], {typed}}}], "outputs": [{{"name": "y"}}]}}'
        page.fill("#try-body", f'{{"inputs": [{large}{rest}')
        with page.expect_request("**/infer") as sent:
            page.click("#try-send")
        assert sent.value.post_data == f'{{"inputs": [{large}, "data": [{",".join("1" * 2000)}]{rest}'


def test_a_reply_clears_and_waits_while_the_body_and_the_focus_stay(status_page):
    page, held = status_page, []
    typed = page.input_value("#try-body").replace("[1, 1, 1, 1]", "[4, 3, 2, 1]")
    page.fill("#try-body", typed)
    page.press("#try-send", "Enter")
    expect(page.locator("#try-status")).to_have_text("200")
    page.route("**/infer", lambda route: held.append(route))
    page.keyboard.press("Enter")
    expect(page.locator("#try-status")).to_have_text("waiting")
    expect(page.locator("#try-reply")).to_be_empty()
    expect(page.locator("#try-send")).to_be_focused()
    page.unroute("**/infer")
    assert "[9" in send(page, "200")
    page.select_option("#try-model", "files/1")
    expect(page.locator("#try-status")).to_be_hidden()
    expect(page.locator("#try-reply")).to_be_empty()
    page.select_option("#try-model", "affine/1")
    assert page.input_value("#try-body") == typed


def test_details_open_by_keyboard_and_keep_the_focus_as_figures_change(status_page, server):
    page, model = status_page, row(status_page, "speaker")
    model.get_by_role("button").press("Enter")
    expect(model).to_contain_text(f"pid {server.worker_pids('speaker')[0]}")
    assert server.client.get("/predictions/speaker?seconds=%FF").status_code == 400
    expect(model.locator("[data-column=Failed]")).to_have_text("1")
    page.keyboard.press("Enter")
    expect(model).not_to_contain_text("pid")


#: The texts that are cut off or leave the screen, and the short words that are split between lines.
UNREADABLE = """() => {
  const found = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
  while (texts.nextNode()) {
    const node = texts.currentNode, parent = node.parentElement;
    if (!parent.checkVisibility() || parent.closest("option, textarea")) continue;
    for (const word of node.data.matchAll(/[a-z]{2,20}/gi)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      const parts = range.getClientRects(), block = parent.closest("p, td, th, li, summary, body");
      const isCut = parts[0]?.right > innerWidth || block.scrollHeight > block.clientHeight + 2;
      if (parts.length > 1 || isCut) found.push(word[0]);
    }
  }
  return document.documentElement.scrollWidth > innerWidth ? ["the page", ...found] : found;
}"""


def test_both_pages_are_readable_on_a_phone(status_page, server):
    page = status_page
    page.set_viewport_size({"width": 390, "height": 800})
    page.select_option("#try-model", f"{LONG_NAME}/1")
    row(page, "affine").get_by_role("button").click()
    assert len(LONG_NAME) == 105 and LONG_NAME in page.inner_text("#try-path")
    assert page.evaluate(UNREADABLE) == []
    page.goto(f"{server.url}/docs")
    expect(example(page, "POST", "/v2/models/{model}/versions/{version}/infer")).to_be_visible()
    assert page.evaluate(UNREADABLE) == []


def test_a_dropped_photo_gets_its_boxes_drawn_on_it(status_page):
    page = status_page
    page.select_option("#try-model", "yolo/1")
    script = """(bytes) => {
      const dropped = new DataTransfer();
      dropped.items.add(new File([new Uint8Array(bytes)], "a.jpg", { type: "image/jpeg" }));
      return dropped;
    }"""
    page.dispatch_event(".drop", "drop", {"dataTransfer": page.evaluate_handle(script, list(PHOTO["buffer"]))})
    expect(page.locator(".box")).to_have_text(["fox 0.30", f"{MARKUP} 0.90"])
    frame, box = page.locator(".picture canvas").bounding_box(), page.locator(".box").last.bounding_box()
    drawn = np.array([box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"]]) * 256 / frame["width"]
    assert drawn == pytest.approx([160, 16, 80, 64], abs=2) and frame["width"] == pytest.approx(
        2 * frame["height"], abs=2
    )
    page.fill("#try-threshold", "0.5")
    send(page, "200")
    expect(page.locator(".bars li")).to_have_text([re.compile(re.escape(MARKUP))])
    assert (page.locator(".box").count(), page.locator("img[src=x]").count()) == (1, 0)


def test_boxes_are_only_listed_for_a_photo_that_the_browser_would_not_turn(status_page):
    status_page.select_option("#try-model", "yolo/1")
    for orientation, drawn in ((1, 2), (6, 0)):
        file = detectors.photo((256, 128), (160, 16, 240, 80), "WEBP", orientation)
        with status_page.expect_response("**/predictions/**"):
            status_page.set_input_files("#try-file", {"name": "a.webp", "mimeType": "image/webp", "buffer": file})
        expect(status_page.locator(".bars li").first).to_contain_text("at 160, 16")
        assert status_page.locator(".box").count() == drawn


def test_labels_rankings_and_vectors_are_drawn(status_page):
    page, shown = status_page, status_page.locator(".bars li > span")
    page.select_option("#try-model", "colours/1")
    page.set_input_files("#try-file", PHOTO)
    expect(shown).to_have_text(["blue", "red"])
    page.select_option("#try-way", "tensors")
    assert json.loads(send(page, "200"))["outputs"][0]["name"] == "logits"
    for model, text, expected in [
        ("ranker", "b\n\na a\n<i>!</i> a", ["a a", "<i>!</i> a", "b"]),
        ("moods", "b", [MARKUP, "z", "x"]),
        ("embedder", "a\nb", ["a", "b"]),
    ]:
        page.select_option("#try-model", f"{model}/1")
        page.fill("#try-body", text)
        send(page, "200")
        expect(shown).to_have_text(expected)
    likeness = text_models.embedding("a") @ text_models.embedding("b")
    expect(page.locator(".bars b")).to_have_text(["1.000", f"{likeness:.3f}"])


PLAYED = "async (sound) => { await sound.play(); return sound.duration; }"


def test_a_sound_plays_on_the_page(status_page):
    page = status_page
    page.select_option("#try-model", "speaker/1")
    page.fill("#try-query", "seconds=2")
    send(page, "200")
    assert page.locator("audio").evaluate(PLAYED) == 2


def test_opened_by_itself_a_sound_plays_and_markup_runs_nothing(browser, server):
    page = browser.new_page(extra_http_headers={"authorization": f"Bearer {KEY}"})
    page.goto(f"{server.url}/predictions/speaker?seconds=3")
    server.wait_until(lambda: page.evaluate("document.querySelector('video')?.duration") == 3, "the sound")
    script = "<script>sessionStorage.ran = 1</script>"
    for kind, echo in (
        ("text/html", script),
        ("image/svg%2Bxml", f"<svg xmlns='http://www.w3.org/2000/svg'>{script}</svg>"),
    ):
        page.goto(f"{server.url}/predictions/speaker?type={kind}&echo={echo}")
        assert page.evaluate("[document.querySelectorAll('script').length, sessionStorage.length]") == [1, 0]
    page.close()


def test_only_an_allowed_page_reads_inference_and_it_reads_nothing_else(browser, server, sites):
    script = """([url, key]) => Promise.all(
      [["predictions/affine", key], ["predictions/affine", ""], ["v2/repository/index", key]].map(([path, key]) =>
        fetch(`${url}/${path}`, { method: "POST", body: "[1, 2, 3, 4]", headers: { Authorization: `Bearer ${key}` } })
          .then((reply) => [reply.status, reply.headers.has("x-request-id")], () => "blocked")))"""
    page = browser.new_page()
    for origin, expected in zip(sites, ([[200, True], [401, True], "blocked"], ["blocked"] * 3), strict=True):
        page.goto(origin)
        assert page.evaluate(script, [server.url, KEY]) == expected
    page.close()


def test_an_ensemble_shows_its_members_and_can_be_tried(status_page):
    page = status_page
    expect(row(page, "twice")).to_contain_text(re.compile("readyensemble.*Runs affine$"))
    page.select_option("#try-model", "twice/1")
    assert json.loads(send(page, "200"))["outputs"][0]["data"] == [7] * 4


def test_a_model_with_state_is_tried_with_a_sequence_of_one_step(status_page):
    status_page.select_option("#try-model", "steps/1")
    assert json.loads(send(status_page, "200"))["outputs"][-1]["data"] == [1] * 4


def test_a_failed_update_shows_why_and_what_is_still_served(status_page, server):
    page, config = status_page, server.root / "files/model-config.yaml"
    good = config.read_text()
    config.write_text(good + "handlerOptions: {fail: true}")
    assert server.client.post("/v2/repository/models/files/load").status_code >= 400
    update = page.locator("[data-update=files]")
    expect(update).to_contain_text(re.compile(f"failed to update.*Still serving version 1.*{re.escape(MARKUP)}"))
    expect(row(page, "files")).to_contain_text("ready")
    config.write_text(good)
    assert server.client.post("/v2/repository/models/files/load").status_code == 200
    expect(update).to_be_hidden()


def test_a_split_and_its_shadow_show_with_names_as_text(status_page, server):
    for version in (1, 2):
        scale = graphs.node("Mul", ["x", "k"], [MARKUP])
        graph = graphs.build([scale], [graphs.value("x")], [graphs.value(MARKUP)], k=float(version))
        graphs.save(graph, server.root / f"two/{version}/model.onnx")
    expect(status_page.locator("#splits")).to_be_hidden()
    server.client.post("/v2/repository/models/two/load").raise_for_status()
    server.client.put("/models/two/traffic", json={"weights": {"1": 1, "2": 0}, "shadow": "2"}).raise_for_status()
    for value in (0, 0, 0, 1):
        server.infer("two", x=np.full((1, 4), value, np.float32))
    shown = status_page.locator('[data-split="two"]')
    expect(shown).to_contain_text(re.compile(r"version 1100%version 20%Shadow: version 2 75% agree 4 compared"))
    expect(shown).to_contain_text(f"Latest: output '{MARKUP}' differs")
    expect(shown.locator("tbody tr")).to_have_text([re.compile(rf"{side}0[\d.]+") for side in ("Live", "Shadow")])
    assert shown.locator("img").count() == 0
    server.client.delete("/models/two/traffic").raise_for_status()
    expect(status_page.locator("#splits")).to_be_hidden()
    server.client.post("/v2/repository/models/two/unload").raise_for_status()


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


def test_without_a_key_it_opens_at_once_and_follows_the_server_through_a_restart_with_one(page, tmp_path):
    with Server(tmp_path, "--enable-model-api", "--no-allow-grpc") as server:
        page.goto(server.url)
        expect(page.get_by_text("No model is served.")).to_be_visible()
        expect(page.locator("#readiness")).to_have_text("ready")
    expect(page.locator("#readiness")).to_have_text("unreachable")
    with Server(
        tmp_path, "--enable-model-api", "--no-allow-grpc", "--api-key", KEY, "--http-port", server.ports["http"]
    ):
        expect(page.locator("#readiness")).to_have_text("needs the key")
        expect(page.locator("#problem")).to_be_hidden()
        enter_key(page, f"Bearer {KEY}")
        expect(page.locator("#readiness")).to_have_text("ready")


def test_the_reference_shows_every_operation_and_links_to_types(page, server):
    open_page(page, f"{server.url}/docs/")
    paths = server.client.get("/openapi.json").json()["paths"]
    expect(page.locator("details")).to_have_count(sum(len(set(methods) - {"head"}) for methods in paths.values()))
    infer = page.locator("details", has_text="/v2/models/{model}/infer")
    infer.locator("summary").click()
    infer.get_by_role("link", name="InferenceRequest").click()
    expect(page.locator(".type:target")).to_contain_text("[InferenceTensor]")


#: Opens and sends each example in turn. Gives each one's path and status, and whether it asked before sending.
SEND_EXAMPLES = """async () => {
  const until = async (read) => { while (!read()) await new Promise((go) => setTimeout(go, 10)); return read(); };
  const results = [];
  const hasBody = (each) => [...each.querySelectorAll("h3")].some((title) => title.textContent === "Body");
  // A model is unloaded last, because the others use it.
  const all = [...document.querySelectorAll("details")].filter(hasBody);
  const pathOf = (details) => details.querySelector("summary code").textContent;
  for (const details of all.sort((a, b) => pathOf(a).endsWith("unload") - pathOf(b).endsWith("unload"))) {
    let asked = false;
    window.confirm = () => (asked = true);
    details.open = true;
    const form = await until(() => details.querySelector("form"));
    form.requestSubmit();
    results.push([pathOf(details), await until(() => Number(form.querySelector("[role=status]").textContent)), asked]);
    details.open = false;
  }
  return results;
}"""


def test_every_route_with_a_body_has_an_example_that_works(page, server):
    open_page(page, f"{server.url}/docs")
    results = page.evaluate(SEND_EXAMPLES)
    assert server.client.post("/v2/repository/models/affine/load").status_code == 200
    paths = server.client.get("/openapi.json").json()["paths"]
    assert len(results) == sum("requestBody" in each for methods in paths.values() for each in methods.values())
    # Only a client can make a region of shared memory.
    assert [(path, status) for path, status, _ in results if status > 202 and "sharedmemory" not in path] == []
    asks = {path.rpartition("/")[2]: asked for path, _, asked in results}
    assert (asks["unload"], asks["infer"]) == (True, False)


def test_an_example_copied_as_curl_runs_in_a_shell(page, server):
    open_page(page, f"{server.url}/docs")
    form = example(page, "POST", "/v2/models/{model}/infer")
    body = form.get_by_label("Request body")
    body.fill(body.input_value().replace("{", """{"id": "it's $HOME",""", 1))
    form.get_by_role("button", name="Copy as curl").click()
    command = form.locator(".command").text_content()
    ran = subprocess.run(command, shell=True, capture_output=True, env=os.environ | {"EDGE_API_KEY": KEY}, check=True)
    assert KEY not in command and json.loads(ran.stdout)["id"] == "it's $HOME"
