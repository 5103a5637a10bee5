import json
import re
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support import graphs
from tests.support.control import (
    EXPLICIT,
    Traffic,
    ask,
    children,
    control,
    describe,
    pids,
    put_archive,
    put_model,
    scale_of,
)
from tests.support.puppets import spoil
from tests.support.server import Server


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    put_model(root / "store/base", 2)
    put_archive(root / "outside.mar", 1)
    (root / "store/damaged.mar").write_bytes(b"PK\x03\x04")
    (root / "store/garbage.onnx").write_bytes(b"not a model")
    (root / "web").mkdir()
    return root


@pytest.fixture(scope="module")
def web(root):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root / "web")) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{files.server_port}"
        files.shutdown()


@pytest.fixture(scope="module")
def server(root, web):
    flags = ["--load-model", "base", "--state-dir", root / "state", "--allowed-urls", re.escape(web) + "/open.*"]
    with Server(root / "store", *EXPLICIT, *flags, env={"no_proxy": "*"}) as server:
        yield server


def call(server, method, path, status=200, **parameters):
    reply = server.client.request(method, f"/models{path}", params=parameters)
    assert reply.status_code == status, reply.text
    return reply.json()


def test_a_description_has_torchserves_fields(server):
    reply = server.client.get("/models/base")
    (model,) = reply.json()
    (worker,) = model.pop("workers")
    assert model == {
        "modelName": "base", "modelVersion": "1", "modelUrl": "base", "runtime": "python", "minWorkers": 1,
        "maxWorkers": 1, "batchSize": 32, "maxBatchDelay": 0, "responseTimeout": 120, "startupTimeout": 120,
        "maxRetryTimeoutInSec": 300, "clientTimeoutInMills": 300000, "parallelType": "", "parallelLevel": 0,
        "deviceType": "cpu", "continuousBatching": False, "useJobTicket": False, "useVenv": False, "stateful": False,
        "sequenceMaxIdleMSec": 0, "sequenceTimeoutMSec": 0, "maxNumSequence": 0, "maxSequenceJobQueueSize": 0,
        "loadedAtStartup": True, "jobQueueStatus": {"remainingCapacity": 1024, "pendingRequests": 0},
    }  # fmt: skip
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", worker["startTime"])
    assert (worker["id"], worker["status"], [worker["pid"]]) == ("9000", "READY", server.worker_pids("base"))
    assert '\n    "responseTimeout": 120,\n' in reply.text


def test_an_archive_from_the_real_archiver_is_registered_and_answers(server, root, tmp_path):
    put_model(tmp_path, 3, "handler: null\nminWorkers: 2\nbatchSize: 4")
    command = [Path(sys.executable).with_name("torch-model-archiver"), "--model-name", "real", "--version", "1.0"]
    command += ["--serialized-file", "model.onnx", "--handler", "image_classifier"]
    command += ["--config-file", "model-config.yaml", "--export-path", root / "store"]
    subprocess.run(command, cwd=tmp_path, check=True)
    reply = call(server, "POST", "", url="real.mar", initial_workers=1, max_batch_delay=2.5, synchronous="True")
    assert reply == {"status": 'Model "real" Version: 1.0 registered with 1 initial workers'}
    assert server.client.post("/predictions/real/1.0", json=[1, 2, 3, 4]).json() == [3, 6, 9, 12]
    model = describe(server, "real")
    assert (model["batchSize"], model["maxBatchDelay"], model["loadedAtStartup"]) == (4, 2.5, False)
    assert call(server, "POST", "", 409, url="real.mar")["type"] == "ConflictStatusException"
    assert call(server, "DELETE", "/real") == {"status": 'Model "real" unregistered'}
    assert ask(server, "real").status_code == 404


