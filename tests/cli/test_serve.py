"""`edge serve` as an operator starts it."""

import os
import re
import socket
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support import graphs
from tests.support.server import FREE_PORTS, Server, outputs_of, run_edge

ONES = np.ones((1, 4), "f")


def answer(server, model):
    return outputs_of(server.infer(model, x=ONES))["y"][0, 0]


def run_suggestion(server):
    line = server.wait_for_log(r"Try:\n  (.+)")[1]
    return subprocess.run(["bash", "-c", line], capture_output=True, text=True, check=True, timeout=60).stdout


def refusal(*arguments, **variables):
    done = run_edge("serve", *arguments, env=FREE_PORTS | variables)
    assert done.returncode != 0
    (line,) = done.stderr.splitlines()
    return line


def test_with_no_path_the_examples_are_served_by_a_front_without_onnx_runtime():
    with Server(wait="loaded") as server:
        assert re.search(r"(?m)^iris +1 +(cpu|cuda:0) +1 +up to 32 rows", server.log)
        assert '"data":[2.5,3.0,4.5]' in run_suggestion(server)
        assert not [each.path for each in psutil.Process(server.process.pid).memory_maps() if "onnx" in each.path]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("paths")
    for version in (1, 2, 10):
        graphs.save(graphs.affine(shift=version), root / f"repository/versioned/{version}/model.onnx")
    graphs.save(graphs.affine(shift=20), root / "repository/external/model.onnx", external=True)
    graphs.save(graphs.picky(), root / "repository/picky/model.onnx")
    graphs.save(graphs.affine(), root / "repository/corrupt/model.onnx").write_bytes(b"not a model")
    graphs.save(graphs.affine(), root / "repository/misspelt/model.onnx")
    (root / "repository/misspelt/model-config.yaml").write_text("batchsize: 4")
    graphs.save(graphs.affine(shift=30), root / "folder/model.onnx")
    (root / "folder/model-config.yaml").write_text("minWorkers: 2")
    graphs.save(graphs.affine(shift=40), root / "a_file.onnx")
    with Server(root / "folder", root / "a_file.onnx", "--model-store", root / "repository", wait="loaded") as server:
        yield server


def test_every_form_of_path_is_served(mixed):
    assert [answer(mixed, name) for name in ("external", "folder", "a_file")] == [22, 32, 42]
    assert len(mixed.worker_pids("folder")) == 2


def test_the_highest_version_is_the_default(mixed):
    assert [answer(mixed, name) for name in ("versioned", "versioned/versions/2")] == [12, 4]
    assert mixed.client.get("/v2/models/versioned").json()["versions"] == ["1", "2", "10"]


def test_metadata_has_the_content_hash_and_device(mixed):
    one, two = (mixed.client.get(f"/v2/models/versioned/versions/{n}").json()["properties"] for n in (1, 2))
    assert re.fullmatch("[0-9a-f]{64}", one["content_hash"]) and one["content_hash"] != two["content_hash"]
    assert one["device"] in ("cpu", "cuda:0")


def test_a_model_that_cannot_load_is_reported_and_stops_no_other(mixed):
    assert re.search(r"(?m)^misspelt .*cannot load: .*model-config.yaml.*batchsize.*batchSize", mixed.log)
    assert re.search(r"(?m)^corrupt .*cannot load: ", mixed.log)
    for name in ("corrupt", "misspelt"):
        response = mixed.infer(name, x=ONES)
        assert response.status_code == 503 and "cannot load" in response.text and "/tmp" not in response.text
    assert not mixed.is_ready() and mixed.is_ready("folder")


def test_a_model_that_rejects_made_up_input_is_served_unbatched(mixed):
    assert re.search(r"(?m)^picky .* off: ", mixed.log)
    assert outputs_of(mixed.infer("picky", x=np.int64([5001])))["y"].tolist() == [[4, 5, 6, 7]]


def test_the_suggested_request_works_for_a_small_input(mixed):
    assert '"name":"y"' in run_suggestion(mixed)


