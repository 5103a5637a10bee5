"""Starts `edge` by forking a process that has done its imports, which are most of what a start costs.

The result is a child of this process, in a session of its own, that runs the real entry point.
"""

import ctypes
import functools
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

#: What each kind of process imports.
FRONT = (
    "edge.cli.commands",
    "edge.cli.serve",
    "edge.server.lifecycle",
    "edge.server.listeners",
    "edge.api.grpc.server",
)
WORKER = tuple(
    f"edge.runtime.{name}" for name in ("main", "preloading", "batches", "load.loading", "load.row_analysis")
)

_PR_SET_CHILD_SUBREAPER = 36
#: Nothing reads these variables before Edge's entry point runs.
_READ_LATE = (
    "EDGE_",
    "XDG_STATE_HOME",
    "PYTEST_",
    "HF_",
    "COLUMNS",
    "RIG_",
    "MM_",
    "SSL_CERT_FILE",
    "CUDA_VISIBLE_DEVICES",
)
_one_at_a_time = threading.Lock()


def can_fork_with(variables):
    """Whether a template can serve a process that needs these beside this one's own. The CUDA rig has its own."""
    changed = (name for name, value in (variables or {}).items() if os.environ.get(name) != value)
    return all(name.startswith(_READ_LATE) or name == "LD_PRELOAD" for name in changed)


@functools.lru_cache(maxsize=4)
def _template(modules, early_variables):
    """It ends when its socket is dropped."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", Path(__file__).with_name("template.py"), str(theirs.fileno()), *modules]
        # As in a worker: a fork would not copy the threads of numpy's pool.
        environment = {"OPENBLAS_NUM_THREADS": "1"} | dict(early_variables)
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment, **quiet)
    return ours, process


class ForkedEdge:
    """It has those parts of `subprocess.Popen` that the tests use. `prelude` is Python for it to run first."""

    def __init__(self, arguments, environment, stdout=1, stderr=2, *, pass_fds=(), prelude="", modules=FRONT):
        self.args, self.returncode = arguments, None
        order = {"arguments": arguments, "environment": environment, "folder": os.getcwd(), "prelude": prelude}
        message = json.dumps(order | {"numbers": [0, 1, 2, *pass_fds]}).encode()
        early_variables = frozenset(item for item in environment.items() if not item[0].startswith(_READ_LATE))
        prctl = ctypes.CDLL(None).prctl
        with _one_at_a_time, open(os.devnull, "rb") as stdin:
            orders, _ = _template(modules, early_variables)
            prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(orders, [message], [stdin.fileno(), stdout, stderr, *pass_fds])
                self.pid = int(orders.recv(64))
            finally:
                prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        self._reaping = threading.Lock()

    def poll(self):
        with self._reaping:
            if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout=None):
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
