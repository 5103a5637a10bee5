"""`edge replay`, on real captures and a real server with a key and TLS."""

import re
import socket
import ssl
import subprocess

import numpy as np
import pytest
import tritonclient.grpc as grpcclient

from edge.core.tensors import from_array
from edge.repository.sources.layout import examples_path
from edge.serving.traffic.compare import compare
from tests.payloads.watching import FIXTURES, captured
from tests.support import graphs
from tests.support.certificates import make_certificate
from tests.support.graphs import two_heads
from tests.support.server import EDGE, Server, run_edge, tensor

HANDLER = """
import numpy as np
from edge.handler import Handler

class Scores(Handler):
    def preprocess(self, data):
        return {"x": np.array([[len(data), 1, 0, 0]], np.float32)}

    def postprocess(self, outputs):
        return dict(zip("abcd", outputs["y"][0].tolist()))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("replay")


@pytest.fixture(scope="module")
def replay(home):
    models = home / "models"
    for name, graph in {"line/1": graphs.affine(2, 1.25), "line/2": graphs.affine(), "flip": graphs.affine(-2)}.items():
        graphs.save(graph, models / name / "model.onnx")
    graphs.save(graphs.affine(), models / "files" / "model.onnx")
    (models / "files" / "handler.py").write_text(HANDLER)
    (models / "files" / "model-config.yaml").write_text("handler: handler.py\n")
    certificate, key = make_certificate(home)
    flags = ("--tls-cert", certificate, "--tls-key", key, "--api-key", "key", f"--payload-processor=file://{home}/live")
    headers, trust = {"authorization": "Bearer key"}, ssl.create_default_context(cafile=certificate)
    with Server(models, f"{examples_path()}/half_plus_two", *flags, verify=trust, headers=headers) as server:
        x = np.array([[1, 2, 3, 4]], np.float32)
        for shift in range(8):
            server.infer("line", x=x + shift)
        server.client.post("/predictions/line", json=[0, 0, 0, 0])
        with grpcclient.InferenceServerClient(server.grpc_address, ssl=True, root_certificates=certificate) as client:
            inputs = [grpcclient.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]
            client.infer("line", inputs, headers=headers, outputs=[grpcclient.InferRequestedOutput("y", class_count=1)])
        server.infer("line", wrong=x)
        server.client.post("/predictions/files", content=b"\xff\xfe\0")
        server.wait_until(lambda: len(captured(home / "live")) == 12)
        (home / "captures").mkdir()
        (home / "captures" / "copy.jsonl").write_bytes(next((home / "live").iterdir()).read_bytes())

        def run(*arguments, path=home / "captures"):
            usual = ["--url", server.url, "--ca-cert", certificate, "--api-key", "key"]
            result = run_edge("replay", path, *usual, *arguments)
            assert "Traceback" not in result.stderr
            return result.returncode, re.sub(" +", " ", result.stdout + result.stderr)

        run.server = server
        yield run


def test_calls_from_every_protocol_hold_on_the_same_models(replay):
    code, text = replay()
    assert code == 0, text
    assert "line/2 -> line\n calls 10\n differing 0 (0.0%)\n changed top class 0\n largest error 0\n" in text
    assert "files/1 -> files\n calls 1\n" in text
    assert "Left out: 1 calls that had failed." in text


def test_another_version_is_held_to_the_tolerance(replay):
    code, text = replay("--from-model", "line", "--version", "1")
    assert code == 1
    assert "line/2 -> line/1\n calls 10\n differing 10 (100.0%)\n changed top class 0\n largest error 0.25\n" in text
    assert "output 'y' has 3.25 where it had 3" in text
    # Only the row of zeros is small enough to stay outside this tolerance.
    looser = ("--from-model", "line", "--version", "1", "--tolerance", "0.1")
    assert replay(*looser, "--max-differing", "9")[0] == 1
    assert replay(*looser, "--max-differing", "10")[0] == 0


def test_a_changed_top_class_differs_within_any_tolerance(replay):
    flipped = ("--from-model", "line", "--model", "flip", "--tolerance", "100")
    code, text = replay(*flipped)
    assert (code, "changed top class 9\n" in text) == (1, True), text
    assert replay(*flipped, "--ignore-top-class")[0] == 0


def test_a_call_that_now_fails_fails_the_replay(replay):
    code, text = replay("--from-model", "line", "--version", "7", "--max-differing", "100")
    assert code == 1
    assert "now failing 10\n" in text
    assert "now fails with 404" in text


def test_the_capturing_server_leaves_replays_out(replay, home):
    code, text = replay("--from-model", "files", path=home / "live")
    assert code == 0 and " calls 1\n" in text
    replay.server.infer("last")
    replay.server.wait_until(lambda: captured(home / "live")[-1]["model"] == "last")
    assert len(captured(home / "live")) == 13


def test_only_a_holder_of_the_capture_or_the_admin_key_is_left_out(tmp_path):
    model = graphs.save(two_heads("x"), tmp_path / "heads.onnx")
    flags = (model, "--no-allow-grpc", "--admin-key", "admin", f"--payload-processor=file://{tmp_path}/live")

    def ask(server, index, headers=None):
        body = {"inputs": [tensor("x", np.array([index]))], "outputs": [{"name": "negated"}], "id": str(index)}
        assert server.client.post("/v2/models/heads/infer", json=body, headers=headers).status_code == 200

    with Server(*flags) as server:
        ask(server, 1, {"edge-replay": "1"})
        ask(server, 2, {"edge-replay": "5f0c9a7e1b3d2c48-1", "authorization": "Bearer guess"})
        ask(server, 3, {"edge-replay": "1", "authorization": "Bearer admin"})
        # The other head refuses this one.
        ask(server, 55)
        server.stop()
    with Server(*flags) as server:
        command = [*EDGE, "replay", tmp_path / "live", "--url", server.url]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0 and re.search(r"calls +3\n", result.stdout), result
        server.stop()
    assert [call["request"]["id"] for call in captured(tmp_path / "live")] == ["1", "2", "55"]


def test_a_capture_of_format_1_replays_around_damage(replay, tmp_path):
    (sample,) = (FIXTURES / "capture-1").iterdir()
    (tmp_path / "a.jsonl").write_bytes(b"\xff not a call\n" + sample.read_bytes())
    code, text = replay(path=tmp_path)
    assert code == 0, text
    assert sum(map(int, re.findall(r" calls (\d+)", text))) == 3
    assert "Left out: 1 calls that had failed and 1 damaged lines." in text


def test_nothing_to_compare_is_exit_code_2_and_one_line(replay, tmp_path):
    (tmp_path / "newer.jsonl").write_text('{"format": 2}\n')
    stranger, _ = make_certificate(tmp_path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        results = {
            "needs another key": replay("--api-key", "wrong"),
            "is not trusted": replay("--ca-cert", stranger),
            "Connection refused": replay("--url", f"127.0.0.1:{closed.getsockname()[1]}"),
            "no answered call to model 'absent'": replay("--from-model", "absent"),
            "written by a newer Edge": replay(path=tmp_path),
        }
    for message, (code, text) in results.items():
        assert (code, message in text, text.count("\n")) == (2, True, 1), text


def floats(*values, datatype="FP32"):
    return from_array("y", datatype, np.array(values, {"FP32": np.float32, "FP16": np.float16}[datatype]))


def text(value):
    return from_array("y", "BYTES", np.array([value], object))


@pytest.mark.parametrize(
    ("old", "new", "problem", "changed"),
    [
        (floats([np.nan, np.inf, 1]), floats([np.nan, np.inf, 1.001]), "", False),
        (floats(1), floats(np.nan), "has nan where it had 1", False),
        (floats(np.inf), floats(1), "has 1 where it had inf", False),
        (floats(1e6), floats(1.005e6), "", False),
        (floats([0.1, 0.9]), floats([0.1, 0.9], datatype="FP16"), "", False),
        (floats([0.501, 0.499]), floats([0.499, 0.501]), "", True),
        (floats([0.5, 0.5]), floats([0.5, 0.501]), "", False),
        (floats(1, 2), floats([1, 2]), "has shape [1, 2], and had [2]", False),
        (floats(1), text("1"), "is BYTES, and was FP32", False),
        (*(from_array("y", "INT64", np.array([2**60 + n])) for n in (0, 1)), f"has {2**60 + 1} where", False),
        (floats(1), from_array("z", "FP32", np.ones(1, np.float32)), "is missing", False),
        (text("1.0"), text("1.001"), "has '1.001' where it had '1.0'", False),
        (text('{"cat": 0.9, "dog": 0.1}'), text('{"cat": 0.901, "dog": 0.099}'), "", False),
        (text('{"cat": 0.9, "dog": 0.1}'), text('{"dog": 0.9, "cat": 0.1}'), "has 0.1 where it had 0.9", True),
        (text('[{"id": 1000}]'), text('[{"id": 1001}]'), "has '1001' where it had '1000'", False),
    ],
)
def test_what_counts_as_a_difference(old, new, problem, changed):
    difference = compare([old], [new], 0.01)
    assert (problem in difference.problem, bool(difference.problem)) == (True, bool(problem)), difference
    assert difference.changed_top_class == changed
