"""Runs the examples of docs/torchserve.md as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import graphs
from tests.support.control import EXPLICIT
from tests.support.server import Server

GUIDE = (Path(__file__).parents[3] / "docs/torchserve.md").read_text()


def example(holding):
    (block,) = (block for block in re.findall(r"(?s)```\w+\n(.*?)```", GUIDE) if holding in block)
    return block


def archive(folder, handler):
    graphs.save(graphs.affine(2, 0), folder / "model.onnx")
    (folder / "handler.py").write_text(handler)
    (folder / "model-config.yaml").write_text(example("handlerOptions:"))
    (folder / "store/scorer.mar").unlink(missing_ok=True)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(example("torch-model-archiver"), shell=True, cwd=folder, env=environment, check=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("guide")


@pytest.fixture(scope="module")
def server(folder):
    nodes = [graphs.node("Add", ["state", "x"], ["next_state"]), graphs.node("Identity", ["next_state"], ["y"])]
    inputs, outputs = [graphs.value("x"), graphs.value("state")], [graphs.value("y"), graphs.value("next_state")]
    graphs.save(graphs.build(nodes, inputs, outputs), folder / "store/totals/model.onnx")
    with Server(folder / "store", *EXPLICIT, "--load-model", "totals") as server:
        yield server


def test_the_old_handler_is_pointed_to_the_guide_and_the_ported_one_answers(server, folder):
    archive(folder, example("class Scorer(BaseHandler)"))
    assert "docs/torchserve.md" in server.client.post("/models?url=scorer.mar").json()["message"]
    archive(folder, example("class Scorer(Handler)"))
    server.client.post("/models?url=scorer.mar").raise_for_status()
    assert server.client.post("/predictions/scorer", json={"readings": [1, 9, 3, 4]}).json() == {"best": 1, "score": 16}
    refused = server.client.post("/predictions/scorer", json={"values": []})
    assert (refused.status_code, "expected readings" in refused.text) == (400, True)


def test_a_client_carries_its_state_across_a_change_of_workers(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    names = {}
    exec(example("def running_totals"), names)
    ones, tens = (names["running_totals"](server.url, [[step] * 4] * 2) for step in (1, 10))
    assert (next(ones), next(tens)) == ([1] * 4, [10] * 4)
    server.client.put("/models/totals?batch_size=4").raise_for_status()
    assert (list(ones), list(tens)) == ([[2] * 4], [[20] * 4])
