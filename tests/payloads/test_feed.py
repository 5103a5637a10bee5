"""Processors in a real server: what they are shown, and what happens when they misbehave."""

import hashlib
import re
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpcclient

from edge.core.inference import GRPC_INFER, GRPC_STREAM_INFER
from tests.payloads.watching import captured, metric, wait_for_metric, whole_lines
from tests.support import graphs
from tests.support.server import Server

KEY = "a-long-api-key"
PROCESSORS = """
import hashlib, json, os, signal, time
from edge.payloads import PayloadProcessor

open(os.environ["IMPORTED_BY"], "a").write(f"{os.getpid()}\\n")


class Note(PayloadProcessor):
    def process(self, payload):
        fields = {name: getattr(payload, name) for name in payload.__struct_fields__}
        fields["tensors"] = {
            name: [str(x.dtype), x.shape, x.flags.writeable, hashlib.sha256(x).hexdigest()]
            for name, x in payload.tensors.items()
        }
        self.write(fields)

    def close(self):
        self.write({"closed": self.context.uri, "options": self.context.options})

    def write(self, entry):
        with open(self.context.options["path"], "a") as file:
            print(json.dumps(entry), file=file)


class Moody(Note):
    def process(self, payload):
        first = float(payload.tensors["x" if payload.kind == "request" else "y"].flat[0])
        if first == -1:
            raise ValueError("no negative numbers")
        if first == -2:
            os.kill(os.getpid(), signal.SIGKILL)
        if first == -3:
            time.sleep(1000)
        self.write([payload.kind, first])


class Gated(Moody):
    def process(self, payload):
        while not os.path.exists(self.context.options["gate"]):
            time.sleep(0.01)
        super().process(payload)


class Unreading(Note):
    def __init__(self, context):
        from edge.payloads import messages

        messages.decode_order = lambda message: os._exit(1)


class Awaiting(Note):
    async def process(self, payload):
        pass
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    for name in ("echo", "other"):
        graphs.save(graphs.identity(), folder / "models" / name / "model.onnx")
    (folder / "processors.py").write_text(PROCESSORS)
    installed = folder / "notes-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: notes\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[edge.payload_processors]\nnote = processors:Note\n")
    return folder


def serve(home, uris, *flags, models="models/echo", **options):
    env = {"PYTHONPATH": str(home), "IMPORTED_BY": str(home / "imported"), "MM_PAYLOAD_PROCESSORS": " ".join(uris)}
    return Server(home / models, "--payload-interval-secs", 0.1, *flags, env=env, prelude="", **options)


def row(value, width=2):
    return np.full((1, width), value, np.float32)


def grpc_inputs(array):
    return [grpcclient.InferInput("x", array.shape, "FP32").set_data_from_numpy(array)]


@pytest.fixture(scope="module")
def watched(home):
    uris = [f"note://here?path={home}/notes", f"file://{home}/errors?other&errors_only=true#infer", "logger://*"]
    names = ("X-Site", "trace-bin", "x-copy", "Authorization", "cookie", "x-api-key")
    flags = ["--api-key", KEY, *(f"--payload-header={name}" for name in names)]
    with serve(home, uris, *flags, models="models", headers={"authorization": f"Bearer {KEY}"}) as server:
        yield server


@pytest.fixture
def pair_of(watched, home, request):
    """Makes a call with the headers that it is given, and returns the call's two payloads."""
    tags = (f"{request.node.name}-{number}" for number in range(100))

    def make(call):
        tag = next(tags)
        call({"x-site": tag})

        def pair():
            found = [note for note in whole_lines(home / "notes") if note["headers"].get("x-site") == tag]
            return len(found) == 2 and found

        first, second = watched.wait_until(pair)
        assert (first["kind"], second["kind"], first["id"]) == ("request", "response", second["id"])
        return first, second

    return make


