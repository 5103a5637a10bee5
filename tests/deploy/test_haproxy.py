import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.support import graphs
from tests.support.puppets import add_model, spoil, worker_of
from tests.support.raw_http import request
from tests.support.scrape import metric
from tests.support.server import Server, outputs_of, tensor, wait_until

HAPROXY = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")
CONFIG = Path(__file__).parents[2] / "deploy" / "haproxy.cfg"


@contextlib.contextmanager
def balancing(servers, log_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, log_path.open("wb") as log:
        addresses = {f"EDGE_SERVER_{number}": server.address for number, server in enumerate(servers, 1)}
        environment = os.environ | addresses | {"EDGE_LISTEN": f"fd@{listener.fileno()}"}
        command = [HAPROXY, "-db", "-f", CONFIG]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()], stderr=log) as haproxy,
            httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
        ):
            try:
                yield client
            finally:
                haproxy.kill()
                print(log_path.read_text())


@pytest.mark.skipif(not HAPROXY, reason="HAProxy is not installed")
def test_traffic_leaves_a_server_whose_model_breaks_and_returns_when_it_is_mended(tmp_path):
    # For an input of zeros, each server answers with its own number.
    path, _ = (add_model(tmp_path / str(number), "model", graphs.affine(shift=number)) for number in (1, 2))
    body = {"inputs": [tensor("x", np.zeros((1, 4), np.float32))]}
    log_path = tmp_path / "haproxy.log"
    with (
        Server(tmp_path / "1", "--access-log", "--state-dir", tmp_path / "state") as first,
        Server(tmp_path / "2") as second,
        balancing([first, second], log_path) as client,
    ):

        def who_answers():
            """Every request must succeed, those sent before HAProxy has noticed too."""
            return {outputs_of(client.post("/v2/models/model/infer", json=body))["y"][0, 0] for _ in range(6)}

        wait_until(lambda: who_answers() == {1, 2}, "both to get traffic")
        worker = worker_of(first, "model")
        spoil(path, tmp_path / "state")
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: who_answers() and "edge1 is DOWN, reason: Layer7 wrong status" in log_path.read_text())
        client.post("/v2/models/model/infer", json=body, headers={"x-request-id": "while-it-is-down"})
        assert who_answers() == {2}

        graphs.save(graphs.affine(shift=1), path)
        wait_until(lambda: who_answers() == {1, 2}, "traffic to come back")
        assert "/v2/models/model/infer" in first.log and "while-it-is-down" not in first.log


@pytest.mark.skipif(not HAPROXY, reason="HAProxy is not installed")
def test_the_request_of_a_caller_that_leaves_is_dropped(tmp_path):
    add_model(tmp_path / "models", "model", batchSize=2, maxBatchDelay=600_000, clientTimeoutInMills=0)
    body = json.dumps({"inputs": [tensor("x", np.zeros((1, 4), np.float32))]}).encode()
    with Server(tmp_path / "models") as server, balancing([server, server], tmp_path / "haproxy.log") as client:
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as caller:
            caller.sendall(request("/v2/models/model/infer", body))
            server.wait_until(lambda: metric(server, "nv_inference_pending_request_count") == 1)
        server.wait_until(lambda: metric(server, "nv_inference_request_failure", reason="CANCELED") == 1)
        assert metric(server, "nv_inference_pending_request_count") == 0
