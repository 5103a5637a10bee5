import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest

from tests.support.puppets import Puppet, add_model, is_gone
from tests.support.server import Server, outputs_of, wait_until


def family(server):
    return [child.pid for child in psutil.Process(server.process.pid).children(recursive=True)]


def begin_shutdown(server):
    server.process.terminate()
    wait_until(lambda: not server.is_ready())


def signal_group_twice(server, number):
    """As under a wrapper that passes signals on. They differ, since two of a kind might be merged into one."""
    os.killpg(server.process.pid, number)
    server.process.terminate()


def signal_every_process(server, number):
    """As systemd does."""
    for pid in (*family(server), server.process.pid):
        os.kill(pid, number)


@pytest.mark.parametrize(
    ("send", "number", "lane"),
    [(signal_group_twice, signal.SIGINT, "--express"), (signal_every_process, signal.SIGTERM, "--no-express")],
)
def test_under_load_it_is_not_ready_then_finishes_accepted_work_and_exits_zero(tmp_path, send, number, lane):
    puppet = Puppet(tmp_path)
    add_model(tmp_path, "busy")
    answered = []

    def call_until_refused(start):
        for value in range(start, start + 1_000_000):
            x = np.full((1, 4), value, np.float32)
            reply = server.infer("busy", x=x)
            if reply.status_code != 200:
                return reply.status_code, reply.headers.get("retry-after")
            assert (outputs_of(reply)["y"] == 2 * x + 1).all()
            answered.append(value)

    # No connection is kept: closing an idle one races with the next request on it, under any server.
    limits = httpx.Limits(max_keepalive_connections=0)
    with ThreadPoolExecutor(4) as threads, Server(tmp_path, lane, limits=limits) as server:
        puppet.server, children = server, family(server)
        running = puppet.occupy()
        queued = [puppet.send(f"queued {index}") for index in range(3)]
        callers = [threads.submit(call_until_refused, index * 1_000_000) for index in range(4)]
        wait_until(lambda: len(answered) > 40)
        send(server, number)
        assert [caller.result() for caller in callers] == [(503, "1")] * 4
        assert "shutting down" in server.client.get("/v2/health/ready").json()["error"]
        assert not server.is_ready("busy") and server.client.get("/v2/health/live").status_code == 200
        puppet.release(running)
        assert [call.reply().content for call in queued] == [[f"queued {index}"] for index in range(3)]
        assert server.process.wait(60) == 0
        assert "ERROR" not in server.log and not any(map(psutil.pid_exists, children))


def test_it_keeps_serving_through_the_delay_and_a_second_signal_ends_it_at_once(tmp_path):
    puppet = Puppet(tmp_path)
    with Server(tmp_path, "--shutdown-delay-secs", 500, "--exit-timeout-secs", 600) as server:
        puppet.server = server
        begin_shutdown(server)
        assert puppet.ask("hello").content == ["hello"]
        worker = puppet.occupy().pid
        wait_until(lambda: server.process.send_signal(signal.SIGINT) or server.process.poll() is not None)
        assert server.process.returncode == 0
        wait_until(lambda: is_gone(worker))


def test_a_crash_while_it_drains_fails_no_accepted_request(tmp_path):
    puppet = Puppet(tmp_path)
    with Server(tmp_path, "--shutdown-delay-secs", 0.2) as server:
        puppet.server = server
        running = puppet.occupy()
        begin_shutdown(server)
        wait_until(lambda: server.infer("absent").status_code == 503, "the delay to end")
        os.kill(running.pid, signal.SIGKILL)
        puppet.release(running)
        assert server.process.wait(60) == 0


def test_work_that_outlasts_the_exit_timeout_gets_a_503(tmp_path):
    puppet = Puppet(tmp_path)
    with Server(tmp_path, "--exit-timeout-secs", 3) as server:
        puppet.server = server
        running = puppet.occupy()
        queued = puppet.send("queued")
        assert server.stop() == 0
        assert running.reply()[::2] == queued.reply()[::2] == (503, "1")
        wait_until(lambda: is_gone(running.pid))


def test_it_stops_while_a_model_is_still_loading(tmp_path):
    Puppet(tmp_path).set("hold-load")
    with Server(tmp_path, wait="listening") as server:
        children = family(server)
        assert server.stop() == 0
        assert children and not any(map(psutil.pid_exists, children))


def test_kill_9_of_the_front_mid_inference_leaves_no_process_and_no_port(tmp_path):
    busy, frozen = Puppet(tmp_path, "busy"), Puppet(tmp_path, "frozen")
    with Server(tmp_path) as server:
        busy.server = frozen.server = server
        assert busy.ask("spawn").status == 200
        busy.occupy()
        os.kill(frozen.occupy().pid, signal.SIGSTOP)
        children = family(server)
        assert len(children) == 4, "the fork server, two workers, and what one has started"
        shared = {each.path for pid in children for each in psutil.Process(pid).memory_maps()}
        assert not [path for path in shared if path.startswith(("/dev/shm", "/SYSV"))]
        server.stop(signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, children)), "the orphans to go", timeout_s=20)
        for port in server.ports.values():
            socket.create_server(("127.0.0.1", port)).close()


def test_sighup_ends_no_process(tmp_path):
    add_model(tmp_path, "model")
    with Server(tmp_path) as server:
        workers = family(server)
        signal_every_process(server, signal.SIGHUP)
        server.wait_for_log("SIGHUP is ignored")
        assert server.infer("model", x=np.ones((1, 4), np.float32)).status_code == 200
        assert family(server) == workers
        assert server.stop() == 0
