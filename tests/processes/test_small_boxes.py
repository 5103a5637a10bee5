import contextlib
import ctypes.util
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from edge.host.cores import usable_cores
from tests.support import graphs
from tests.support.puppets import Puppet, add_model, worker_of
from tests.support.server import EDGE, Server, outputs_of, tensor, wait_until

ONES = np.ones((1, 4), np.float32)
BOX = [
    *("unshare", "--user", "--map-root-user", "--mount", "--net", "--pid", "--fork", "--mount-proc"),
    *(sys.executable, str(Path(__file__).with_name("small_box.py"))),
]
POST = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1])
connection.request("POST", sys.argv[2], sys.stdin.buffer.read())
sys.stdout.buffer.write(connection.getresponse().read())
"""
both_lanes = pytest.mark.parametrize("lane", ["--express", "--no-express"])


@both_lanes
@pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="this machine has an NVIDIA driver")
def test_without_cuda_gpu_fails_and_names_the_library_and_auto_falls_back_visibly(tmp_path, lane):
    add_model(tmp_path, "strict", deviceType="gpu")
    add_model(tmp_path, "lenient", deviceType="auto")
    with Server(tmp_path, lane, wait="loaded") as server:
        for reply in (server.infer("strict", x=ONES), server.client.get("/v2/health/ready")):
            assert reply.status_code == 503 and "libcuda.so.1" in reply.text
        assert server.client.get("/ping").status_code == 500
        assert outputs_of(server.infer("lenient", x=ONES))["y"].tolist() == [[3] * 4]
        server.wait_for_log("WARNING lenient/1 runs on the CPU: .*libcuda.so.1")
        assert re.search(r'"fallback_reason":"[^"]*libcuda.so.1', server.client.get("/status").text)
        assert 'edge_cpu_fallback_workers{model="lenient",version="1"} 1' in server.client.get("/metrics").text


@pytest.fixture
def one_cpu_cgroup():
    """A child of the cgroup that this process is in."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controllers = next((each for each in groups if "cpu" in each.split(",")), "")
    folder = Path("/sys/fs/cgroup", controllers, groups.get(controllers, "").lstrip("/"), f"edge-test-{os.getpid()}")
    with contextlib.ExitStack() as cleanup:
        try:
            folder.mkdir()
            cleanup.callback(folder.rmdir)
            with (folder / ("cpu.cfs_quota_us" if controllers else "cpu.max")).open("r+") as quota:
                quota.write("100000")
        except OSError as error:
            pytest.skip(f"a cgroup with a CPU quota cannot be made here: {error}")
        yield folder
        wait_until(lambda: not (folder / "cgroup.procs").read_text(), "the cgroup to empty")


@pytest.mark.skipif(usable_cores() < 2, reason="a quota of one CPU changes nothing here")
def test_threads_are_sized_to_a_real_cpu_quota(tmp_path, one_cpu_cgroup):
    def worker_threads(lane, command):
        with Server(tmp_path, lane, command=command) as server:
            assert outputs_of(server.infer("model", x=ONES))["y"].tolist() == [[3] * 4]
            return psutil.Process(worker_of(server, "model")).num_threads()

    add_model(tmp_path, "model")
    limited = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', one_cpu_cgroup / "cgroup.procs", *EDGE]
    expected = worker_threads("--express", EDGE) - (usable_cores() - 1)
    assert worker_threads("--express", limited) == worker_threads("--no-express", limited) == expected


@both_lanes
def test_it_serves_heals_and_stops_as_pid_1_with_a_read_only_root_a_tiny_shm_and_no_network(tmp_path, lane):
    try:
        subprocess.run([*BOX, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"namespaces are not allowed here: {getattr(error, 'stderr', error)}")
    add_model(tmp_path, "copy", graphs.identity("INT64"))
    handler = Puppet(tmp_path, "parent").path.with_name("handler.py")
    # The journal cannot be written there.
    handler.write_text(handler.read_text().replace('(self._control / "journal")', 'Path("/dev/null")'))
    with Server(tmp_path, lane, command=[*BOX, *EDGE], wait="loaded") as server:
        (front,) = psutil.Process(server.process.pid).children()

        def infer(model, request):
            inside = ["nsenter", "--target", str(front.pid), "--user", "--net", "--preserve-credentials"]
            command = [*inside, sys.executable, "-c", POST, server.address, f"/v2/models/{model}/infer"]
            reply = subprocess.check_output(command, input=json.dumps({"inputs": [request]}).encode(), timeout=60)
            return json.loads(reply)["outputs"][0]["data"]

        larger_than_shm = tensor("x", np.arange(100_000).reshape(1, -1))
        assert infer("copy", larger_than_shm) == larger_than_shm["data"]
        infer("parent", tensor("data", ["spawn"]))
        descendants = front.children(recursive=True)
        assert len(descendants) == 4, "the fork server, two workers, and what one has started"
        for worker in front.children():
            worker.kill()
        assert infer("copy", larger_than_shm) == larger_than_shm["data"]
        wait_until(lambda: not any(each.is_running() for each in descendants), "zombies to be reaped")
        front.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
