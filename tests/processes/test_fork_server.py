"""Workers that are forked: what they share, what they must not, and what happens when the fork server fails."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from edge.processes.fork_server import PROCESS_NAME
from tests.support import graphs
from tests.support.control import children
from tests.support.puppets import Puppet, add_model, worker_of
from tests.support.server import Server, outputs_of, tensor, wait_until

ZEROS = np.zeros((1, 4), np.float32)
KEY = "a-long-admin-key"
GAMBLER = """
import os, random, subprocess
import numpy as np
from edge.handler import Handler

class Gambler(Handler):
    def preprocess(self, data):
        if data == b"daemon":
            subprocess.run("setsid sleep 120 & echo $! >" + os.environ["DAEMON_FILE"], shell=True)
        return {"x": np.zeros((1, 4), np.float32)}

    def postprocess(self, outputs):
        return f"{random.random()} {np.random.random()} {outputs['y'][0, 0]}"
"""


def with_site(folder, code):
    """An environment in which each Python process begins by running this."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])}


@pytest.fixture(scope="module")
def daemon_file(tmp_path_factory):
    return tmp_path_factory.mktemp("daemon") / "pid"


@pytest.fixture(scope="module")
def puppet(tmp_path_factory, daemon_file):
    repository = tmp_path_factory.mktemp("models")
    puppet = Puppet(repository)
    for name in ("left", "right"):
        path = add_model(repository, name, graphs.noisy(), handler="handler.py", deviceType="auto")
        path.with_name("handler.py").write_text(GAMBLER)
    # As numpy before version 2 does by itself.
    environment = with_site(
        tmp_path_factory.mktemp("site"), "import sys\nif 'fork' in sys.orig_argv: import numpy.random"
    )
    environment |= {"EDGE_ADMIN_KEY": KEY, "DAEMON_FILE": str(daemon_file)}
    with Server(repository, "--no-allow-grpc", env=environment) as puppet.server:
        yield puppet


def fork_servers(server):
    return [each for each in psutil.Process(server.process.pid).children() if each.name() == PROCESS_NAME]


def is_forked(pid):
    return psutil.Process(pid).name() == "edge-worker"


def replace_worker(puppet):
    old = worker_of(puppet.server, "puppet")
    os.kill(old, signal.SIGKILL)
    assert puppet.ask(f"after {old}").status == 200
    return puppet.runs_of(f"after {old}")[-1]


def gamble(server, model, text="roll"):
    reply = server.client.post(f"/v2/models/{model}/infer", json={"inputs": [tensor("data", [text])]})
    return reply.json()["outputs"][0]["data"][0].split()


def descriptors(pid):
    """The pipes, sockets and slots that it has open. All children share the state table."""
    paths = [(path, os.readlink(path)) for path in Path(f"/proc/{pid}/fd").iterdir()]
    return {
        (target, path.stat().st_ino)
        for path, target in paths
        if target.startswith(("pipe", "sock", "/memfd:edge-slot"))
    }


def test_a_forked_worker_is_the_fronts_child_in_a_session_of_its_own_with_nothing_of_anothers(puppet):
    server = puppet.server
    (fork_server,) = fork_servers(server)
    workers = [worker_of(server, name) for name in ("puppet", "left", "right")]
    assert fork_server.num_threads() == 1 and "libcuda.so" not in Path(f"/proc/{fork_server.pid}/maps").read_text()
    assert not fork_server.children()
    seen = descriptors(fork_server.pid)
    assert len(seen) == 3, "its output and two sockets"
    for pid in workers:
        process, own = psutil.Process(pid), descriptors(pid)
        assert is_forked(pid) and process.ppid() == server.process.pid
        assert os.getsid(pid) == os.getpgid(pid) == pid
        assert KEY not in str(process.environ())
        assert sorted(target[:4] for target, _ in own if "slot" not in target) == ["pipe", "sock"]
        assert seen.isdisjoint(own)
        seen |= own


def test_workers_share_no_random_state(puppet):
    left, right = (gamble(puppet.server, name) for name in ("left", "right"))
    assert len({*left, *right}) == 6, "from Python, numpy and ONNX Runtime"


def test_an_orphan_that_has_left_its_workers_session_is_reaped(puppet, daemon_file):
    gamble(puppet.server, "left", "daemon")
    daemon = psutil.Process(int(daemon_file.read_text()))
    assert daemon.ppid() == puppet.server.process.pid
    daemon.kill()
    wait_until(lambda: not daemon.is_running(), "the zombie to be reaped")


def test_killing_the_fork_server_ends_no_worker_and_loses_no_exit_status(puppet):
    server, worker = puppet.server, worker_of(puppet.server, "puppet")
    (fork_server,) = fork_servers(server)
    fork_server.kill()
    server.wait_for_log("the fork server was killed by SIGKILL")
    assert puppet.ask("alive").status == 200 and puppet.runs_of("alive") == [worker]
    os.kill(worker, signal.SIGABRT)
    server.wait_for_log("puppet/1 worker 0 was killed by SIGABRT")
    server.wait_for_log("puppet/1 worker 0: Fatal Python error: Aborted")
    assert puppet.ask("again").status == 200 and is_forked(*puppet.runs_of("again"))


def test_an_order_that_dies_with_the_fork_server_is_no_failure_of_the_worker(puppet):
    server = puppet.server
    (fork_server,) = fork_servers(server)
    fork_server.suspend()
    errors = server.log.count("ERROR")
    os.kill(worker_of(server, "puppet"), signal.SIGKILL)
    server.wait_until(lambda: "starting" in server.client.get("/v2/models/puppet/ready").text)
    fork_server.kill()
    assert not is_forked(worker_of(server, "puppet"))
    assert puppet.ask("hello").status == 200 and server.log.count("ERROR") == errors + 1
    assert is_forked(replace_worker(puppet))


def test_a_frozen_fork_server_is_replaced_and_an_unneeded_one_ends(puppet, tmp_path):
    """Each takes five seconds, so they share them."""
    add_model(tmp_path, "brief", minWorkers=0, idleTimeout=0.2)
    (frozen,) = fork_servers(puppet.server)
    frozen.suspend()
    with ThreadPoolExecutor() as threads, Server(tmp_path, "--no-allow-grpc") as idle:
        replacement, front = threads.submit(replace_worker, puppet), psutil.Process(idle.process.pid)
        assert not front.children()
        assert outputs_of(idle.infer("brief", x=ZEROS))["y"].tolist() == [[1] * 4] and fork_servers(idle)
        assert not is_forked(replacement.result())
        wait_until(lambda: not front.children(), "the fork server to end")
        assert "fork server" not in idle.log
    assert "the fork server did not answer within 5 s" in puppet.server.log and not frozen.is_running()
    assert is_forked(replace_worker(puppet))


def test_workers_are_executed_where_an_import_starts_a_thread(tmp_path):
    add_model(tmp_path / "models", "model")
    agent = "import threading, time\nthreading.Thread(target=time.sleep, args=(120,), daemon=True).start()"
    with Server(tmp_path / "models", "--no-allow-grpc", env=with_site(tmp_path, agent)) as server:
        os.kill(worker_of(server, "model"), signal.SIGKILL)
        assert outputs_of(server.infer("model", x=ZEROS))["y"].tolist() == [[1] * 4]
        (worker,) = children(server)
        assert not is_forked(worker.pid)
        assert server.log.count("fork server: an import has started a thread") == 1
