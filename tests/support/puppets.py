"""Models whose real workers crash, hang or wait when a request says so, and calls that are left in flight."""

import ast
import contextlib
import http.client
import json
import shutil
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support import graphs
from tests.support.server import tensor, wait_until


def add_model(repository, name, graph=None, **settings):
    """Returns the path of its file."""
    path = graphs.save(graph or graphs.affine(), repository / name / "model.onnx")
    (path.parent / "model-config.yaml").write_text(json.dumps({"deviceType": "cpu"} | settings))
    return path


def spoil(path, state):
    """Leaves a loaded model unable to start a worker: its file is overwritten, and the server's copy is lost."""
    path.write_bytes(b"no model")
    (copy,) = state.glob(f".snapshots/*/*/files{path}")
    copy.unlink()


def is_gone(pid):
    """A process whose parent has died may stay a zombie where PID 1 does not reap."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def worker_of(server, model):
    return server.wait_until(lambda: server.is_ready(model) and server.worker_pids(model), f"a worker of {model}")[-1]


class Reply(NamedTuple):
    status: int
    #: The first output's data, or the error.
    content: object
    retry_after: str | None


class Call:
    """A request that the server has read by the time this is made, on a connection of its own."""

    def __init__(self, server, model, inputs, **fields):
        self._connection = http.client.HTTPConnection(server.address, timeout=60)
        self._connection.request("POST", f"/v2/models/{model}/infer", json.dumps({"inputs": inputs, **fields}))
        # Each of these takes the server's loop through more turns than accepting and queueing the request does.
        for _ in range(2):
            server.client.get("/v2/health/live")

    def reply(self):
        with contextlib.closing(self._connection):
            response = self._connection.getresponse()
            body = json.loads(response.read())
        content = body["outputs"][0]["data"] if response.status == 200 else body["error"]
        return Reply(response.status, content, response.getheader("retry-after"))

    def leave(self):
        self._connection.close()


class Puppet:
    """A model with puppet_handler.py. An input that is no command comes back as it is. Set `server` before calling."""

    def __init__(self, repository, name="puppet", **settings):
        self.name, self.server = name, None
        self._control = repository.parent / f"{repository.name}-{name}-control"
        self._control.mkdir()
        (self._control / "journal").touch()
        options = {"control": str(self._control)}
        self.path = add_model(repository, name, handler="handler.py", handlerOptions=options, **settings)
        shutil.copy(Path(__file__).with_name("puppet_handler.py"), self.path.parent / "handler.py")

    def send(self, text, **fields):
        return Call(self.server, self.name, [tensor("data", [text])], **fields)

    def ask(self, text, **fields):
        return self.send(text, **fields).reply()

    def runs_of(self, text):
        """The pid of the worker, for each time that one was given this input."""
        lines = (line.split(" ", 1) for line in (self._control / "journal").read_text().split("\n")[:-1])
        return [int(pid) for pid, given in lines if ast.literal_eval(given) == text[:60]]

    def history(self):
        lines = (self._control / "journal").read_text().splitlines()
        return [ast.literal_eval(line.split(" ", 1)[1]) for line in lines]

    def set(self, flag):
        (self._control / flag).touch()

    def clear(self, flag):
        (self._control / flag).unlink()

    def occupy(self):
        """Keeps a worker busy until `set(call.gate)`. What is sent meanwhile waits, and then runs as one batch."""
        gate = uuid.uuid4().hex
        call = self.send(f"wait {gate}")
        call.gate = gate
        (call.pid,) = wait_until(lambda: self.runs_of(f"wait {gate}"), "the worker to be busy")
        return call

    def release(self, call):
        self.set(call.gate)
        assert call.reply()[:2] == (200, [f"wait {call.gate}"])

    def batch(self, *texts, **fields):
        """Runs these as one batch, and returns their replies."""
        blocker = self.occupy()
        calls = [self.send(text, **fields) for text in texts]
        self.release(blocker)
        return [call.reply() for call in calls]
