"""`/predictions` on a real server, with and without handlers."""

import base64
import gzip
import io
import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import graphs
from tests.support.model_folders import write
from tests.support.server import Server, outputs_of

DOCS = (Path(__file__).parents[3] / "docs" / "handlers.md").read_text().partition("## Your own handler")[2]
ECHO = """
import os
import numpy as np
from edge.handler import Handler

class Echo(Handler):
    def preprocess(self, data):
        if data == b"exit":
            os._exit(1)
        return {"x": np.zeros((1, 4), np.float32), "_data": data}

    def postprocess(self, outputs):
        return outputs["_data"]
"""
FIELDS = """
import numpy as np
from edge.handler import Handler

class Fields(Handler):
    def preprocess(self, data, form):
        fields = [[field.name, field.data.decode(), field.filename] for field in form.fields]
        reply = {"data": data.decode(), "fields": fields, "threshold": float(form.text("threshold", "0.5"))}
        if form.files("left"):
            reply = (form.file("left") + form.file("right")).decode()
        return {"x": np.zeros((1, 4), np.float32), "_reply": {1} if data == b"set" else reply}

    def postprocess(self, outputs):
        return outputs["_reply"]
"""
FORM = {"content-type": "application/x-www-form-urlencoded"}
JSON = {"content-type": "application/json"}


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (40, 30), colour).save(file, "PNG")
    return file.getvalue()


def block(language):
    return re.search(f"```{language}\n(.*?)```", DOCS, re.DOTALL)[1]


def detector():
    """`boxes` has a row for each value above 0, and `total` one for each request row."""
    nodes = [
        graphs.node("Relu", ["x"], ["kept"]),
        graphs.node("NonZero", ["kept"], ["places"]),
        graphs.node("Transpose", ["places"], ["boxes"]),
        graphs.node("ReduceSum", ["x", "axes"], ["total"], keepdims=0),
    ]
    outputs = [graphs.value("boxes", [None, 2], "INT64"), graphs.value("total", [None])]
    return graphs.build(nodes, [graphs.value("x", [None, 4])], outputs, axes=[1])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    graphs.save(graphs.affine(), root / "affine/1/model.onnx")
    graphs.save(graphs.affine(scale=3), root / "affine/2/model.onnx")
    write(root / "affine/config.pbtxt", "version_policy { all {} }")
    graphs.save(graphs.sklearn_classifier()[0], root / "iris/model.onnx")
    graphs.save(graphs.sum_and_difference(("n", 1)), root / "lazy/model.onnx")
    write(root / "lazy/model-config.yaml", "minWorkers: 0")
    graphs.save(detector(), root / "detector/model.onnx")
    sources = {"readings": block("python"), "echo": ECHO, "fields": FIELDS}
    for name, source in sources.items():
        config = block("yaml") if name == "readings" else "handler: handler.py"
        graphs.save(graphs.affine(), root / name / "model.onnx")
        write(root / name / "model-config.yaml", config)
        write(root / name / "handler.py", source)
    means = [graphs.node("ReduceMean", ["x"], ["y"], axes=[2, 3], keepdims=0)]
    colours = graphs.build(means, [graphs.value("x", ["n", 3, 16, 16])], [graphs.value("y", ["n", 3])])
    graphs.save(colours, root / "colours/model.onnx")
    write(root / "colours/model-config.yaml", "handler: image_classifier\nhandlerOptions: {topK: 1}\nmaxBatchDelay: 20")
    write(root / "colours/index_to_name.json", '{"0": "red", "1": "green", "2": "blue"}')
    with Server(root, "--http-max-input-size", 4_000_000) as running:
        yield running


def refusal(response, status):
    body = response.json()
    assert (response.status_code, body["code"], list(body)) == (status, status, ["code", "type", "message"])
    return body["message"]


@pytest.mark.parametrize("method", ["POST", "PUT"])
@pytest.mark.parametrize(
    "how",
    [
        {"json": [1, 2, 3, 4]},
        {"content": "[1, 2, 3, 4]"},
        {"content": "[1, 2, 3, 4]", "headers": FORM},
        {"data": {"data": "[1, 2, 3, 4]"}},
        {"files": {"data": ("x.json", b"\xef\xbb\xbf[1, 2, 3, 4]")}},
        {"content": gzip.compress(b"[1, 2, 3, 4]"), "headers": {"content-encoding": "gzip"}},
    ],
)
def test_json_is_served_however_it_is_sent(server, method, how):
    response = server.client.request(method, "/predictions/affine/1", **how)
    assert (response.status_code, response.json()) == (200, [3, 5, 7, 9])
    assert response.headers["content-type"] == "application/json"


def test_without_a_version_the_default_one_answers(server):
    assert server.client.post("/predictions/affine", json={"x": [[1] * 4]}).json() == {"y": [[4] * 4]}


