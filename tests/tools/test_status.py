"""`edge status` against a real server."""

import json
import os
import re
import signal
import socket
import subprocess

import numpy as np
import pytest

from tests.support import graphs
from tests.support.certificates import make_certificate
from tests.support.model_folders import write
from tests.support.server import EDGE, Server, run_edge, wait_until

ENVIRONMENT = os.environ | {"COLUMNS": "200"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("affine", "broken"):
        graphs.save(graphs.affine(), root / name / "model.onnx")
    write(root / "broken/model-config.yaml", "minWorkers: '[/red]'")
    flags = ("--api-key", "key", "--id", "box\x1b[2J", "--no-allow-grpc")
    with Server(root, *flags, wait="loaded", headers={"authorization": "Bearer key"}) as server:
        yield server


@pytest.fixture
def closed_url():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def status(url, *arguments):
    return run_edge("status", "--url", url, *arguments, env={"COLUMNS": "200"})


def watch(url, path, *arguments):
    with path.open("w") as output:
        # A test run in the background would pass on its deafness to SIGINT.
        command = ["env", "--default-signal=INT", *EDGE, "status", "--watch", *arguments]
        environment = ENVIRONMENT | {"EDGE_URL": url, "EDGE_API_KEY": "key"}
        return subprocess.Popen(command, stdout=output, stderr=output, env=environment)


def test_it_shows_models_traffic_and_restarts_with_names_and_errors_as_text(server):
    os.kill(server.worker_pids("affine")[0], signal.SIGKILL)
    assert server.infer("affine", x=np.ones((3, 4), np.float32)).status_code == 200
    result = status(server.address, "--api-key", "key")
    assert result.returncode == 0 and "is not ready" in result.stdout
    assert re.search(r"affine/1 +ready +1 ready +cpu +\d+ MiB +\d+ MiB +1 crash", result.stdout)
    assert re.search(r"budget: \d+ of \d+ MiB \(server \d+, models [1-9]\d*, runs", result.stdout)
    assert re.search(r"affine/1 +0/1024 +\d+ +0 +[\d.]+ ms +3.0/32", result.stdout)
    assert "a worker was killed by SIGKILL" in result.stdout
    assert "[/red]" in result.stdout and "\x1b" not in result.stdout


def test_json_is_what_the_route_gives(server, tmp_path):
    printed = json.loads(
        status(server.url, "--json", "--api-key-file", write(tmp_path / "key", "\ufeffkey\r\n")).stdout
    )
    assert printed.keys() == server.client.get("/status").json().keys()
    assert [model["name"] for model in printed["models"]] == ["affine", "broken"]


def test_each_mistake_is_one_line(server, closed_url):
    for arguments, cause in [
        ((server.url,), "needs a key"),
        ((server.url, "--api-key", "other", "--watch"), "refused the key"),
        ((f"127.0.0.1:{server.ports['metrics']}",), "--http-port"),
        ((closed_url.replace("//", "//user:hunter2@"),), f"no answer from {closed_url}: Connection refused"),
        ((closed_url,), "Connection refused"),
        (("http://127.0.0.1:port",), "expected http://HOST:PORT"),
    ]:
        result = status(*arguments)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
        assert cause in result.stderr


def test_a_watch_shows_rates_and_ends_cleanly(server, tmp_path):
    output = tmp_path / "output"

    def shows_a_rate():
        server.infer("affine", x=np.ones((3, 4), np.float32))
        return re.search(r"OK/S.*\naffine/1 +\d+/1024 +[1-9]\d*\.\d +0\.0 ", output.read_text())

    with watch(server.url, output) as process:
        try:
            wait_until(shows_a_rate)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_a_watch_outlasts_a_server_that_is_down(closed_url, tmp_path):
    output = tmp_path / "output"
    with watch(closed_url, output, "--json") as process:
        try:
            wait_until(lambda: output.read_text().count("Connection refused") >= 2)
        finally:
            process.terminate()


def test_a_private_certificate_is_trusted_only_when_it_is_named(tmp_path):
    certificate, key = make_certificate(tmp_path)
    flags = ("--tls-cert", certificate, "--tls-key", key, "--enable-model-api", "--no-allow-grpc")
    with Server(*flags, wait="listening") as server:
        assert "is not trusted" in status(server.url).stderr
        assert "No model is served" in status(server.url, "--ca-cert", certificate).stdout
