import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from edge.core.errors import StartupError
from edge.repository.sources.hub_address import choose_graph, model_name, parse
from edge.repository.sources.layout import read_model, resolve
from tests.support import graphs
from tests.support.control import scale_of
from tests.support.hub import Hub
from tests.support.model_folders import GRAPH, write
from tests.support.ort_files import as_ort
from tests.support.server import Server

# The client reads its variables as it is imported, so it runs in a process of its own: a line in, a line out.
SCRIPT = """
import logging, sys
from edge.core.errors import StartupError
from edge.repository.sources.layout import read_model, resolve
logging.getLogger("edge").addHandler(handler := logging.StreamHandler(sys.stdout))
handler.terminator = " | "
for line in sys.stdin:
    try:
        specs = [spec for source in resolve(*line.split()) for spec in read_model(source, unpack_dir="")]
        print(*(f"{spec.name} {spec.settings.handler} {spec.path}" for spec in specs), flush=True)
    except StartupError as error:
        print(error, flush=True)
"""
#: Appended to a graph, it changes the file and not the model.
DOC_STRING = b"\x32\x01a"


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as hub:
        yield hub


@pytest.fixture
def resolved(hub):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=hub.environment, **pipes) as client:

        def resolved(addresses):
            print(addresses, file=client.stdin, flush=True)
            return client.stdout.readline().strip()

        yield resolved


def snapshot(home, commit):
    return home / "hub/models--owner--net/snapshots" / commit


def with_weights(folder, scale):
    nodes = [graphs.node("MatMul", ["x", "w"], ["y"])]
    model = graphs.build(nodes, [graphs.value("x")], [graphs.value("y")], w=np.eye(4, dtype=np.float32) * scale)
    graph = graphs.save(model, folder / "model.onnx", external=True)
    return {
        "onnx/model.onnx": graph.read_bytes() + DOC_STRING * scale,
        "onnx/weights.bin": graph.with_name("weights.bin").read_bytes(),
        "tokenizer.json": b'{"scale": %d}' % scale,
    }


def test_weights_and_sidecars_come_from_one_commit_and_no_code_comes(hub, resolved, tmp_path):
    wanted, newer = with_weights(tmp_path, 2), with_weights(tmp_path, 3)
    unwanted = {"onnx/model_int8.onnx": GRAPH, "handler.py": b"", "model-config.yaml": b"handler: handler.py"}
    folder = snapshot(tmp_path, hub.push(wanted | unwanted))
    hub.after_file = lambda: hub.push(newer)
    assert resolved("hf://owner/net") == f"net None {folder}/onnx/model.onnx"
    assert {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()} == wanted
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": np.ones((1, 4), np.float32)})[0].tolist() == [[2] * 4]
    assert "no such repository" in resolved("hf://owner/other")
    assert "no such branch, tag or commit" in resolved("hf://owner/net@v9")

    # Another program may put the whole repository in the same cache.
    for name, content in unwanted.items():
        write(folder / name, content)
    command, offline = [sys.executable, "-c", SCRIPT], hub.environment | {"HF_HUB_OFFLINE": "1"}
    answer = subprocess.check_output(command, input="hf://owner/net\nhf://owner/net/onnx", env=offline, text=True)
    assert answer == f"net None {folder}/onnx/model.onnx\n" * 2


def test_the_last_whole_snapshot_is_served_with_a_warning_when_an_update_fails(hub, resolved, tmp_path):
    old = hub.push(with_weights(tmp_path, 2))
    served = resolved("hf://owner/net")
    new = hub.push(files := with_weights(tmp_path, 3))
    # Any other program that fetches one file of the new commit moves the branch.
    write(tmp_path / "hub/models--owner--net/refs/main", new)
    for failing, status in [(None, 401), ("onnx/model.onnx", 403), ("onnx/weights.bin", 403)]:
        hub.status_of = lambda file, failing=failing, status=status: status if file == failing else 200
        warning, answer = resolved("hf://owner/net").split(" | ")
        assert answer == served and warning.endswith(f"serving the cached copy, of commit {old[:12]}")
    assert (snapshot(tmp_path, new) / "onnx/model.onnx").exists()

    hub.status_of = lambda file: 200
    assert resolved("hf://owner/net") == served.replace(old, new)
    hub.push({"onnx/model.onnx": files["onnx/model.onnx"]})
    warning, answer = resolved("hf://owner/net").split(" | ")
    assert "needs 'onnx/weights.bin'" in warning and answer == served.replace(old, new)


def test_a_cache_that_another_program_filled_is_served_if_it_is_whole(resolved, tmp_path):
    commit, files = "a" * 40, with_weights(tmp_path, 2)
    write(tmp_path / "hub/models--owner--net/refs/main", commit)
    for name in ("onnx/model.onnx", "onnx/weights.bin"):
        assert resolved("hf://owner/net").endswith("the model is not in the cache")
        write(snapshot(tmp_path, commit) / name, files[name])
    assert resolved("hf://owner/net").endswith(f"{commit}/onnx/model.onnx")
    assert resolved("hf://owner/net@v1").endswith("the model is not in the cache")