def test_class_names_are_in_the_reply(server):
    flowers = [[5.1, 3.5, 1.4, 0.2], [7.7, 3.0, 6.1, 2.3]]
    rows = server.client.post("/predictions/iris", json={"instances": flowers}).json()["predictions"]
    assert [row["output_label"] for row in rows] == ["setosa", "virginica"]
    assert [max(row["output_probability"], key=row["output_probability"].get) for row in rows] == [
        "setosa",
        "virginica",
    ]


def test_a_model_that_loads_on_demand_answers_its_first_request(server):
    assert not server.worker_pids("lazy")
    assert server.client.post("/predictions/lazy", json={"b": 1, "a": 5}).json() == {"sum": [6], "difference": [4]}


def test_a_large_body_and_its_compressed_reply_are_exact(server):
    rows = np.arange(200_000).reshape(-1, 4)
    response = server.client.post("/predictions/affine/1", json={"instances": rows.tolist()})
    assert response.headers["content-encoding"] == "gzip"
    assert response.json() == {"predictions": (2 * rows + 1).tolist()}


@pytest.mark.parametrize("model", ["affine", "echo", "colours"])
def test_invalid_json_is_a_logged_400_that_no_worker_notices(server, model):
    workers = server.worker_pids(model)
    response = server.client.post(f"/predictions/{model}", content='{"instances": ["a\nb"]}', headers=JSON)
    assert "at byte 17" in refusal(response, 400)
    server.wait_for_log(f"400 for '{model}'.*at byte 17")
    assert server.worker_pids(model) == workers != []


@pytest.mark.parametrize(
    ("path", "how", "status", "words"),
    [
        ("nope", {}, 404, "Model not found: nope"),
        ("affine/9", {}, 404, "Model version: 9 does not exist for model: affine"),
        ("affine", {}, 400, "the end of the text"),
        ("affine", {"json": {}}, 400, "missing 'x'"),
        ("affine", {"content": png("red")}, 400, "has no handler"),
        ("affine", {"content": "3 pumps failed."}, 400, "set `handler` in its model-config.yaml"),
        ("affine", {"files": {"data": ("cat.jpg", b"\xff\xd8\xff\xe0")}}, 400, "has no handler"),
        ("affine", {"content": '{"instances": [[1, 2, 3, 4]],}'}, 400, "trailing comma"),
        ("affine", {"content": "[1, 2, 3, 4]".encode("utf-16")}, 400, "UTF-16"),
        ("echo", {"content": "[1]".encode("utf-16-le"), "headers": JSON}, 400, "UTF-16"),
        ("fields", {"files": {"left": b"1"}}, 400, "one form field called 'right'; found 0"),
        ("fields", {"content": "set"}, 500, "returned a value that cannot be written as JSON: Object of type set"),
        ("echo", {"files": {"a": b"1", "b": b"2"}}, 400, "the fields are 'a', 'b'"),
        ("echo", {"files": [("data", b"1"), ("data", b"2")]}, 400, "expected one form field"),
        ("echo", {"content": "x", "headers": {"content-type": "multipart/form-data"}}, 400, "multipart"),
        ("echo", {"content": "--b\r\n", "headers": {"content-type": "multipart/form-data; boundary=b"}}, 400, "multi"),
        ("echo", {"content": "x", "headers": {"content-encoding": "br"}}, 415, "gzip"),
        ("echo", {"content": gzip.compress(bytes(5_000_000)), "headers": {"content-encoding": "gzip"}}, 413, "limit"),
        ("colours", {"json": {"image": "AAAA"}}, 400, "('data')"),
        ("colours", {"content": "hello!"}, 400, "not an image"),
    ],
)
def test_a_bad_call_is_refused_in_torchserves_form(server, path, how, status, words):
    assert words in refusal(server.client.post(f"/predictions/{path}", **how), status)


FILE = b"a=b&c+%41\r\n--\xff\0"


@pytest.mark.parametrize(
    ("how", "data"),
    [
        ({"content": FILE}, FILE),
        ({"content": FILE, "headers": FORM}, FILE),
        ({"content": b""}, b""),
        ({"files": {"other": b"no", "data": FILE}}, FILE),
        ({"files": {"body": (None, FILE)}}, FILE),
        ({"files": {"photo": FILE * 9000}, "data": {"note": "no"}}, FILE * 9000),
        ({"data": {"data": "é & + " * 20_000, "note": "no"}}, "é & + ".encode() * 20_000),
        ({"data": {"note": "no", "data": "a b"}}, b"a b"),
        ({"content": '{"instances": [1]}', "headers": JSON}, b'{"instances": [1]}'),
    ],
    ids=["raw", "form-type", "empty", "data", "body", "only-file", "urlencoded", "second-field", "json"],
)
def test_a_handler_gets_exactly_the_file_that_was_sent(server, how, data):
    response = server.client.post("/predictions/echo", **how)
    assert (response.content, response.headers["content-type"]) == (data, "application/octet-stream")


