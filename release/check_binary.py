"""Tests of dist/edge, each on a copy that is alone in its folder and runs with an empty environment."""

import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest
from PIL import Image

from edge import __version__
from release.examples import CHECKOUT, check_examples
from tests.runtime.tasks.test_text_embedder import TOKENIZER, encoder
from tests.support import graphs
from tests.support.server import Server, outputs_of, wait_until

BINARY = CHECKOUT / "dist/edge"
ONES = np.ones((1, 4), np.float32)

HANDLER = """
import csv, sqlite3, xml.etree.ElementTree
import numpy as np
from edge.handler import Handler

class Sums(Handler):
    def preprocess(self, data):
        return {"x": np.array(list(csv.reader([data.decode()])), np.float32)}

    def postprocess(self, outputs):
        return float(np.fft.fft(outputs["y"][0])[0].real)
"""
PROCESSOR = """
from edge.payloads import PayloadProcessor

class Printer(PayloadProcessor):
    def process(self, payload):
        print("saw", payload.kind, [array.tolist() for array in payload.tensors.values()])
"""


@pytest.fixture
def binary(tmp_path):
    (tmp_path / "box").mkdir()
    return Path(shutil.copy(BINARY, tmp_path / "box"))


def alone(binary, *variables):
    return ["env", "-i", "-C", binary.parent, *variables, binary]


def serve(binary, *arguments, variables=()):
    return Server("--http-port=0", "--grpc-port=0", "--metrics-port=0", *arguments, command=alone(binary, *variables))


def front_of(server):
    (front,) = psutil.Process(server.process.pid).children()
    return front


def unpacked_folder(server):
    (worker, *_) = server.wait_until(lambda: server.worker_pids("half_plus_two"))
    folder = Path(psutil.Process(worker).environ()["_PYI_APPLICATION_HOME_DIR"])
    assert (folder / "edge/examples").is_dir()
    assert (folder / "edge/_native/libnghttp2.so.14").exists() and any(folder.rglob("nghttp2.LICENSE"))
    return folder


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def check_replacement(server):
    (killed,) = server.worker_pids("half_plus_two")
    os.kill(killed, signal.SIGKILL)
    server.wait_until(lambda: set(server.worker_pids("half_plus_two")) - {killed}, "a new worker")
    check_examples(server)


def test_it_is_under_100_mb():
    assert BINARY.stat().st_size < 100e6


def test_it_serves_the_examples_and_replaces_a_killed_worker(binary, capsys):
    started = time.monotonic()
    with serve(binary) as server:
        with capsys.disabled():
            print(f"\nready in {time.monotonic() - started:.1f} s")
        check_examples(server)
        check_replacement(server)


def test_it_replaces_a_worker_after_a_new_file_is_moved_over_it(binary):
    with serve(binary) as server:
        os.replace(shutil.copy(BINARY, binary.parent / "new"), binary)
        check_replacement(server)