def test_the_suggested_request_works_for_an_image_behind_a_key(tmp_path, monkeypatch):
    model = graphs.cnn(("n", 3, 224, 224))
    monkeypatch.setenv("EDGE_API_KEY", "sesame")
    with Server(graphs.save(model, tmp_path / "cnn.onnx"), wait="loaded") as server:
        assert '"shape":[1,5],"data":[' in run_suggestion(server)
        assert "sesame" not in server.log


@pytest.mark.parametrize(
    ("arguments", "variables", "named"),
    [
        (["no/such/folder"], {}, "no/such/folder"),
        (["--http-prot", 1], {}, "--http-port"),
        (["--http-port", 70000], {}, "70000"),
        (["--strict-readiness=maybe"], {}, "yes/no"),
        ([], {"EDGE_EXPRESS": "y"}, "--express"),
        (["--exit-timeout-secs", "nan"], {}, "nan"),
        ([], {"EDGE_API_KEY": ""}, "empty"),
        (["--load-model", "iris"], {}, "explicit"),
        (["--tls-cert", "no.pem", "--tls-key", "no.key"], {}, "no.pem"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(arguments, variables, named):
    assert named in refusal(*arguments, **variables)


def test_every_flag_that_triton_has_and_edge_lacks_gets_advice():
    page = (Path(__file__).parents[2] / "docs/triton.md").read_text()
    cells = re.findall(r"(?m)^\| (`--.*?) \| not supported", page)
    names = [name.replace("*", "x") for name in re.findall(r"`(--[^`]+)`", " ".join(cells))]
    line = refusal("--id=a", *(f"{name}=1" for name in names))
    assert len(names) > 30 and [name for name in names if not re.search(f"{name}[,:]", line)] == []
    assert "--log-error: use --log-level" in line and "--id" not in line


def test_a_torchserve_command_line_is_told_all_that_it_must_change():
    line = refusal("--start", "--ncs", "--model-store", "store", "--models", "all", "--disable-token-auth")
    assert re.findall(r"(--[\w-]+):", line) == ["--start", "--models", "--ncs", "--disable-token-auth"]


@pytest.mark.parametrize("flag", ["--http-port", "--metrics-port"])
def test_a_taken_port_is_one_line_that_names_it(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert re.search(f"{port}.*{flag}.*in use", refusal(flag, port))


def test_booleans_take_every_spelling_and_flags_beat_variables(tmp_path):
    arguments = [
        "--allow-grpc",
        "OFF",
        "--no-allow-metrics",
        "--access-log",
        graphs.save(graphs.affine(), tmp_path / "m.onnx"),
    ]
    with Server(*arguments, env={"EDGE_ALLOW_GRPC": "1", "EDGE_TORCHSERVE": "Yes", "EDGE_ID": "box"}) as server:
        assert set(server.ports) == {"http", "torchserve-inference", "torchserve-management", "torchserve-metrics"}
        assert server.client.get("/v2").json()["name"] == "box"
        assert '"status": "Healthy"' in server.client.get("/ping").text
        server.wait_for_log("GET '/v2' status=200")


def test_an_ipv6_address_may_be_in_brackets(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with Server(graphs.save(graphs.affine(), tmp_path / "m.onnx"), "--host", "[::1]", wait="listening") as server:
        assert server.client.get(f"http://[::1]:{server.ports['http']}/v2/health/live").status_code == 200


def test_it_serves_on_a_python_without_memfd_create_or_seals(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import fcntl, os\n"
        "for module in (os, fcntl):\n"
        "    for name in dir(module):\n"
        "        if 'MFD_' in name or 'memfd' in name or 'SEAL' in name:\n"
        "            delattr(module, name)\n"
        "print('they are gone', flush=True)\n"
    )
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    with Server(graphs.save(graphs.affine(), tmp_path / "m.onnx"), env={"PYTHONPATH": path}) as server:
        assert "they are gone" in server.log and answer(server, "m") == 3
