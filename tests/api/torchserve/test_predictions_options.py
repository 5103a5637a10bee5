"""What a request to `/predictions` can carry besides its file, what a reply can be, and which pages may call it."""

import base64
import io
import json
import wave

import numpy as np
import pytest
from huggingface_hub import InferenceClient

from edge.core.errors import StartupError
from edge.tools.serve_settings import settle
from tests.support import detectors, graphs, speaker
from tests.support.model_folders import write
from tests.support.server import Server, outputs_of
from tests.support.text_models import write_model

KEY, PAGE = "sesame", "https://app.example"
PHOTO = detectors.photo((128, 64), (80, 8, 120, 40))
ENCODED = base64.b64encode(PHOTO).decode()
LOGITS = np.log([[0.01, 0.9, 0.09], [0.6, 0.1, 0.3]])
#: Models with no handler.
FOUND = {
    "detr": (detectors.detr(LOGITS), "DetrForObjectDetection", "detr"),
    "unknown": (detectors.detr(LOGITS), "NewForObjectDetection", "new"),
    "vit": (detectors.classifier(), "ViTForImageClassification", "vit"),
}
ASKING = {"origin": PAGE, "access-control-request-method": "POST", "authorization": ""}


@pytest.fixture(scope="module", params=["--express", "--no-express"])
def server(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("plain", "speaker", "idle"):
        graphs.save(graphs.affine(), root / name / "model.onnx")
    write(root / "idle/model-config.yaml", "minWorkers: 0")
    write(root / "speaker/handler.py", speaker.HANDLER)
    write(root / "speaker/model-config.yaml", "handler: handler.py")
    graphs.save(detectors.yolo("yolov8", names="['cat', 'dog', 'fox']"), root / "yolo/model.onnx")
    write(root / "yolo/model-config.yaml", "handler: object_detector")
    for name, (graph, architecture, model_type) in FOUND.items():
        config = {"architectures": [architecture], "model_type": model_type, "id2label": {0: "cat", 1: "dog"}}
        write_model(root / name, graph, {"config.json": config, "preprocessor_config.json": {"size": 32}})
    flags = ("--api-key", KEY, "--cors-origin", "HTTPS://App.example:443/", "--enable-model-api", "--no-allow-grpc")
    with Server(root, request.param, *flags, "--load-model", "*", headers={"authorization": f"Bearer {KEY}"}) as server:
        yield server


def test_a_handler_reads_the_query_beside_the_form(server):
    reply = server.client.post("/predictions/speaker?list&a=caf%C3%A9+x&a=", data={"data": "hi", "b": "2"})
    assert reply.json() == ["hi", "list=", "a=café x", "a=", "data=hi", "b=2"]
    inputs = {"data": ["hi"], "form": [""], "query": ["list=1"]}
    assert json.loads(outputs_of(server.infer("speaker", **inputs))["result"][0]) == ["hi", "list=1"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("seconds=%FF", "the query parameter 'seconds' is not UTF-8"),
        ("type=text/plain", "one query parameter called 'echo'; found 0"),
        ("a&" * 64, "a query may have 64 parameters"),
    ],
)
def test_a_bad_query_is_the_callers_fault(server, query, message):
    reply = server.client.get(f"/predictions/speaker?{query}")
    assert reply.status_code == 400 and message in reply.json()["message"]


def states(server):
    models = server.client.get("/status").json()["models"]
    return {each["name"]: (each["state"], each["totals"]["failures"]) for each in models}


def test_get_is_only_for_a_handler_that_allows_it(server):
    reply = server.client.get("/predictions/speaker?seconds=2")
    with wave.open(io.BytesIO(reply.content)) as sound:
        assert (reply.headers["content-type"], sound.getnframes()) == ("audio/wav", 16000)
    before = states(server)
    for model in ("plain", "yolo", "idle", "absent", "speaker/9"):
        reply = server.client.get(f"/predictions/{model}")
        assert (reply.status_code, reply.headers["allow"]) == (405, "POST, PUT")
    assert states(server) == before and before["idle"] == ("on_demand", 0)


@pytest.mark.parametrize(
    "kind", ["text/plain\r\nset-cookie: a=b", "text/plain\n", "image/png, text/html", "wav", "é/é"]
)
def test_a_content_type_is_one_media_type_or_the_reply_fails(server, kind):
    reply = server.client.get("/predictions/speaker", params={"type": kind, "echo": "x"})
    assert reply.status_code == 500 and "content type" in reply.json()["message"] and not reply.cookies


def test_markup_is_sent_in_a_sandbox(server):
    reply = server.client.get("/predictions/speaker", params={"type": "text/html", "echo": "<b>é</b>"})
    assert (reply.text, reply.headers["content-type"]) == ("<b>é</b>", "text/html; charset=utf-8")
    policy = reply.headers["content-security-policy"]
    assert policy.startswith("sandbox") and "script" not in policy


def labels(found):
    return [each["label"] for each in found]


