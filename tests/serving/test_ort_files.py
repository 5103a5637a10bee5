"""Models in ONNX Runtime's own format, on a real server."""

import json
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from tests.support import graphs
from tests.support.control import EXPLICIT, control, describe, index, scale_of
from tests.support.model_folders import write
from tests.support.ort_files import as_ort
from tests.support.server import Server, outputs_of


def scaling(scale):
    return as_ort(graphs.affine(scale, 0))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    write(folder / "remote.ort", scaling(5))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def server(store, site, tmp_path_factory):
    lone = write(tmp_path_factory.mktemp("lone") / "lone.ort", scaling(2))
    with Server(store, lone, *EXPLICIT, "--load-model", "lone", "--allowed-urls", f"{site}/.*") as server:
        yield server


@pytest.fixture
def serve(server, store):
    def serve(name, model, config=""):
        write(store / name / "1/model.ort", as_ort(model))
        write(store / name / "model-config.yaml", config)
        reply = control(server, "load", name)
        assert reply.status_code == 200, reply.text
        return next(each for each in server.client.get("/status").json()["models"] if each["name"] == name)

    return serve


def test_a_file_is_served_by_its_path_with_its_signature_and_batched(server):
    metadata = server.client.get("/v2/models/lone").json()
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    assert metadata["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1, 4]}]
    assert (scale_of(server, "lone"), describe(server, "lone")["batchSize"]) == (2, 32)


def test_so_is_one_in_an_archive_or_at_a_url(server, store, site):
    manifest = {"model": {"modelName": "packed", "modelVersion": "1", "serializedFile": "net.ort"}}
    with zipfile.ZipFile(store / "packed.mar", "w") as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps(manifest))
        archive.writestr("net.ort", scaling(4))
    for url in ("packed.mar", f"{site}/remote.ort"):
        reply = server.client.post("/models", params={"url": url, "initial_workers": 1})
        assert reply.status_code == 200, reply.text
    assert [scale_of(server, name) for name in ("packed", "remote")] == [4, 5]


def test_what_the_converter_leaves_beside_an_onnx_file_is_no_second_model(server, store):
    for stem in ("twin", "folder/net"):
        graphs.save(graphs.affine(6, 0), store / f"{stem}.onnx")
        for ending in (".ort", ".with_runtime_opt.ort"):
            write(store / f"{stem}{ending}", scaling(7))
    for name in ("twin", "folder"):
        assert control(server, "load", name).status_code == 200
        assert scale_of(server, name) == 6
    assert not [entry for entry in index(server) if "runtime_opt" in entry["name"]]


def test_rows_that_mix_only_for_rare_values_are_not_batched(serve):
    assert "ReduceMean" in str(serve("mixing", graphs.mean_for_nan()))


def test_a_classifier_gives_tensors_in_place_of_its_maps(server, serve):
    model, estimator = graphs.sklearn_classifier()
    serve("iris", model)
    rows = np.float32([[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]])
    scores = outputs_of(server.infer("iris", X=rows))["output_probability"]
    np.testing.assert_allclose(scores, estimator.predict_proba(rows), atol=1e-5)


def test_text_is_lowered_whichever_locales_the_machine_has(server, store):
    nodes = [graphs.node("StringNormalizer", ["x"], ["y"], case_change_action="LOWER", locale="C.UTF-8")]
    model = graphs.build(nodes, [graphs.value("x", ["n"], "BYTES")], [graphs.value("y", ["n"], "BYTES")])
    write(store / "text.ort", as_ort(model).replace(b"C.UTF-8", b"x.UTF-8"))
    assert control(server, "load", "text").status_code == 200
    assert outputs_of(server.infer("text", x=np.array(["ÉTÉ"], object)))["y"].tolist() == ["été"]


def test_workers_share_its_weights(server, serve):
    weights = np.eye(1536, dtype=np.float32) * 3
    values = [graphs.value(name, ["n", 1536]) for name in "xy"]
    model = graphs.build([graphs.node("MatMul", ["x", "w"], ["y"])], values[:1], values[1:], w=weights)
    serve("large", model, "{minWorkers: 2, deviceType: cpu}")
    server.wait_until(lambda: len(server.worker_pids("large")) == 2)
    for pid in server.worker_pids("large"):
        assert "shared/weights.bin" in Path(f"/proc/{pid}/maps").read_text()
    assert set(outputs_of(server.infer("large", x=np.ones((2, 1536), np.float32)))["y"].flat) == {3}


def test_a_file_that_is_cut_short_is_refused(server, store):
    write(store / "cut.ort", scaling(2)[:200])
    assert "cut.ort is not a whole ORT model" in control(server, "load", "cut").json()["error"]