def test_two_files_of_a_repository_fall_back_together(hub, resolved):
    both = "hf://owner/net/encoder.onnx hf://owner/net/decoder.onnx"
    old = hub.push({"encoder.onnx": GRAPH, "decoder.onnx": GRAPH})
    assert resolved(both).count(old) == 2
    hub.push({"encoder.onnx": GRAPH + DOC_STRING, "decoder.onnx": GRAPH + DOC_STRING * 2})
    hub.status_of = lambda file: 403 if file == "decoder.onnx" else 200
    assert resolved(both).count(old) == 2


def test_revisions_and_files_of_one_repository_are_served_side_by_side(hub):
    one, two, three = (graphs.affine(scale, 0).SerializeToString() for scale in (1, 2, 3))
    hub.push({"model.onnx": one}, ref="release/1")
    hub.push({"model.onnx": two, "onnx/small[1].onnx": three})
    hub.push({"onnx/model.ort": as_ort(graphs.affine(4, 0))}, repo="owner/mobile")
    addresses = ("hf://owner/net@release%2F1", "hf://owner/net", "hf://owner/net/onnx/small[1].onnx")
    with Server(*addresses, "hf://owner/mobile", "--no-allow-grpc", env=hub.environment) as server:
        assert [scale_of(server, name) for name in ("net-release_1", "net", "net-small_1", "mobile")] == [1, 2, 3, 4]
        assert "Fetching" not in server.log


@pytest.mark.parametrize("has_snapshot", [True, False])
def test_external_weights_are_served_from_the_clients_shared_blobs(hub, resolved, tmp_path, has_snapshot):
    folder = snapshot(tmp_path, hub.push(with_weights(tmp_path, 2))) / "onnx"
    resolved("hf://owner/net")
    hub.share_blobs()
    with pytest.raises(Exception, match="escapes"):
        onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    if not has_snapshot:
        write(tmp_path / "state/.snapshots", "")
    with Server("hf://owner/net", "--state-dir", tmp_path / "state", "--no-allow-grpc", env=hub.environment) as server:
        assert ("cannot keep a copy" not in server.log) == has_snapshot
        assert scale_of(server, "net") == 2
        (first,) = server.worker_pids("net")
        os.kill(first, signal.SIGKILL)
        server.wait_until(lambda: set(server.worker_pids("net")) - {first})
        assert scale_of(server, "net") == 2


@pytest.mark.parametrize(
    "names",
    [
        {"o/net@v2/onnx/model_int8.onnx": "net"},
        {"o/net/onnx/model.onnx": "net-model", "o/net/onnx/model_int8.onnx": "net-model_int8", "o/other": "other"},
        {"o/net/en/model.onnx": "net-en", "o/net/de": "net-de"},
        {"o/net": "net", "o/net@refs/pr/3": "net-refs_pr_3", f"o/net:{'ab' * 20}": "net-abababa"},
        {"a/net": "a-net", "b/net": "b-net"},
    ],
)
def test_a_model_is_named_after_its_repository_and_what_sets_it_apart(names):
    addresses = [parse(f"hf://{text}") for text in names]
    assert [model_name(address, addresses) for address in addresses] == list(names.values())


@pytest.mark.parametrize(
    ("files", "wanted", "chosen"),
    [
        (["onnx/model_fp16.onnx", "onnx/model.onnx"], "", "onnx/model.onnx"),
        (["net_quantized.onnx", "net.onnx"], "", "net.onnx"),
        (["onnx/model_q4.onnx", "onnx/model.onnx"], "model_q4.onnx", "onnx/model_q4.onnx"),
        (["model.ort", "net.onnx"], "", "net.onnx"),
        (["model.ort", "model.onnx"], "model.ort", "model.ort"),
        (["net.with_runtime_opt.ort", "net.ort"], "", "net.ort"),
        (["en/a.onnx", "de/b.onnx"], "de", "de/b.onnx"),
    ],
)
def test_the_float_model_is_chosen_unless_another_is_named(files, wanted, chosen):
    assert choose_graph("hf://o/r", files, wanted) == chosen


@pytest.mark.parametrize(
    ("files", "wanted", "cause"),
    [
        (["encoder.onnx", "decoder.onnx"], "", "several models.*decoder.onnx, encoder.onnx"),
        (["model.onnx"], "other.onnx", "no such model file"),
        (["model.safetensors"], "", "has no .onnx or .ort file.*optimum-cli export onnx --model \\w+/"),
    ],
)
def test_no_clear_choice_is_an_error(files, wanted, cause):
    with pytest.raises(StartupError, match=cause):
        choose_graph("hf://o/r", files, wanted)


def test_a_bad_address_or_a_missing_extra_says_what_to_do(monkeypatch):
    for address in ("hf://net", "hf://owner/net@", "hf://owner/net@..%2Fother"):
        with pytest.raises(StartupError, match="expected hf://owner/repo"):
            resolve(address)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(StartupError, match=r"edge-infer\[hub\]"):
        resolve("hf://owner/net")


@pytest.mark.hub
def test_a_public_model_comes_with_its_tokenizer():
    (spec,) = read_model(*resolve("hf://Xenova/all-MiniLM-L6-v2"), unpack_dir="")
    assert spec.name == "all-MiniLM-L6-v2"
    assert spec.path.endswith("onnx/model.onnx")
    assert Path(spec.folders[-1], "tokenizer.json").is_file()
