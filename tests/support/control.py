"""For tests that change models while they are served. Each model is y = scale * x, so an answer names its model."""

import contextlib
import json
import threading
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from edge.host.program import FORK_SERVER_ARGUMENT
from tests.support import graphs
from tests.support.server import outputs_of

EXPLICIT = ("--model-control-mode", "explicit", "--no-allow-grpc")


def put_model(folder, scale, config=None, version=""):
    path = graphs.save(graphs.affine(scale, 0), folder / version / "model.onnx")
    if config is not None:
        (folder / "model-config.yaml").write_text(config)
    return path


def put_archive(path, scale, name="net", version="1.0"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"model": {"modelName": name, "modelVersion": version}}))
        archive.writestr("model.onnx", graphs.affine(scale, 0).SerializeToString())
    return path


def ask(server, model, value=1):
    return server.infer(model, x=np.full((1, 4), value, np.float32))


def scale_of(server, model, value=1):
    (scale,) = set(outputs_of(ask(server, model, value))["y"].ravel() / value)
    return scale


def control(server, action, model, **parameters):
    return server.client.post(f"/v2/repository/models/{model}/{action}", json={"parameters": parameters})


def index(server, model=None, **body):
    entries = server.client.post("/v2/repository/index", json=body).json()
    return [entry for entry in entries if model in (None, entry["name"])]


def describe(server, model):
    response = server.client.get(f"/models/{model}")
    assert response.status_code == 200, response.text
    return response.json()[0]


def pids(server, model):
    return {worker["pid"] for worker in describe(server, model)["workers"] if worker["status"] == "READY"}


def children(server):
    """The front's, without the fork server."""
    kept = []
    for process in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            # The fork server's own name comes too late to go by: it has none while Python starts.
            if process.name() == "edge-worker" or FORK_SERVER_ARGUMENT not in process.cmdline():
                kept.append(process)
    return kept


class Traffic:
    """Callers that each send values of their own. Leaving fails the test unless every answer had an allowed scale."""

    def __init__(self, server, model, scales, callers=3):
        self.seen = Counter()
        self._server, self._model, self._scales, self._callers = server, model, scales, callers
        self._stop = threading.Event()

    def __enter__(self):
        self._threads = ThreadPoolExecutor(self._callers)
        self._calls = [self._threads.submit(self._call, number + 1) for number in range(self._callers)]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._threads.shutdown()
        for call in self._calls:
            call.result()

    def wait_for(self, scale):
        """Until another answer with this scale has come."""
        count = self.seen[scale]
        self._server.wait_until(lambda: self.seen[scale] > count or any(call.done() for call in self._calls))

    def _call(self, value):
        while True:
            scale = scale_of(self._server, self._model, value)
            assert scale in self._scales
            self.seen[scale] += 1
            # The pause leaves the machine's cores to the workers that are loading.
            if self._stop.wait(0.005):
                return