@pytest.mark.parametrize(
    ("how", "data", "fields", "threshold"),
    [
        (
            {"files": {"photo": ("a.jpg", "é")}, "data": {"threshold": "0.9"}},
            "é", [["threshold", "0.9", None], ["photo", "é", "a.jpg"]], 0.9,
        ),
        ({"data": {"threshold": "0.9", "data": "a&"}}, "a&", [["threshold", "0.9", None], ["data", "a&", None]], 0.9),
        ({"files": [("page", ("1", "a")), ("page", ("2", "b"))]}, "", [["page", "a", "1"], ["page", "b", "2"]], 0.5),
        ({"content": "some text", "headers": FORM}, "some text", [], 0.5),
    ],
    ids=["multipart", "urlencoded", "two-files", "no-form"],
)  # fmt: skip
def test_a_handler_that_asks_for_the_form_gets_every_field(server, how, data, fields, threshold):
    reply = server.client.post("/predictions/fields", **how).json()
    assert reply == {"data": data, "fields": fields, "threshold": threshold}


def test_two_files_reach_a_handler_whose_text_reply_names_its_charset_once(server):
    response = server.client.post("/predictions/fields", files={"right": "é".encode(), "left": b"caf"})
    assert (response.text, response.headers["content-type"]) == ("café", "text/plain; charset=utf-8")


def test_a_form_is_an_input_on_v2(server):
    form = json.dumps([{"name": "threshold", "data": base64.b64encode(b"0.9").decode()}])
    results = outputs_of(server.infer("fields", data=["a", "b"], form=[form, ""]))["result"]
    assert [json.loads(result)["threshold"] for result in results] == [0.9, 0.5]
    assert server.infer("fields", data=["a"], form=["threshold=1"]).status_code == 400


def test_a_count_of_detections_is_never_taken_for_the_batch_axis(server):
    def post(body):
        return server.client.post("/predictions/detector", json=body).json()

    assert post([0, 5, 0, 0]) == {"boxes": [[0, 1]], "total": 5}
    assert post([0, 5, 0, 5]) == {"boxes": [[0, 1], [0, 3]], "total": 10}
    whole = {"boxes": [[0, 1], [0, 3]], "total": [10, 0]}
    assert post({"instances": [[0, 5, 0, 5], [0, 0, 0, 0]]}) == {"predictions": whole}


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("arguments", ["-T blue.png", "-F data=@blue.png", "--data-binary @blue.png"])
def test_curl_posts_a_photo(server, tmp_path, arguments):
    write(tmp_path / "blue.png", png("blue"))
    command = ["curl", "-sS", "--noproxy", "*", *arguments.split(), f"{server.url}/predictions/colours"]
    assert list(json.loads(subprocess.check_output(command, cwd=tmp_path))) == ["blue"]


def test_the_handler_in_the_docs_works(server):
    def post(line):
        return server.client.post("/predictions/readings", content=line)

    assert post("pump-7,1,2,3,4\n").json() == {"sensor": "pump-7", "peak": 9, "alarm": False}
    assert post("fan,1,2,3,40").json()["alarm"] is True
    assert refusal(post("fan,one"), 400) == "expected a sensor's name and four numbers"
    assert "[1, 3]" in refusal(post("fan,1,2,3"), 400)


def test_a_built_in_handler_takes_files_in_json(server):
    def post(body):
        return server.client.post("/predictions/colours", json=body)

    names = ["red", "green", "blue"] * 30
    files = [base64.b64encode(png(name)).decode() for name in names]
    assert list(post(files[2]).json()) == list(post({"data": files[2]}).json()) == ["blue"]
    assert [next(iter(reply)) for reply in post(files).json()] == names
    assert [list(reply) for reply in post({"instances": files[:2]}).json()["predictions"]] == [["red"], ["green"]]
    assert post([]).json() == []
    assert "not an image" in refusal(post([*files, "oops!", *files]), 400)


def test_one_callers_bad_file_is_only_that_callers_400(server):
    names = ["red", "green", "broken", "blue"] * 8

    def post(name):
        response = server.client.put("/predictions/colours", content=png("red")[:50] if name == "broken" else png(name))
        return "broken" if response.status_code == 400 else next(iter(response.json()))

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(post, names)) == names


def test_a_handler_that_ends_its_process_fails_only_that_request(server):
    files = [b"a", b"b", b"exit", b"c", b"d"]
    with ThreadPoolExecutor(5) as threads:
        replies = list(threads.map(lambda file: server.client.post("/predictions/echo", content=file), files))
    refusal(replies.pop(2), 500)
    assert [reply.content for reply in replies] == [b"a", b"b", b"c", b"d"]


def test_a_handlers_model_is_served_on_v2_as_well(server):
    outputs = outputs_of(server.infer("readings", data=["a,1,1,1,1", "b,2,2,2,2"]))
    assert [json.loads(result)["peak"] for result in outputs["result"]] == [3, 5]
    assert outputs["content_type"].tolist() == ["application/json"] * 2
