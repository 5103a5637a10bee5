"""Runs a real `edge serve` on free loopback ports."""

import contextlib
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import psutil
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from tests.support.forked import ForkedEdge, can_fork_with

EDGE = [sys.executable, "-m", "edge"]
FREE_PORTS = {
    f"EDGE_{name}_PORT": "0"
    for name in ("HTTP", "GRPC", "METRICS", "TORCHSERVE_INFERENCE", "TORCHSERVE_MANAGEMENT", "TORCHSERVE_METRICS")
}

#: For clients that speak no TLS. Each would otherwise read the machine's certificates.
NO_TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def wait_until(condition, what="the condition", timeout_s=60):
    """Returns the condition's first true value. The longer it has waited, the less often it asks."""
    began = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < timeout_s, f"timed out waiting for {what}"
        time.sleep(min(0.05, 0.01 + waited_s / 10))
    return value


def run_edge(*arguments, env=None, timeout_s=170):
    """Runs a command to its end, with `env` added to this process's variables, and gives its `CompletedProcess`."""
    arguments, environment = list(map(str, arguments)), os.environ | (env or {})
    if not can_fork_with(env):
        return subprocess.run([*EDGE, *arguments], capture_output=True, text=True, env=environment, timeout=timeout_s)
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = ForkedEdge(arguments, environment, stdout.fileno(), stderr.fileno())
        try:
            code = process.wait(timeout_s)
        finally:
            process.kill()
            process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, code, stdout.read(), stderr.read())


def tensor(name, array):
    array = np.asarray(array)
    datatype = np_to_triton_dtype(array.dtype) or "BYTES"
    return {"name": name, "shape": list(array.shape), "datatype": datatype, "data": array.ravel().tolist()}


def outputs_of(response):
    assert response.status_code == 200, response.text
    return {
        output["name"]: np.array(output["data"], triton_to_np_dtype(output["datatype"])).reshape(output["shape"])
        for output in response.json()["outputs"]
    }


class Server:
    """A context manager. It waits for "ready", "loaded" (each model has loaded or failed), "listening" or nothing.

    Leaving it fails the test if the server has logged a traceback of its own. One whose start is not watched is
    forked, which is cheaper; give a `command`, such as `EDGE`, for one that is executed. One with a `prelude`, even an
    empty one, is always forked, and runs that Python first.
    """

    def __init__(self, *arguments, wait="ready", env=None, command=None, prelude=None, **client_options):
        self._folder = tempfile.TemporaryDirectory(prefix="edge-test-")
        self._log_path = Path(self._folder.name, "log")
        self._wait, self._client_options = wait, client_options
        self._scheme = "https" if "--tls-cert" in arguments else "http"
        self.client = None
        environment = os.environ | FREE_PORTS | {"XDG_STATE_HOME": self._folder.name, "ORT_DISABLE_TELEMETRY": "1"}
        environment, arguments = environment | (env or {}), ["serve", *map(str, arguments)]
        is_forked = prelude is not None or (command is None and wait in ("ready", "loaded") and can_fork_with(env))
        # A forked server is ready sooner after its start, when not all of a model's workers may have loaded.
        is_usual = not re.search("log.format|strict.readiness", str([arguments, env]), re.IGNORECASE)
        self._waits_for_banner = wait == "loaded" or (wait == "ready" and is_forked and is_usual)
        with self._log_path.open("wb") as log:
            if is_forked:
                self.process = ForkedEdge(arguments, environment, log.fileno(), log.fileno(), prelude=prelude or "")
            else:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                command = [*(command or EDGE), *arguments]
                self.process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)

    def __enter__(self):
        try:
            if self._wait:
                line = self.wait_for_log(r'(?m)^.*(INFO +listening |"message":"listening").*\n')[0]
                found = re.findall(r'([a-z-]+)(?:=|":")(?:[\d.]+|\[[:\d]+\]):(\d+)', line)
                #: By name: "http", "grpc", "metrics", "torchserve-inference" and so on.
                self.ports = {name: int(port) for name, port in found}
                self.address = f"127.0.0.1:{self.ports['http']}"
                self.grpc_address = f"127.0.0.1:{self.ports.get('grpc')}"
                self.url = f"{self._scheme}://{self.address}"
                limits = httpx.Limits(max_connections=None)
                options = {"timeout": 60, "trust_env": False, "limits": limits, "verify": NO_TRUST}
                self.client = httpx.Client(base_url=self.url, **options | self._client_options)
            if self._waits_for_banner:
                self.wait_for_log("Edge is serving")
            if self._wait == "ready":
                self.wait_until(self.is_ready, "readiness")
        except BaseException:
            self._end()
            raise
        return self

    def __exit__(self, kind, *_):
        log = self._end()
        if kind is None:
            assert not re.search(r'(?m)^ *Traceback \(most|"traceback":', log), log[-6000:]

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_until(self, condition, what="the condition"):
        def check():
            exited = self.process.poll() is not None
            value = condition()
            assert value or not exited, f"the server exited before {what}"
            return value

        return wait_until(check, what)

    def wait_for_log(self, pattern):
        return self.wait_until(lambda: re.search(pattern, self.log), f"{pattern!r} in the log")

    def is_ready(self, model=None):
        return self.client.get(f"/v2/models/{model}/ready" if model else "/v2/health/ready").status_code == 200

    def infer(self, model, **inputs):
        """Posts numpy arrays as JSON. `model` may be "name/versions/2"."""
        body = {"inputs": [tensor(name, array) for name, array in inputs.items()]}
        return self.client.post(f"/v2/models/{model}/infer", json=body)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.ports["http"]), timeout=60)

    def worker_pids(self, model):
        """The live processes that have loaded this model, oldest first."""
        pattern = rf"{re.escape(model)}/\S+ worker \d+ is ready on \S+ \(pid (\d+)"
        children = {child.pid for child in psutil.Process(self.process.pid).children(recursive=True)}
        return [pid for pid in map(int, re.findall(pattern, self.log)) if pid in children]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    def _end(self):
        if self.client:
            self.client.close()
        with contextlib.suppress(ProcessLookupError):
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        log = self.log
        print(log[-20000:])  # pytest shows it when the test fails.
        self._folder.cleanup()
        return log