def test_the_first_version_is_the_default_and_goes_last(server, root):
    for version in ("1.0", "2.0-beta"):
        put_archive(root / f"store/net-{version}.mar", int(version[0]), version=version)
        server.client.post("/models", json={"url": f"net-{version}.mar"}).raise_for_status()
    assert [each["modelUrl"] for each in call(server, "GET", "/net/all")] == ["net-1.0.mar", "net-2.0-beta.mar"]
    assert scale_of(server, "net") == 1
    assert call(server, "DELETE", "/net/1.0", 403)["type"] == "InvalidModelVersionException"
    reply = call(server, "PUT", "/net/2.0-beta/set-default")
    assert reply == {"status": 'Default version successfully updated for model "net" to "2.0-beta"'}
    assert scale_of(server, "net") == 2
    call(server, "DELETE", "/net/1.0")
    call(server, "DELETE", "/net")
    assert call(server, "GET", "/net", 404)["message"] == "Model not found: net"


def test_scaling_and_settings_changes_lose_no_request(server, root):
    put_model(root / "store/tuned", 5)
    call(server, "POST", "", url="tuned")
    first = pids(server, "tuned")
    with Traffic(server, "tuned", [5]) as traffic:
        reply = call(server, "PUT", "/tuned/1", min_worker=3, synchronous="true")
        assert reply == {"status": "Workers scaled to 3 for model: tuned, version: 1"}
        assert len(pids(server, "tuned")) == 3
        assert first < pids(server, "tuned")
        assert call(server, "PUT", "/tuned", 202, min_worker=2) == {"status": "Processing worker updates..."}
        call(server, "PUT", "/tuned", 202, batch_size=2, max_batch_delay=1, response_timeout=30)
        model = describe(server, "tuned")
        assert [model[key] for key in ("minWorkers", "batchSize", "maxBatchDelay", "responseTimeout")] == [2, 2, 1, 30]
        traffic.wait_for(5)
        call(server, "PUT", "/tuned", min_worker=0, synchronous="true")
        traffic.wait_for(5)
    call(server, "PUT", "/tuned", min_worker=0, synchronous="true")
    assert describe(server, "tuned")["workers"] == []
    assert scale_of(server, "tuned") == 5
    call(server, "DELETE", "/tuned")


def test_workers_that_cannot_be_added_are_reported_and_can_be_taken_back(server, root):
    file = put_model(root / "store/spoiled", 5)
    call(server, "POST", "", url="spoiled")
    spoil(file, root / "state")
    assert "in progress" in call(server, "PUT", "/spoiled", 206, min_worker=2, synchronous="true")["status"]
    call(server, "PUT", "/spoiled", 500, batch_size=2)
    call(server, "PUT", "/spoiled", min_worker=1, synchronous="true")
    assert (scale_of(server, "spoiled"), describe(server, "spoiled")["batchSize"]) == (5, 32)
    call(server, "DELETE", "/spoiled")


def test_an_onnx_file_is_registered_under_any_name_and_listed_in_pages(server, root):
    graphs.save(graphs.affine(7, 0), root / "store/loose.onnx")
    before = len(children(server))
    for name in ("a1", "a2"):
        assert (
            "with 0 initial workers"
            in call(server, "POST", "", url="loose.onnx", model_name=name, initial_workers=0)["status"]
        )
    server.wait_until(lambda: len(children(server)) == before)
    page = call(server, "GET", "", limit=2)
    assert page == {"nextPageToken": "2", "models": [{"modelName": n, "modelUrl": "loose.onnx"} for n in ("a1", "a2")]}
    assert call(server, "GET", "", limit=2, next_page_token="") == page
    assert call(server, "GET", "", next_page_token=2)["models"][0] == {"modelName": "base", "modelUrl": "base"}
    assert scale_of(server, "a2") == 7
    for name in ("a1", "a2"):
        call(server, "DELETE", f"/{name}")


def test_an_asynchronous_registration_is_saved_at_once_and_undone_if_it_fails(server, root):
    put_archive(root / "store/soon.mar", 4, "soon")
    call(server, "POST", "", 202, url="soon.mar", synchronous="false", initial_workers=1)
    assert "soon.mar" in (root / "state/state.json").read_text()
    server.wait_until(lambda: pids(server, "soon"))
    assert scale_of(server, "soon") == 4
    call(server, "DELETE", "/soon")
    call(server, "POST", "", 202, url="garbage.onnx", synchronous="false", initial_workers=1)
    server.wait_until(lambda: "garbage" not in (root / "state/state.json").read_text())
    call(server, "GET", "/garbage", 404)