def test_every_protocol_gives_the_same_pair(watched, pair_of, home):
    x, key = row(5), {"authorization": f"Bearer {KEY}"}
    body = {"id": "mine", "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [5, 5]}]}

    def stream(headers):
        client.start_stream(lambda result, error: None, headers=headers | key)
        client.async_stream_infer("echo", grpc_inputs(x), request_id="mine")
        client.stop_stream()

    with grpcclient.InferenceServerClient(watched.grpc_address) as client:
        pairs = {
            "infer": pair_of(lambda headers: watched.client.post("/v2/models/echo/infer", json=body, headers=headers)),
            "predictions": pair_of(
                lambda headers: watched.client.post("/predictions/echo", json=[[5, 5]], headers=headers)
            ),
            GRPC_INFER: pair_of(
                lambda headers: client.infer("echo", grpc_inputs(x), request_id="mine", headers=headers | key)
            ),
            GRPC_STREAM_INFER: pair_of(stream),
        }
    assert len({request["id"] for request, _ in pairs.values()}) == 4
    for method, (request, response) in pairs.items():
        assert (request["method"], request["model"], request["version"]) == (method, "echo", "1")
        assert (response["status"], response["error"]) == ("OK", "")
        assert request["request_id"] == response["request_id"] == ("" if method == "predictions" else "mine")
        assert request["content_hash"] == digest((home / "models" / "echo" / "model.onnx").read_bytes())
        assert request["tensors"] == {"x": ["float32", [1, 2], False, digest(x)]}
        assert response["tensors"] == {"y": request["tensors"]["x"]}
        assert psutil.Process(watched.process.pid).create_time() - 5 < request["time"] <= response["time"]


def digest(data):
    return hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v2/models/echo/infer", b'{"inputs": [', "INVALID_ARGUMENT"),
        ("/v2/models/missing%ff%0a/infer", b'{"inputs": []}', "NOT_FOUND"),
        ("/predictions/echo", b"[[1, ", "INVALID_ARGUMENT"),
    ],
    ids=range(3),
)
def test_failed_http_calls_give_pairs(watched, pair_of, path, body, status):
    request, response = pair_of(lambda headers: watched.client.post(path, content=body, headers=headers))
    assert (response["status"], response["tensors"], request["tensors"]) == (status, {}, {})
    assert response["method"] == ("infer" if path.startswith("/v2") else "predictions")
    assert response["error"]


def test_failed_grpc_calls_give_pairs(watched, pair_of):
    status = "INVALID_ARGUMENT"

    def call(headers):
        with grpcclient.InferenceServerClient(watched.grpc_address) as client, pytest.raises(Exception, match=status):
            client.infer("echo", grpc_inputs(row(1)[0]), headers=headers | {"authorization": f"Bearer {KEY}"})

    request, response = pair_of(call)
    assert (response["status"], response["method"]) == (status, GRPC_INFER)
    assert list(request["tensors"]) == ["x"]


def test_keys_and_cookies_never_appear(watched, pair_of, home):
    more = {"cookie": "a=b", "x-api-key": "k", "x-copy": f"it is {KEY}", "x-unlisted": "1", "trace-bin": "abc"}
    request, _ = pair_of(lambda headers: watched.client.post("/predictions/echo", json=[[1]], headers=headers | more))
    assert request["headers"].keys() == {"x-site", "trace-bin"}
    assert KEY not in (home / "notes").read_text()
    assert "--payload-header cookie is ignored" in watched.log


def test_a_large_call_arrives_whole(watched, pair_of):
    x = np.random.default_rng(0).standard_normal((3, 300_001)).astype(np.float32)
    with grpcclient.InferenceServerClient(watched.grpc_address) as client:
        key = {"authorization": f"Bearer {KEY}"}
        request, response = pair_of(lambda headers: client.infer("echo", grpc_inputs(x), headers=headers | key))
    assert request["tensors"]["x"] == response["tensors"]["y"] == ["float32", [3, 300_001], False, digest(x)]


def test_selection_by_model_method_and_errors(watched, home):
    watched.infer("echo", wrong=row(1))
    watched.infer("other", x=row(2))
    watched.client.post("/predictions/other", content=b"{")
    watched.infer("other", wrong=row(3))
    (call,) = watched.wait_until(lambda: captured(home / "errors"))
    assert call["request"]["inputs"][0]["data"] == [3, 3]
    watched.wait_for_log(f"kind=response id={call['id']} model=other version=1 method=infer status=INVALID_ARGUMENT")
    assert all(path.stat().st_mode & 0o077 == 0 for path in (home / "errors", *(home / "errors").iterdir()))


def test_the_logger_writes_a_line_for_each_payload(watched):
    watched.infer("other", x=row(1))
    about = r"model=other version=1 method=infer"
    pair_id = watched.wait_for_log(rf"INFO +payload kind=response id=(\S+) {about} status=OK\n")[1]
    assert re.search(rf"INFO +payload kind=request id={pair_id} {about}\n", watched.log)


def test_a_processor_runs_apart_from_the_server_and_at_a_lower_priority(watched, home):
    pid = int(watched.wait_for_log(r"payload processor note is ready \(pid (\d+)")[1])
    importers = set(map(int, (home / "imported").read_text().split()))
    assert pid in importers
    assert watched.process.pid not in importers
    assert psutil.Process(pid).nice() == min(19, psutil.Process(watched.process.pid).nice() + 10)


def test_a_call_that_raises_crashes_or_hangs_costs_only_itself(home, tmp_path):
    moody = f"python:processors:Moody?path={tmp_path}/notes&timeout_secs=3"
    uris, label = [moody, "python:processors:Missing", f"file://{tmp_path}/all"], "python:processors:Moody"
    values = [1, -1, 2, -2, 3, -3, 4]
    with serve(home, uris, "--payload-interval-secs", 0.5) as server:
        assert all(server.infer("echo", x=row(value)).status_code == 200 for value in values)
        wait_for_metric(server, "delivered_calls_total", label, 4)
        assert metric(server, "failed_calls_total", label) == 3
        assert metric(server, "restarts_total", label) == 2
        wait_for_metric(server, "delivered_calls_total", "file", len(values))
        server.wait_for_log(r"ValueError: no negative numbers \(processors.py:\d+\)")
        server.wait_for_log(r"did not return within 3 s \(timeout_secs\)")
        server.wait_for_log("Missing cannot start: AttributeError")
        assert server.is_ready()
        assert server.stop() == 0
    expected = [[kind, value] for value in (1, 2, 3, 4) for kind in ("request", "response")]
    assert whole_lines(tmp_path / "notes")[:-1] == expected