@pytest.mark.skipif(not shutil.which("systemd-tmpfiles"), reason="needs systemd-tmpfiles")
def test_it_replaces_a_worker_after_old_temporary_files_are_cleared(binary, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    (temporary / "other").touch()
    with serve(binary, variables=[f"TMPDIR={temporary}"]) as server:
        subprocess.run(["systemd-tmpfiles", "--clean", "-"], input=f"e {temporary} - - - 0", text=True, check=True)
        assert list(temporary.iterdir()) == [unpacked_folder(server)]
        check_replacement(server)


def test_handlers_and_payload_processors_work(binary, tmp_path):
    for name, graph, handler in [
        ("image", graphs.cnn(), "image_classifier"),
        ("text", encoder(), "text_embedder"),
        ("own", graphs.affine(), "handler.py"),
    ]:
        graphs.save(graph, tmp_path / "models" / name / "model.onnx")
        (tmp_path / "models" / name / "model-config.yaml").write_text(f"handler: {handler}")
    (tmp_path / "models/text/tokenizer.json").write_text(json.dumps(TOKENIZER))
    with (tmp_path / "models/text/model-config.yaml").open("a") as config:
        config.write("\nhandlerOptions: {pooling: mean}")
    (tmp_path / "models/own/handler.py").write_text(HANDLER)
    graphs.save(graphs.affine(), tmp_path / "models/plain/model.onnx")
    (tmp_path / "models/plain/config.pbtxt").write_text("max_batch_size: 4")
    (tmp_path / "printer.py").write_text(PROCESSOR)
    processors = ["python:printer:Printer", f"file://{tmp_path}/spool"]
    flags = [f"--payload-processor={uri}" for uri in processors]
    with serve(binary, tmp_path / "models", *flags, variables=[f"PYTHONPATH={tmp_path}"]) as server:
        for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"):
            Image.new("RGB", (300, 300), "red").save(photo := io.BytesIO(), kind)
            scores = server.client.post("/predictions/image", content=photo.getvalue()).json()
            assert len(scores) == 5 and sum(scores.values()) == pytest.approx(1), (kind, scores)
        assert np.linalg.norm(server.client.post("/predictions/text", content="a b").json()) == pytest.approx(1)
        assert server.client.post("/predictions/own", content="1,2,3,4").json() == 24
        assert outputs_of(server.infer("plain", x=ONES))["y"].tolist() == [[3] * 4]
        server.wait_for_log(r"saw response \[\[\[3.0, 3.0")
        server.wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob("spool/*")), "the spool")


def test_the_other_commands_work(binary):
    def output_of(*arguments):
        return subprocess.check_output([*alone(binary), *arguments], text=True)

    # The list of commands imports every one of them.
    assert re.search(r"serve +Serve models", output_of("--help"))
    assert "built for the CPU" in output_of("doctor", "--http-port=0", "--grpc-port=0", "--metrics-port=0")
    assert "output_probability" in output_of("check", CHECKOUT / "models/iris")
    assert json.loads(output_of("bench", CHECKOUT / "models/iris", "--json", "--budget-secs=1"))
    with serve(binary) as server:
        assert "half_plus_two" in output_of("status", "--url", server.url)


def test_it_reads_an_ort_file(binary, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    onnxruntime.InferenceSession(graphs.affine().SerializeToString(), options, ["CPUExecutionProvider"])
    assert "m/1: ok" in subprocess.check_output([*alone(binary), "check", tmp_path / "m.ort"], text=True)


def test_it_says_its_version_and_passes_on_an_exit_status(binary):
    assert subprocess.check_output([*alone(binary), "--version"], text=True) == f"edge {__version__}\n"
    result = subprocess.run([*alone(binary), "serve", "--http-port=x"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    "end",
    [
        lambda server: server.process.kill(),
        lambda server: os.killpg(server.process.pid, signal.SIGKILL),
        lambda server: front_of(server).kill(),
        lambda server: server.process.terminate(),
    ],
    ids=["kill the launcher", "kill its group", "kill the front", "terminate"],
)
def test_nothing_is_left_behind(binary, end):
    with serve(binary, "--payload-processor=logger://*") as server:
        folder, processes = unpacked_folder(server), psutil.Process(server.process.pid).children(recursive=True)
        end(server)
        wait_until(lambda: all(map(has_ended, processes)), "every process to end")
        server.process.wait(60)
        assert not folder.exists()
        assert list(binary.parent.iterdir()) == [binary]
        assert "[PYI-" not in server.log


def test_one_ctrl_c_drains_and_systemd_hears_of_it(binary, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind(str(tmp_path / "notify"))
        channel.settimeout(60)
        with serve(binary, "--shutdown-delay-secs=3", variables=[f"NOTIFY_SOCKET={tmp_path}/notify"]) as server:
            while (message := channel.recv(100)) != b"READY=1":
                assert message.startswith(b"EXTEND_TIMEOUT_USEC=")
            assert os.getpgid(front_of(server).pid) != server.process.pid
            os.killpg(server.process.pid, signal.SIGINT)
            assert channel.recv(100) == b"STOPPING=1"
            assert not server.is_ready()
            assert server.process.wait(60) == 0
