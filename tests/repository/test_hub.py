import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx
import onnxruntime
import pytest

from edge.errors import StartupError
from edge.repository.hub import choose_graph
from edge.repository.layout import read_model, resolve
from tests.support.model_folders import GRAPH, write

COMMIT = "a" * 40
SCRIPT = """
import sys
from edge.errors import StartupError
from edge.repository.layout import read_model, resolve
for address in sys.argv[1:]:
    try:
        (spec,) = read_model(*resolve(address), unpack_dir="")
        print(spec.name, spec.settings.handler, spec.path)
    except StartupError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, name = self.server.files, unquote(self.path).partition("/resolve/")[2].partition("/")[2]
        listing = {"id": "owner/net", "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
        body = files[name] if name else json.dumps(listing).encode()
        self.send_response(200 if "owner/net" in self.path else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_weights_and_sidecars_are_fetched_but_no_code_and_the_cache_serves_offline(tmp_path):
    model = onnx.load_from_string(GRAPH)
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.full(999, 2, np.float32), "two"))
    onnx.save(model, tmp_path / "graph", save_as_external_data=True, location="any name")
    wanted = {
        "onnx/model.onnx": (tmp_path / "graph").read_bytes(),
        "onnx/any name": (tmp_path / "any name").read_bytes(),
        "tokenizer.json": b"{}",
    }
    unwanted = {"onnx/model_int8.onnx": GRAPH, "handler.py": b"", "model-config.yaml": b"handler: handler.py"}

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = wanted | unwanted
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        command = [sys.executable, "-c", SCRIPT, "hf://owner/net", "hf://owner/other"]
        online = subprocess.check_output(command, env=environment | {"no_proxy": "*"}, text=True).splitlines()
        server.shutdown()
    snapshot = tmp_path / "hub/models--owner--net/snapshots" / COMMIT
    assert online[0] == f"net None {snapshot}/onnx/model.onnx"
    assert "no such repository" in online[1]
    assert {str(file.relative_to(snapshot)) for file in snapshot.rglob("*") if file.is_file()} == set(wanted)
    session = onnxruntime.InferenceSession(snapshot / "onnx/model.onnx", providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": np.full(999, 2, np.float32)})[0].tolist() == [3] * 999

    # Another program may put the whole repository in the same cache.
    for name, content in unwanted.items():
        write(snapshot / name, content)
    offline = subprocess.check_output(command, env=environment | {"no_proxy": "*"}, text=True).splitlines()
    assert offline[0] == online[0]
    assert offline[1].endswith("the model is not in the cache")

    (snapshot / "onnx/any name").unlink()
    interrupted = subprocess.check_output(command[:-1], env=environment | {"no_proxy": "*"}, text=True)
    assert interrupted.endswith("the model is not in the cache\n")


@pytest.mark.parametrize(
    ("files", "wanted", "chosen"),
    [
        (["onnx/model_fp16.onnx", "onnx/model.onnx"], "", "onnx/model.onnx"),
        (["net_quantized.onnx", "net.onnx"], "", "net.onnx"),
        (["onnx/model_q4.onnx", "onnx/model.onnx"], "model_q4.onnx", "onnx/model_q4.onnx"),
        (["en/a.onnx", "de/b.onnx"], "de", "de/b.onnx"),
    ],
)
def test_the_float_model_is_chosen_unless_another_is_named(files, wanted, chosen):
    assert choose_graph("hf://o/r", files, wanted) == chosen


@pytest.mark.parametrize(
    ("files", "wanted", "cause"),
    [
        (["encoder.onnx", "decoder.onnx"], "", "several models.*decoder.onnx, encoder.onnx"),
        (["model.onnx"], "other.onnx", "no such .onnx file"),
        (["model.safetensors"], "", "has no .onnx file"),
    ],
)
def test_no_clear_choice_is_an_error(files, wanted, cause):
    with pytest.raises(StartupError, match=cause):
        choose_graph("hf://o/r", files, wanted)


def test_a_bad_address_or_a_missing_extra_says_what_to_do(monkeypatch):
    with pytest.raises(StartupError, match="expected hf://owner/repo"):
        resolve("hf://net")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(StartupError, match=r"edge-infer\[hub\]"):
        resolve("hf://owner/net")


@pytest.mark.hub
def test_a_public_model_comes_with_its_tokenizer():
    (spec,) = read_model(*resolve("hf://Xenova/all-MiniLM-L6-v2"), unpack_dir="")
    assert spec.name == "all-MiniLM-L6-v2"
    assert spec.path.endswith("onnx/model.onnx")
    assert Path(spec.folders[-1], "tokenizer.json").is_file()