def test_a_call_is_not_blamed_for_a_process_that_stalled_before_it_came(home, tmp_path):
    with serve(home, [f"file://{tmp_path}?timeout_secs=2"]) as server:
        for value in (1, 2):
            pids = server.wait_until(lambda: re.findall(r"file is ready \(pid (\d+)", server.log)[value - 1 :])  # noqa: B023
            psutil.Process(int(pids[0])).suspend()
            server.infer("echo", x=row(value))
            wait_for_metric(server, "delivered_calls_total", "file", value)
        assert (metric(server, "restarts_total", "file"), metric(server, "failed_calls_total", "file")) == (2, 0)
    assert [call["request"]["inputs"][0]["data"][0] for call in captured(tmp_path)] == [1, 2]


def test_a_call_that_no_process_lives_to_begin_is_given_up(home):
    with serve(home, [label := "python:processors:Unreading"]) as server:
        server.infer("echo", x=row(1))
        wait_for_metric(server, "failed_calls_total", label, 1)
        assert (metric(server, "restarts_total", label), metric(server, "buffered_calls", label)) == (2, 0)


def test_an_async_processor_is_refused_and_not_counted_as_delivered(home):
    label = "python:processors:Awaiting"
    with serve(home, [label]) as server:
        server.infer("echo", x=row(1))
        server.wait_for_log("Awaiting cannot start: TypeError: processors:Awaiting.process is async")
        assert metric(server, "delivered_calls_total", label) == 0


def test_no_child_process_inherits_the_uris(watched):
    children = psutil.Process(watched.process.pid).children()
    assert len(children) == 6
    assert not [child for child in children if "note://here" in str(child.environ())]


def test_a_full_buffer_drops_whole_calls(home, tmp_path):
    label, gate = "python:processors:Gated", tmp_path / "gate"
    limits = ("--payload-buffer-calls", 5, "--payload-buffer-bytes", 100_000)
    with serve(home, [f"{label}?path={tmp_path}/notes&gate={gate}&timeout_secs=600"], *limits) as server:
        server.infer("echo", x=row(0, 10_000))
        server.infer("echo", x=row(99, 10_000))
        assert 80_000 < metric(server, "buffered_bytes", label) <= 100_000
        for value in range(1, 20):
            assert server.infer("echo", x=row(value)).status_code == 200
        assert (metric(server, "buffered_calls", label), metric(server, "dropped_calls_total", label)) == (5, 16)
        server.wait_for_log("had no room for")
        gate.touch()
        wait_for_metric(server, "delivered_calls_total", label, 5)
        assert metric(server, "buffered_bytes", label) == 0
        server.infer("echo", x=row(5))
        wait_for_metric(server, "delivered_calls_total", label, 6)
    assert whole_lines(tmp_path / "notes") == [[kind, value] for value in range(6) for kind in ("request", "response")]


def test_shutdown_flushes_one_processor_although_another_is_stuck(home, tmp_path):
    uris = ["python:processors:Gated?gate=/nowhere&timeout_secs=600", f"note://here?path={tmp_path}/notes&sample=1"]
    with serve(home, uris, "--payload-interval-secs", 600, "--exit-timeout-secs", 4) as server:
        server.wait_until(lambda: len(re.findall("payload processor .* is ready", server.log)) == 2)
        children = psutil.Process(server.process.pid).children()
        server.infer("echo", x=row(1))
        assert not whole_lines(tmp_path / "notes")
        assert server.stop() == 0
        assert "Gated did not take its last 1 calls" in server.log
    request, response, closed = whole_lines(tmp_path / "notes")
    assert (request["kind"], response["kind"]) == ("request", "response")
    assert closed == {"closed": "note://here", "options": {"path": f"{tmp_path}/notes"}}
    assert not [child for child in psutil.wait_procs(children, 5)[1] if child.status() != psutil.STATUS_ZOMBIE]


def test_the_example_in_the_docs_runs(home, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "payloads.md").read_text()
    (home / "input_means.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    uri = re.search(r"PYTHONPATH=\. edge serve --payload-processor '(.*)'", page)[1]
    with serve(home, [uri.replace("path=", f"path={tmp_path}/")]) as server:
        server.infer("echo", x=np.array([[1, 2, 6]], np.float32))
        (entry,) = server.wait_until(lambda: whole_lines(tmp_path / "means.jsonl"))
    assert (entry["model"], entry["means"]) == ("echo", {"x": 3.0})