def test_the_threshold_comes_in_the_query_a_form_or_json(server):
    post, url = server.client.post, "/predictions/yolo"
    assert labels(post(f"{url}?camera=7", content=PHOTO).json()) == ["dog", "fox"]
    for reply in (
        post(f"{url}?threshold=.5", content=PHOTO),
        post(url, files={"photo": PHOTO}, data={"threshold": "0.5"}),
        post(url, data={"data": ENCODED, "threshold": "0.5"}),
        post(url, json={"parameters": {"threshold": 0.5}, "inputs": ENCODED}),
        post(f"{url}?threshold=0.5", json={"inputs": ENCODED}),
    ):
        assert labels(reply.json()) == ["dog"]
    assert list(map(labels, post(f"{url}?threshold=0.5", json=[ENCODED] * 2).json())) == [["dog"]] * 2
    assert labels(json.loads(outputs_of(server.infer("yolo", data=np.array([ENCODED])))["result"][0])) == ["dog", "fox"]


def test_hugging_faces_client_reads_the_reply(server):
    client = InferenceClient(f"{server.url}/predictions/yolo", token=KEY)
    assert len(client.object_detection(PHOTO)) == 2
    (found,) = client.object_detection(PHOTO, threshold=0.5)
    assert (found.label, found.score, found.box.xmin, found.box.ymax) == ("dog", pytest.approx(0.9), 80, 40)


def test_a_hub_model_with_no_handler_takes_photos_beside_its_tensors(server):
    post, pixels = server.client.post, np.zeros((1, 3, 32, 32), np.float32)
    assert labels(post("/predictions/detr", files={"data": PHOTO}).json()) == ["dog", "cat"]
    assert labels(post("/predictions/detr?threshold=0.7", content=PHOTO).json()) == ["dog"]
    client = InferenceClient(f"{server.url}/predictions/detr", token=KEY)
    assert labels(client.object_detection(PHOTO, threshold=0.7)) == ["dog"]
    assert list(post("/predictions/vit", content=PHOTO).json()) == ["dog", "cat"]
    assert "not an image" in post("/predictions/vit", content="no photo").json()["message"]
    assert "set `layout`" in post("/predictions/unknown", content=PHOTO).json()["message"]
    for name in FOUND:
        assert [each["name"] for each in server.client.get(f"/v2/models/{name}").json()["inputs"]] == ["image"]
        logits = outputs_of(server.infer(name, image=pixels))["logits"]
        assert np.allclose(post(f"/predictions/{name}", json={"image": pixels.tolist()}).json()["logits"], logits)


def test_bad_photos_and_options_are_refused(server):
    for query, body, message in [
        ("", b"", "not an image"),
        ("", PHOTO[:-40], "cannot be decoded"),
        ("", detectors.bomb(33_000), "too many pixels"),
        ("threshold=50", PHOTO, "threshold is '50'; expected a number from 0 to 1"),
        ("threshold=nan", PHOTO, "expected a number from 0 to 1"),
        ("treshold=0.5", PHOTO, "did you mean 'threshold'"),
        ("threshold=0.5&threshold=0.6", PHOTO, "more than once"),
        ("", b'{"inputs": "", "parameters": {"top_k": 1}}', "unknown field `top_k`"),
    ]:
        reply = server.client.post(f"/predictions/yolo?{query}", content=body)
        assert reply.status_code == 400 and message in reply.json()["message"]


def test_a_preflight_needs_no_key_and_is_no_failure(server):
    before = states(server)
    for path in ("/predictions/plain", "/v2/models/plain/infer"):
        reply = server.client.options(path, headers=ASKING | {"access-control-request-headers": "authorization,x-a"})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, PAGE)
        assert "POST" in reply.headers["access-control-allow-methods"]
        assert reply.headers["access-control-allow-headers"] == "authorization,x-a"
    assert states(server) == before


def test_an_allowed_page_can_read_answers_and_errors(server):
    for status, path, body, headers in [
        (200, "plain", "[1, 2, 3, 4]", {}),
        (400, "plain", "[1]", {}),
        (404, "absent", "[1]", {}),
        (401, "plain", "[1]", {"authorization": ""}),
    ]:
        reply = server.client.post(f"/predictions/{path}", content=body, headers=headers | {"origin": PAGE})
        assert (reply.status_code, reply.headers.get_list("access-control-allow-origin")) == (status, [PAGE])
        assert reply.headers["vary"] == "origin" and "access-control-allow-credentials" not in reply.headers


def test_other_pages_and_other_routes_stay_closed(server):
    client, unload = server.client, "/v2/repository/models/plain/unload"
    replies = [client.options(path, headers=ASKING) for path in (unload, "/models/plain", "/status")]
    replies += [client.get("/status", headers={"origin": PAGE}), client.post(unload, headers={"origin": PAGE})]
    for origin in (f"{PAGE}.evil.example", "http://app.example", f"{PAGE}:8443", "null"):
        replies.append(client.options("/predictions/plain", headers=ASKING | {"origin": origin}))
        replies.append(client.post("/predictions/plain", content="[1, 2, 3, 4]", headers={"origin": origin}))
    assert [name for reply in replies for name in reply.headers if name.startswith("access-control")] == []
    assert replies[4].status_code == 403


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/page", "null", "https://*.example"])
def test_what_is_no_origin_stops_the_start(origin):
    with pytest.raises(StartupError, match="expected a scheme and a host"):
        settle((), {"cors_origin": (origin,)})