def test_an_asynchronous_registration_that_asks_for_no_workers_is_a_200_and_can_be_scaled(server, root):
    put_archive(root / "store/idle.mar", 4, "idle")
    assert "registered with" in call(server, "POST", "", 200, url="idle.mar", synchronous="false")["status"]
    call(server, "PUT", "/idle", min_worker=1, synchronous="true")
    assert scale_of(server, "idle") == 4
    call(server, "DELETE", "/idle")


def test_a_handler_may_be_given_as_torchserve_spells_it(server, root):
    graphs.save(graphs.cnn(classes=3), root / "store/photos.onnx")
    call(server, "POST", "", url="photos.onnx", handler="some/path/image_classifier.py:handle")
    assert "not an image" in server.client.post("/predictions/photos", content="hello!").json()["message"]
    call(server, "DELETE", "/photos")


def test_a_download_keeps_no_signature_and_is_removed_with_its_model(server, root, web):
    put_archive(root / "web/open.mar", 6, "fetched")
    call(server, "POST", "", url=f"{web}/open.mar?signature=s3cret")
    assert describe(server, "fetched")["modelUrl"] == f"{web}/open.mar"
    assert "s3cret" not in (root / "state/state.json").read_text() + server.log
    for action in ("unload", "load"):
        assert control(server, action, "fetched").status_code == 200
    assert scale_of(server, "fetched") == 6
    assert len(list(root.glob("state/[!.]*/*"))) == 2
    call(server, "DELETE", "/fetched")
    assert list(root.glob("state/[!.]*/*")) == []
    call(server, "POST", "", 403, url=f"{web}/closed.mar")


@pytest.mark.parametrize(
    ("request_line", "status", "kind", "text"),
    [
        ("POST ", 400, "BadRequest", "url is required"),
        ("POST ?url=", 404, "ModelNotFound", "empty url"),
        ("POST ?url=absent.mar", 404, "ModelNotFound", "Model not found at: absent.mar"),
        ("POST ?url=../outside.mar", 404, "ModelNotFound", "model store"),
        ("POST ?url=damaged.mar", 400, "InvalidModel", "damaged"),
        ("POST ?url=garbage.onnx", 500, "InternalServer", "garbage.onnx"),
        ("POST ?url=garbage.onnx&initial_workers=0", 500, "InternalServer", "garbage.onnx"),
        ("POST ?url=base", 409, "ConflictStatus", "already registered"),
        ("POST ?url=base&model_name=a/b", 400, "BadRequest", "model_name"),
        ("POST ?url=base&model_name=b&batch_size=-1", 400, "BadRequest", "batchSize"),
        ("POST ?url=base&model_name=b&max_batch_delay=nan", 400, "BadRequest", "maxBatchDelay"),
        ("POST ?url=base&model_name=b&handler=../x.py", 400, "BadRequest", "handler"),
        ("POST ?url=base&runtime=java", 400, "BadRequest", "java"),
        ("PUT /base?min_worker=3&max_worker=2", 400, "BadRequest", "max_worker cannot be less"),
        ("PUT /base?min_worker=two", 400, "BadRequest", "min_worker: expected `int`, got 'two'"),
        ("PUT /base?min_worker=9999", 400, "BadRequest", "256"),
        ("PUT /base?min_workers=2", 400, "BadRequest", "unknown parameter 'min_workers'"),
        ("PUT /absent", 404, "ModelNotFound", "Model not found: absent"),
        ("PUT /base/9/set-default", 404, "ModelVersionNotFound", "Model version: 9 does not exist for model: base"),
        ("DELETE /base/9", 404, "ModelVersionNotFound", "9"),
        ("GET ?limit=many", 400, "BadRequest", "limit: expected a whole number, got 'many'"),
    ],
)
def test_a_bad_call_is_refused_in_torchserves_form_and_changes_nothing(server, root, request_line, status, kind, text):
    method, path = request_line.split(" ")
    before = call(server, "GET", ""), pids(server, "base")
    reply = server.client.request(method, f"/models{path}").json()
    assert (reply["code"], reply["type"]) == (status, f"{kind}Exception")
    assert text in reply["message"]
    assert str(root) not in json.dumps(reply)
    assert (call(server, "GET", ""), pids(server, "base")) == before
