"""A user's handler is unproved until it has answered, on a server and in `edge check`."""

import json
import re
import subprocess

from tests.support import graphs
from tests.support.model_folders import write
from tests.support.server import EDGE, Server, tensor

HANDLER = """
import json
import numpy as np
from edge.handler import Handler

class Mine(Handler):
    def preprocess(self, data):
        return {"x": np.array([%s], np.float32)}

    def postprocess(self, outputs):
        return outputs["y"]
"""
READINGS = "json.loads(data)['readings']"


def put_handler(folder, row):
    graphs.save(graphs.affine(), folder / "model.onnx")
    write(folder / "model-config.yaml", "handler: handler.py")
    write(folder / "handler.py", HANDLER % row)


def test_check_fails_a_typo_and_calls_a_handler_unproved_that_takes_no_sample(tmp_path):
    rows = {"typo": "jsno.loads(data)", "option": "self.context.options['k']", "plain": "json.loads(data)"}
    for name, row in (rows | {"picky": READINGS, "warmed": READINGS}).items():
        put_handler(tmp_path / name, row)
    write(tmp_path / "warmed/warmup.json", json.dumps({"inputs": [tensor("data", ['{"readings": [1, 2, 3, 4]}'])]}))
    result = subprocess.run([*EDGE, "check", tmp_path], capture_output=True, text=True)
    reports = {section.partition("/")[0]: section for section in result.stdout.split("\n\n")}
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "3 passed, 2 failed")
    assert re.search(r"(?s)FAILED\n +error +a sample .* NameError.*name 'jsno' is not defined", reports["typo"])
    assert re.search(r"FAILED\n +error +every sample failed.*KeyError", reports["option"])
    assert [name for name, report in reports.items() if "is unproved" in report] == ["picky"]


def test_a_server_says_unproved_until_a_request_has_worked_and_again_after_a_reload(tmp_path):
    put_handler(tmp_path / "m", READINGS)
    with Server(tmp_path, "--model-control-mode", "explicit", "--load-model", "m") as server:

        def reason():
            return server.client.get("/status").json()["models"][0]["unproved_reason"]

        assert server.client.post("/predictions/m", json=[]).status_code == 500
        assert reason().startswith("handler.py is unproved")
        assert server.client.post("/predictions/m", json={"readings": [1, 2, 3, 4]}).status_code == 200
        assert reason() == ""
        put_handler(tmp_path / "m", "jsno.loads(data)")
        server.client.post("/v2/repository/models/m/load").raise_for_status()
        assert reason().startswith("handler.py is unproved")
